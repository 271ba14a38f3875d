package rig

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// holderName is the argv[0] under which the test binary acts as a machine's
// first process.
const holderName = "rig-holder"

func init() {
	if os.Args[0] == holderName {
		hold(os.Args[1], os.Args[2])
	}
	// Go cannot throw the main thread away, so it must never be the one that
	// enters a namespace.
	runtime.LockOSThread()
	// An ordinary user's PATH often lacks ip, nft and iptables.
	_ = os.Setenv("PATH", os.Getenv("PATH")+":/usr/local/sbin:/usr/sbin:/sbin")
}

// A machine is a set of network, mount, PID and UTS namespaces, kept by a
// holder process. When the holder ends, the kernel kills everything else in it.
type machine struct {
	holder *exec.Cmd
	// lifeline is the holder's stdin, which closes however the test process ends.
	lifeline io.Closer
}

func startMachine(hostname, stateDir string) (*machine, error) {
	cmd := &exec.Cmd{
		Path:   "/proc/self/exe",
		Args:   []string{holderName, hostname, stateDir},
		Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS,
		},
	}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start %s: %w", hostname, err)
	}
	m := &machine{holder: cmd, lifeline: stdin}
	if line, _ := bufio.NewReader(stdout).ReadString('\n'); line != "ready\n" {
		m.stop()
		return nil, fmt.Errorf("set up %s: %s", hostname, strings.TrimSpace(line))
	}
	return m, nil
}

func (m *machine) stop() {
	m.lifeline.Close()
	_ = m.holder.Wait()
}

// proc returns the path of an entry in the holder's /proc folder.
func (m *machine) proc(entry string) string {
	return fmt.Sprintf("/proc/%d/%s", m.holder.Process.Pid, entry)
}

// run calls f on a thread of its own, inside the machine and the network
// namespace net. Processes that f starts are born there.
func (m *machine) run(net *os.File, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		err := errors.New("the function ended its goroutine")
		defer func() { done <- err }()
		if failed := m.enter(net); failed != nil {
			err = failed
			return
		}
		err = f()
	}()
	return <-done
}

func (m *machine) enter(net *os.File) error {
	// A thread that shares its root with others may not change mount namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return fmt.Errorf("unshare: %w", err)
	}
	if err := unix.Setns(int(net.Fd()), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter the network namespace (was it destroyed?): %w", err)
	}
	// Mount comes last, because it replaces /proc.
	for _, kind := range []string{"uts", "pid", "mnt"} {
		ns, err := os.Open(m.proc("ns/" + kind))
		if err != nil {
			return err
		}
		err = unix.Setns(int(ns.Fd()), 0)
		ns.Close()
		if err != nil {
			return fmt.Errorf("enter the %s namespace: %w", kind, err)
		}
	}
	return nil
}

// hold is the life of the holder process.
func hold(hostname, stateDir string) {
	signal.Ignore(unix.SIGCHLD) // the kernel then reaps orphans
	if err := furnish(hostname, stateDir); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println("ready")
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

// furnish covers every part of the file system that a host writes to.
func furnish(hostname, stateDir string) error {
	const bare = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	// The first failure skips the rest: mounts must never reach the real machine.
	var err error
	mount := func(source, target, fstype string, flags uintptr, data string) {
		if err == nil {
			err = os.MkdirAll(target, 0o755)
		}
		if err == nil {
			err = os.NewSyscallError("mount "+target, unix.Mount(source, target, fstype, flags, data))
		}
	}
	bindFile := func(source, target string) {
		if err == nil {
			err = os.NewSyscallError("mount "+target, unix.Mount(source, target, "", unix.MS_BIND, ""))
		}
	}
	write := func(path, text string) {
		if err == nil {
			err = os.MkdirAll(filepath.Dir(path), 0o755)
		}
		if err == nil {
			err = os.WriteFile(path, []byte(text), 0o644)
		}
	}

	err = os.Chdir(stateDir) // it may lie under a folder that is about to be covered
	mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	mount("proc", "/proc", "proc", bare, "")
	mount("sysfs", "/sys", "sysfs", bare, "")
	for _, dir := range []string{"/run", "/var/lib", "/var/log"} {
		mount("tmpfs", dir, "tmpfs", 0, "mode=755")
	}
	mount(".", StateDir, "", unix.MS_BIND, "")
	// The real machine's policies, and the plugin folders that install finds by itself.
	for _, dir := range []string{configDir, "/usr/lib/cni", "/usr/libexec/cni"} {
		if _, missing := os.Stat(dir); missing == nil {
			mount("tmpfs", dir, "tmpfs", 0, "mode=755")
		}
	}

	id := make([]byte, 16)
	_, _ = rand.Read(id)
	write("/run/boot_id", fmt.Sprintf("%x-%x-%x-%x-%x\n", id[:4], id[4:6], id[6:8], id[8:10], id[10:]))
	bindFile("/run/boot_id", "/proc/sys/kernel/random/boot_id")

	// A /dev of its own keeps the real /dev/log out of reach.
	const dev = "/run/dev"
	mount("tmpfs", dev, "tmpfs", 0, "mode=755")
	mount("tmpfs", dev+"/shm", "tmpfs", 0, "")
	mount("devpts", dev+"/pts", "devpts", 0, "newinstance,ptmxmode=666")
	for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty", "kmsg", "net/tun"} {
		if _, missing := os.Stat("/dev/" + name); missing == nil {
			write(filepath.Join(dev, name), "")
			bindFile("/dev/"+name, filepath.Join(dev, name))
		}
	}
	for name, target := range map[string]string{
		"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx",
	} {
		if err == nil {
			err = os.Symlink(target, filepath.Join(dev, name))
		}
	}
	mount(dev, "/dev", "", unix.MS_MOVE, "")
	if err != nil {
		return err
	}
	return unix.Sethostname([]byte(hostname))
}
