// Package nflog receives the packets that rules log to a group.
package nflog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	messagePacket = unix.NFNL_SUBSYS_ULOG << 8
	messageConfig = messagePacket | 1

	configCommand, configMode, configBuffer, configTimeout, configFlags = 1, 2, 3, 4, 6
	commandBind, copyPacket, flagSequence                               = 1, 2, 1

	attrHeader, attrPayload, attrPrefix, attrSequence = 1, 9, 10, 12
)

const (
	// copied is enough of a packet for its headers.
	copied = 128
	// The kernel gathers packets for this many hundredths of a second, or until they fill batchSize.
	gather, batchSize = 10, 32 << 10
)

// Listener has a group to itself, until Close. Only Close may be called from another goroutine.
type Listener struct {
	conn *netlink.Conn
	// next is the sequence number that the next packet should have.
	next uint32
}

// Listen takes the first of count groups that has no listener.
func Listen(first, count uint16) (*Listener, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err == nil {
		err = conn.SetOption(netlink.NoENOBUFS, true) // the sequence numbers say how many were lost
	}
	if err != nil {
		return nil, fmt.Errorf("connect to nflog: %w", err)
	}
	for group := first; group < first+count; group++ {
		// The kernel's word for a group that is taken is EPERM.
		if err = bind(conn, group); !errors.Is(err, unix.EPERM) {
			break
		}
	}
	if err == nil {
		return &Listener{conn: conn}, nil
	}
	conn.Close()
	if errors.Is(err, unix.EPERM) {
		return nil, fmt.Errorf("the nflog groups %d to %d all have a listener; end one, such as another `gangway drops`", first, first+count-1)
	}
	return nil, fmt.Errorf("listen to nflog: %w; install the kernel's module nfnetlink_log, and allow it to load", err)
}

func bind(conn *netlink.Conn, group uint16) error {
	number := func(value uint32) []byte { return binary.BigEndian.AppendUint32(nil, value) }
	body := nlquery.NetfilterHeader(unix.AF_UNSPEC)
	binary.BigEndian.PutUint16(body[2:], group)
	body = body.Put(configCommand, commandBind).Put(configMode, append(number(copied), copyPacket, 0)...).
		Put(configBuffer, number(batchSize)...).Put(configTimeout, number(gather)...).Put(configFlags, 0, flagSequence)
	_, err := conn.Execute(netlink.Message{Header: netlink.Header{Type: messageConfig, Flags: netlink.Request | netlink.Acknowledge}, Data: body})
	return err
}

// Close frees the group, and ends a Receive.
func (l *Listener) Close() { _ = l.conn.Close() }

// Receive waits for the next batch of packets. lost counts those that came before it
// and found no room. At deadline, unless that is zero, it fails with os.ErrDeadlineExceeded.
func (l *Listener) Receive(deadline time.Time) (packets []Packet, lost uint64, err error) {
	if err := l.conn.SetReadDeadline(deadline); err != nil {
		return nil, 0, err
	}
	messages, err := l.conn.Receive()
	for _, m := range messages {
		if m.Header.Type != messagePacket {
			continue
		}
		attrs := nlquery.NetfilterAttrs(m.Data)
		sequence := uint32(attrs.Get(attrSequence).Number())
		lost, l.next = lost+uint64(sequence-l.next), sequence+1
		const hookOffset = 2
		p, header := parse(attrs.Get(attrPayload)), attrs.Get(attrHeader)
		p.Prefix = attrs.Get(attrPrefix).Text()
		p.Forwarded = len(header) > hookOffset && header[hookOffset] == unix.NF_INET_FORWARD
		packets = append(packets, p)
	}
	return packets, lost, err
}
