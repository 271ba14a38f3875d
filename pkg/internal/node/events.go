package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
)

const (
	// queueSize holds the events of an ADD with thousands of ports. Losing some
	// costs a full repair, and nothing else.
	queueSize = 8 << 20
	// lockDir is where iptables-legacy opens its lock on every run. The kernel
	// reports nothing else of that flavour.
	lockDir = "/run"
)

// events is the descriptors on which the kernel reports changes.
type events struct {
	sources []source
	// ended becomes readable when the context ends.
	ended *os.File
	// legacy is the shape of the legacy tables when they were last looked at.
	legacy string
	buf    []byte
}

type source struct {
	fd     int
	decode func(*changes, []byte)
}

func subscribe(ctx context.Context) (*events, error) {
	ended, end, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { end.Close() })
	e := &events{ended: ended, buf: make([]byte, 64<<10)}
	err = errors.Join(
		e.listen(unix.NETLINK_NETFILTER, (*changes).noteNftables, unix.NFNLGRP_NFTABLES),
		e.listen(unix.NETLINK_ROUTE, (*changes).noteRouting, unix.RTNLGRP_LINK,
			unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE,
			unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF),
		e.listenForLegacy(),
		e.listenForPolicy(),
	)
	if err != nil {
		e.close()
		return nil, fmt.Errorf("subscribe to the kernel's events: %w; run gangway as root", err)
	}
	return e, nil
}

func (e *events) listen(protocol int, note func(*changes, uint16, []byte), groups ...int) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return err
	}
	e.sources = append(e.sources, source{fd, func(c *changes, data []byte) {
		messages, err := syscall.ParseNetlinkMessage(data)
		c.everything = c.everything || err != nil
		for _, m := range messages {
			note(c, m.Header.Type, m.Data)
		}
	}})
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
	return err
}

// listenForLegacy watches the lock's folder, as the file may not exist yet.
// Listing takes the lock too, so only a new shape counts.
func (e *events) listenForLegacy() error {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("inotify", err)
	}
	e.sources = append(e.sources, source{fd, func(c *changes, _ []byte) {
		if digest := iptables.LegacyDigest(); digest != e.legacy {
			e.legacy, c.Rules = digest, true
		}
	}})
	_, err = unix.InotifyAddWatch(fd, lockDir, unix.IN_CLOSE)
	e.legacy = iptables.LegacyDigest()
	return os.NewSyscallError("watch "+lockDir, err)
}

func (e *events) close() {
	e.ended.Close()
	for _, s := range e.sources {
		_ = unix.Close(s.fd)
	}
}

// next sleeps until events point to something, and returns what they and
// those just after them name. It also returns at deadline, unless that is zero,
// and when the context ends.
func (e *events) next(deadline time.Time) (changes, error) {
	waits := []unix.PollFd{{Fd: int32(e.ended.Fd()), Events: unix.POLLIN}}
	for _, s := range e.sources {
		waits = append(waits, unix.PollFd{Fd: int32(s.fd), Events: unix.POLLIN})
	}
	var c changes
	for {
		var limit *unix.Timespec
		if !deadline.IsZero() {
			left := time.Until(deadline)
			if left <= 0 {
				return c, nil
			}
			limit = new(unix.NsecToTimespec(left.Nanoseconds()))
		}
		if _, err := unix.Ppoll(waits, limit, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return c, os.NewSyscallError("wait for events", err)
		}
		if err := e.read(&c); err != nil || waits[0].Revents != 0 {
			return c, err
		}
		if soon := time.Now().Add(gather); c.any() && (deadline.IsZero() || soon.Before(deadline)) {
			deadline = soon
		}
	}
}

// read notes in c the events that are waiting.
func (e *events) read(c *changes) error {
	for _, s := range e.sources {
		for {
			size, err := unix.Read(s.fd, e.buf)
			if errors.Is(err, unix.EAGAIN) {
				break
			}
			switch {
			case err == nil:
				s.decode(c, e.buf[:size])
			case errors.Is(err, unix.ENOBUFS):
				c.everything = true
			case !errors.Is(err, unix.EINTR):
				return os.NewSyscallError("read events", err)
			}
		}
	}
	return nil
}
