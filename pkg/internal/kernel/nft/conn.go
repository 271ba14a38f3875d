package nft

import (
	"errors"
	"fmt"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// ErrChanged says that a table, chain, set or element vanished or appeared since
// it was read, as in a flush. Nothing was written: read again, and retry.
var ErrChanged = errors.New("another program changed the ruleset meanwhile")

// replyTimeout bounds the wait for acknowledgements, which a kernel that is out
// of memory never sends.
const replyTimeout = 30 * time.Second

// Conn reads and writes tables, for one goroutine. A table has one writer at a time.
type Conn struct {
	reader ruleset.Reader
	writer *nftables.Conn
	socket *netlink.Conn
	// Commits counts the transactions made, each of which raises the nftables
	// generation by one.
	Commits uint32
	// written is what parts have added to each table's checksum.
	written map[ruleset.Table]uint64
}

// New returns a Conn that reads through reader, and connects to write on first use.
func New(reader ruleset.Reader) *Conn {
	return &Conn{reader: reader, written: map[ruleset.Table]uint64{}}
}

// Close blocks for some milliseconds after anything was deleted, until the
// kernel has freed it. Call it with no lock held.
func (c *Conn) Close() {
	if c.writer != nil {
		_ = c.writer.CloseLasting()
		c.writer = nil
	}
}

// batch is a transaction being built, with a bound on what it sends and on the
// replies that it draws.
type batch struct {
	*nftables.Conn
	size, replies int
	err           error
}

// expect makes room for one more request, whose variable part has the given size.
func (b *batch) expect(size int) {
	b.size += 512 + size
	b.replies++
}

func (c *Conn) transact(build func(*batch)) error {
	if c.writer == nil {
		writer, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
			c.socket = socket
			return nil
		}))
		if err != nil {
			return fmt.Errorf("connect to nftables: %w", err)
		}
		c.writer = writer
	}
	b := &batch{Conn: c.writer, size: 4 << 10, replies: 2}
	build(b)
	err := errors.Join(b.err, c.makeRoom(b), c.socket.SetReadDeadline(time.Now().Add(replyTimeout)))
	if err == nil {
		err = b.Flush()
	}
	if err == nil {
		c.Commits++
		return nil
	}
	c.Close() // it may hold unsent requests or unread replies
	// The library reports every request that failed, and the first is the cause.
	var errno unix.Errno
	if errors.As(err, &errno) {
		err = errno
	}
	switch errno {
	case unix.ENOBUFS: // the replies overflowed, which leaves the outcome unknown
		return fmt.Errorf("write nftables: %w; raise net.core.rmem_max", err)
	case unix.EMSGSIZE:
		return fmt.Errorf("write nftables: %w; raise net.core.wmem_max to %d", err, b.size)
	default:
		return fmt.Errorf("write nftables: %w", err)
	}
}

// changed adds ErrChanged to the errors that another writer can cause.
func changed(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("%w: %w", ErrChanged, err)
	}
	return err
}

// makeRoom sizes the socket's buffers. A transaction is one message, and all
// its replies queue up before the first is read.
func (c *Conn) makeRoom(b *batch) error {
	const defaultBuffer, perReply = 200 << 10, 8 << 10
	send, receive := b.size, b.size+b.replies*perReply
	if receive <= defaultBuffer {
		return nil
	}
	raw, err := c.socket.SyscallConn()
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
