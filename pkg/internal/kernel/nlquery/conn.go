// Package nlquery asks the kernel the netlink questions that the libraries
// cannot: single set elements, and dumps that the kernel filters. Those are
// what keep an ADD's cost from growing with the host.
package nlquery

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const (
	// The kernel fills at most this much of a dump for each read.
	bufferSize = 32 << 10
	// Replies to this many requests fit the default receive buffer.
	pipelineDepth = 32
)

// Timeout bounds the wait for one netlink reply. The kernel answers at once, or
// never: it drops replies that it has no memory for.
const Timeout = 10 * time.Second

// Conn is a blocking netlink socket, for one goroutine.
type Conn struct {
	fd  int
	buf []byte
	// sent counts requests, so that a late reply is not taken for a later request's.
	sent uint32
}

// Dial opens a socket of a netlink protocol in the calling thread's namespace.
func Dial(protocol int) (*Conn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, os.NewSyscallError("netlink socket", err)
	}
	if err := unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, new(unix.NsecToTimeval(Timeout.Nanoseconds()))); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("netlink timeout", err)
	}
	if protocol == unix.NETLINK_ROUTE {
		// Without this the kernel ignores a dump's filter. Callers filter too.
		_ = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1)
	}
	return &Conn{fd: fd, buf: make([]byte, bufferSize)}, nil
}

// Close closes the socket.
func (c *Conn) Close() { _ = unix.Close(c.fd) }

// Fd returns the socket, whose options tell of its namespace.
func (c *Conn) Fd() int { return c.fd }

// Change sends one request that has no reply but its outcome.
func (c *Conn) Change(kind uint16, body []byte) error {
	return c.exchange(c.message(nil, kind, unix.NLM_F_ACK, body), 1, func(_ int, _ []byte, err error) error { return err })
}

// Request is one netlink message.
type Request struct {
	Kind, Flags uint16
	Body        []byte
}

// Try sends requests at once, and returns the outcome of each. Only the first
// may lack NLM_F_ACK, as the start of a transaction does.
func (c *Conn) Try(requests ...Request) ([]error, error) {
	var out []byte
	for _, r := range requests {
		out = c.message(out, r.Kind, r.Flags, r.Body)
	}
	outcomes := make([]error, len(requests))
	answered := outcomes
	if requests[0].Flags&unix.NLM_F_ACK == 0 {
		answered = outcomes[1:]
	}
	return outcomes, c.exchange(out, len(answered), func(i int, _ []byte, err error) error {
		answered[i] = err
		return nil
	})
}

// Get returns the reply to one request, or nil if the object does not exist.
func (c *Conn) Get(kind uint16, body []byte) ([]byte, error) {
	var reply []byte
	err := c.GetEach(kind, 1, func(int) []byte { return body }, func(_ int, r []byte) { reply = bytes.Clone(r) })
	return reply, err
}

// GetEach makes count requests, and calls found with the reply to each whose
// object exists. A reply is valid only during the call.
func (c *Conn) GetEach(kind uint16, count int, body func(i int) []byte, found func(i int, reply []byte)) error {
	var out []byte
	for first := 0; first < count; first += pipelineDepth {
		n := min(pipelineDepth, count-first)
		out = out[:0]
		for i := first; i < first+n; i++ {
			out = c.message(out, kind, 0, body(i))
		}
		err := c.exchange(out, n, func(i int, reply []byte, err error) error {
			if err == nil {
				found(first+i, reply)
			} else if !errors.Is(err, unix.ENOENT) {
				return err
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Stream calls each with every message of a dump. A message is valid only
// during the call. If a change interrupts the dump, Stream returns
// nl.ErrDumpInterrupted, and each may have missed some.
func (c *Conn) Stream(kind uint16, body []byte, each func(reply []byte)) error {
	return c.exchange(c.message(nil, kind, unix.NLM_F_DUMP, body), 1, func(_ int, reply []byte, err error) error {
		if reply != nil {
			each(reply)
		}
		return err
	})
}

// Dump returns all the messages of a dump, or an error.
func (c *Conn) Dump(kind uint16, body []byte) ([][]byte, error) {
	return Stable(func() (replies [][]byte, err error) {
		err = c.Stream(kind, body, func(r []byte) { replies = append(replies, bytes.Clone(r)) })
		return replies, err
	}, bytes.Equal)
}

// Head returns the first messages of a dump, as many as the kernel sends at once.
// It drops the rest with a socket of its own, so a dump of any size costs little.
func Head(protocol int, kind uint16, body []byte) ([][]byte, error) {
	c, err := Dial(protocol)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	if _, err := retry(func() (int, error) { return unix.Write(c.fd, c.message(nil, kind, unix.NLM_F_DUMP, body)) }); err != nil {
		return nil, os.NewSyscallError("netlink send", err)
	}
	n, err := retry(func() (int, error) { return unix.Read(c.fd, c.buf) })
	if err != nil {
		return nil, os.NewSyscallError("netlink receive", err)
	}
	messages, err := syscall.ParseNetlinkMessage(c.buf[:n])
	var replies [][]byte
	for _, m := range messages {
		if m.Header.Type >= unix.NLMSG_MIN_TYPE {
			replies = append(replies, m.Data)
		} else if len(m.Data) >= 4 && native.Uint32(m.Data) != 0 {
			return nil, unix.Errno(-int32(native.Uint32(m.Data)))
		}
	}
	return replies, err
}

// exchange sends out and reads until the last so many requests have ended. It
// tells handle which of those a reply is for.
func (c *Conn) exchange(out []byte, requests int, handle func(i int, reply []byte, err error) error) error {
	if _, err := retry(func() (int, error) { return unix.Write(c.fd, out) }); err != nil {
		return os.NewSyscallError("netlink send", err)
	}
	// A reply's own NLM_F_MULTI is no guide: nft_compat sets it on single replies.
	dump := native.Uint16(out[6:])&unix.NLM_F_DUMP == unix.NLM_F_DUMP
	first := c.sent - uint32(requests)
	var failure, interruption error
	for open := requests; open > 0; {
		n, err := retry(func() (int, error) { return unix.Read(c.fd, c.buf) })
		if errors.Is(err, unix.EAGAIN) {
			return errNoReply
		} else if err != nil {
			return os.NewSyscallError("netlink receive", err)
		}
		for in := c.buf[:n]; len(in) >= unix.NLMSG_HDRLEN; {
			size, kind, flags := native.Uint32(in), native.Uint16(in[4:]), native.Uint16(in[6:])
			if size < unix.NLMSG_HDRLEN || size > uint32(len(in)) {
				return fmt.Errorf("netlink message of %d bytes in a read of %d", size, len(in))
			}
			i, reply, outcome := native.Uint32(in[8:])-first, in[unix.NLMSG_HDRLEN:size], error(nil)
			in = in[min(align(int(size)), len(in)):]
			if i >= uint32(requests) {
				continue
			}
			// The kernel flags the first message after each change.
			if flags&unix.NLM_F_DUMP_INTR != 0 {
				interruption = nl.ErrDumpInterrupted
				if kind == unix.NLMSG_DONE {
					interruption = ErrEndInterrupted
				}
			}
			if kind == unix.NLMSG_ERROR || kind == unix.NLMSG_DONE {
				if len(reply) >= 4 && native.Uint32(reply) != 0 {
					outcome = unix.Errno(-int32(native.Uint32(reply)))
				}
				reply = nil
			}
			if reply == nil || !dump {
				open--
			}
			if err := handle(int(i), reply, outcome); failure == nil {
				failure = err
			}
		}
	}
	return cmp.Or(failure, interruption)
}

var native = binary.NativeEndian

// message appends the next request to out.
func (c *Conn) message(out []byte, kind, flags uint16, body []byte) []byte {
	out = native.AppendUint32(out, uint32(unix.NLMSG_HDRLEN+len(body)))
	out = native.AppendUint16(out, kind)
	out = native.AppendUint16(out, unix.NLM_F_REQUEST|flags)
	out = native.AppendUint32(out, c.sent)
	out = native.AppendUint32(out, 0)
	c.sent++
	return pad(append(out, body...))
}

func retry(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
