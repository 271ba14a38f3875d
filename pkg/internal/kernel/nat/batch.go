package nat

import (
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Tables reads and writes gangway's tables. Callers hold the host's lock.
type Tables struct {
	reader ruleset.Reader
	writer *nftables.Conn
	socket *netlink.Conn
	// Commits counts the transactions made, each of which raises the nftables
	// generation by one.
	Commits uint32
}

// New returns Tables that read through reader, and connect to write on first use.
func New(reader ruleset.Reader) *Tables { return &Tables{reader: reader} }

// Close blocks for some milliseconds after anything was deleted, until the
// kernel has freed it. Call it with no lock held.
func (t *Tables) Close() {
	if t.writer != nil {
		_ = t.writer.CloseLasting()
		t.writer = nil
	}
}

// batch is a transaction being built, with a bound on what it sends and on the
// replies that it draws.
type batch struct {
	*nftables.Conn
	size, replies int
}

func (t *Tables) transact(build func(*batch) error) error {
	if t.writer == nil {
		writer, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
			t.socket = socket
			return nil
		}))
		if err != nil {
			return fmt.Errorf("connect to nftables: %w", err)
		}
		t.writer = writer
	}
	b := &batch{Conn: t.writer, size: 8 << 10, replies: 20}
	err := build(b)
	if err == nil {
		err = t.makeRoom(b)
	}
	if err == nil {
		err = b.Flush()
	}
	if errors.Is(err, unix.ENOBUFS) {
		// The replies overflowed, which leaves the outcome unknown.
		err = fmt.Errorf("%w; raise net.core.rmem_max", err)
	} else if errors.Is(err, unix.EMSGSIZE) {
		err = fmt.Errorf("%w; raise net.core.wmem_max to %d", err, b.size)
	}
	if err != nil {
		t.Close() // it may hold unsent requests or unread replies
		return fmt.Errorf("write nftables: %w", err)
	}
	t.Commits++
	return nil
}

// makeRoom sizes the socket's buffers. A transaction is one message, and all
// its replies queue up before the first is read.
func (t *Tables) makeRoom(b *batch) error {
	const defaultBuffer, perReply = 200 << 10, 8 << 10
	send, receive := b.size, b.size+b.replies*perReply
	if receive <= defaultBuffer {
		return nil
	}
	raw, err := t.socket.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) {
		// In a user namespace only the unforced options work, up to the host's limits.
		for _, o := range [][3]int{{unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, send}, {unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, receive}} {
			if unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, o[0], max(o[2], defaultBuffer)) != nil {
				_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, o[1], max(o[2], defaultBuffer))
			}
		}
	})
}
