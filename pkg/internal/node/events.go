package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
)

const (
	// queueSize holds the events of an ADD with thousands of ports. Losing some
	// costs a look at everything, and nothing else.
	queueSize = 8 << 20
	// xtablesLockDir is where iptables-legacy opens its lock on every run. The kernel
	// reports nothing else of that flavour.
	xtablesLockDir = "/run"
)

// subscription is the loop's readers of events. They end with ctx, and one that
// fails ends the loop.
type subscription struct {
	*Loop
	ctx  context.Context
	fail context.CancelCauseFunc
}

func (l *Loop) subscribe(ctx context.Context, fail context.CancelCauseFunc) error {
	program, err := os.ReadFile("/proc/self/comm")
	if err != nil {
		return err
	}
	s, commits := subscription{l, ctx, fail}, &commitDecoder{program: strings.TrimSpace(string(program))}
	if err := s.paths(); err != nil { // which adds a listener, and so comes first
		return err
	}
	return errors.Join(
		s.netlink(unix.NETLINK_NETFILTER, commits.decode, unix.NFNLGRP_NFTABLES),
		s.netlink(unix.NETLINK_ROUTE, decodeRouting, unix.RTNLGRP_LINK,
			unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE,
			unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF),
		s.legacy(),
		s.mounts(),
	)
}

func (s subscription) emit(event Event) {
	for _, listener := range s.listeners {
		listener(event)
	}
}

// read takes over a descriptor that does not block, and hands on all that comes from it.
func (s subscription) read(fd int, handle func([]byte)) {
	file := os.NewFile(uintptr(fd), "the kernel's events")
	context.AfterFunc(s.ctx, func() { file.Close() })
	s.background.Go(func() {
		for buf := make([]byte, 64<<10); s.ctx.Err() == nil; {
			switch size, err := file.Read(buf); {
			case err == nil:
				handle(buf[:size])
			case errors.Is(err, unix.ENOBUFS):
				s.emit(Lost{})
			default:
				s.fail(err)
			}
		}
	})
}

func (s subscription) netlink(protocol int, decode func(kind uint16, body []byte) Event, groups ...int) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return err
	}
	// In a user namespace only the unforced option works, up to the host's limit.
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueSize) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueSize)
	}
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	for _, group := range groups {
		if err == nil {
			err = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group)
		}
	}
	s.read(fd, func(data []byte) {
		messages, err := syscall.ParseNetlinkMessage(data)
		if err != nil {
			s.emit(Lost{})
		}
		for _, m := range messages {
			if event := decode(m.Header.Type, m.Data); event != nil {
				s.emit(event)
			}
		}
	})
	return err
}

func newInotify() (int, error) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	return fd, os.NewSyscallError("inotify", err)
}

// legacy watches the lock's folder, as the file may not exist yet. Listing takes
// the lock too, so only a new digest counts.
func (s subscription) legacy() error {
	fd, err := newInotify()
	if err != nil {
		return err
	}
	_, err = unix.InotifyAddWatch(fd, xtablesLockDir, unix.IN_CLOSE)
	last := iptables.LegacyDigest()
	s.read(fd, func([]byte) {
		if digest := iptables.LegacyDigest(); digest != last {
			last = digest
			s.emit(LegacyCommit{})
		}
	})
	return os.NewSyscallError("watch "+xtablesLockDir, err)
}

func (s subscription) mounts() error {
	ended, end, err := os.Pipe()
	if err != nil {
		return err
	}
	context.AfterFunc(s.ctx, func() { end.Close() })
	// os.Open would give the file to Go's own poller, which would take its events.
	fd, err := unix.Open("/proc/self/mounts", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return errors.Join(fmt.Errorf("watch the mounts: %w", err), ended.Close())
	}
	s.background.Go(func() {
		defer ended.Close()
		defer unix.Close(fd)
		waits := []unix.PollFd{{Fd: int32(ended.Fd()), Events: unix.POLLIN}, {Fd: int32(fd), Events: unix.POLLPRI}}
		for s.ctx.Err() == nil {
			if _, err := unix.Ppoll(waits, nil, nil); err == nil {
				s.emit(Mount{})
			} else if !errors.Is(err, unix.EINTR) {
				s.fail(fmt.Errorf("wait for mounts: %w", err))
			}
		}
	})
	return nil
}
