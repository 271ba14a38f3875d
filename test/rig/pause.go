package rig

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Syscall is a kind of system call at which a process can be paused.
type Syscall string

// What gangway uses to talk to the kernel and to other processes.
const (
	// NetlinkRequest is any message, and NftTransaction those that go by sendmsg.
	NetlinkRequest Syscall = "netlink request"
	NftTransaction Syscall = "nftables transaction"
	// LockCall takes or drops a lock on a file.
	LockCall Syscall = "lock call"
)

// A Paused is a process that waits in mid-work, so that a test can do what
// another party might do at just that moment.
//
// A seccomp filter hands each call to the test. strace could stop the process
// too, but it counts calls by thread, and Go moves its work between threads.
type Paused struct {
	// Stopped is false if the process ended before it reached the moment.
	Stopped bool

	process  *Process
	host     *Host
	call     Syscall
	listener int
	// waiting is the call that has been received and not yet let through.
	waiting seccompRequest
}

// These are seccomp_notif and seccomp_notif_resp, from linux/seccomp.h.
type (
	seccompRequest struct {
		id        uint64
		thread, _ uint32
		number    uint32
		_         [12]byte
		args      [6]uint64
	}
	seccompResponse struct {
		id    uint64
		_     [12]byte
		flags uint32
	}
)

func (r seccompRequest) is(call Syscall) bool {
	switch r.number {
	case unix.SYS_FLOCK, unix.SYS_FCNTL:
		return call == LockCall
	case unix.SYS_SENDMSG:
		return call != LockCall
	}
	file, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", r.thread, r.args[0]))
	return call == NetlinkRequest && strings.HasPrefix(file, "socket:")
}

// StartPaused starts cmd, and returns once it has ended or is about to make its
// nth call of a kind. The calls of its children count too.
func (h *Host) StartPaused(cmd *exec.Cmd, call Syscall, n int) *Paused {
	h.t.Helper()
	p := &Paused{host: h, call: call}
	p.process = h.start(cmd, func() (err error) {
		p.listener, err = interceptOnThisThread()
		return err
	})
	h.t.Cleanup(func() { unix.Close(p.listener) })
	for p.Stopped = p.receive(); p.Stopped && n > 1; n-- {
		p.allow()
		p.Stopped = p.receive()
	}
	return p
}

// Finish lets the process run to its end.
func (p *Paused) Finish() Output {
	p.host.t.Helper()
	return p.FinishInSteps(func() {})
}

// FinishInSteps is Finish that calls between each time the process waits.
func (p *Paused) FinishInSteps(between func()) Output {
	p.host.t.Helper()
	for running := p.Stopped; running; running = p.receive() {
		between()
		p.allow()
	}
	return p.process.Wait()
}

// Kill ends the process where it waits.
func (p *Paused) Kill() {
	p.host.t.Helper()
	p.process.Kill()
	p.Finish()
}

// HoldsLock reports whether the paused process holds a lock on any file.
func (p *Paused) HoldsLock() bool {
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", p.process.Cmd.Process.Pid))
	for _, path := range paths {
		if text, _ := os.ReadFile(path); strings.Contains(string(text), "\nlock:") {
			return true
		}
	}
	return false
}

// interceptOnThisThread returns the listener for the calls of this thread and of
// what it starts. It spares those that Go makes to start a process, when nobody
// listens yet: writes of 8 bytes, and fcntl for anything but locks.
func interceptOnThisThread() (int, error) {
	// Offsets in seccomp_data, on a little-endian machine.
	const number, second, third = 0, 24, 32
	load := func(offset uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
	}
	skip := func(test uint16, value uint32, ifTrue, ifFalse uint8) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | test | unix.BPF_K, K: value, Jt: ifTrue, Jf: ifFalse}
	}
	filter := []unix.SockFilter{
		load(number),
		skip(unix.BPF_JEQ, unix.SYS_SENDTO, 8, 0),
		skip(unix.BPF_JEQ, unix.SYS_SENDMSG, 7, 0),
		skip(unix.BPF_JEQ, unix.SYS_FLOCK, 6, 0),
		skip(unix.BPF_JEQ, unix.SYS_WRITE, 0, 2),
		load(third),
		skip(unix.BPF_JGT, 8, 3, 4),
		skip(unix.BPF_JEQ, unix.SYS_FCNTL, 0, 3),
		load(second),
		skip(unix.BPF_JEQ, unix.F_OFD_SETLK, 0, 1),
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_USER_NOTIF},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return -1, os.NewSyscallError("seccomp", errno)
	}
	return int(fd), nil
}

// receive waits for the next call of p's kind, and reports false if the process ended first.
func (p *Paused) receive() bool {
	p.host.t.Helper()
	for deadline := time.Now().Add(callTimeout); !p.process.Ended(); {
		if time.Now().After(deadline) {
			p.host.t.Fatalf("%s has not ended after %v", p.process.Cmd.Path, callTimeout)
		}
		polled := []unix.PollFd{{Fd: int32(p.listener), Events: unix.POLLIN}}
		if _, err := unix.Poll(polled, 5); err != nil || polled[0].Revents&unix.POLLIN == 0 {
			continue
		}
		p.waiting = seccompRequest{}
		if !p.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&p.waiting)) {
			continue
		}
		if p.waiting.is(p.call) {
			return true
		}
		p.allow()
	}
	return false
}

func (p *Paused) allow() {
	p.host.t.Helper()
	p.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&seccompResponse{id: p.waiting.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}))
}

// ioctl reports false if a signal took the call away. The process then makes it again.
func (p *Paused) ioctl(request uintptr, argument unsafe.Pointer) bool {
	p.host.t.Helper()
	errno := unix.EINTR
	for errno == unix.EINTR {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, uintptr(p.listener), request, uintptr(argument))
	}
	if errno != 0 && !errors.Is(errno, unix.ENOENT) {
		p.host.t.Fatalf("seccomp listener: %v", errno)
	}
	return errno == 0
}
