// Package sockets finds the sockets that wait on a port, and who owns them.
package sockets

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// From linux/inet_diag.h.
const (
	requestSize    = 56
	replySize      = 72
	storageSize    = 128
	attrBytecode   = 1
	attrV6Only     = 11
	attrLocals     = 12
	sourceAtLeast  = 2
	sourceAtMost   = 3
	stateUnconnect = 7
	stateListen    = 10
)

// Listener is a listening socket, or for UDP a bound one with no peer.
type Listener struct {
	Protocol config.Protocol
	Addr     netip.AddrPort
	// DualStack says that a socket on :: takes IPv4 too.
	DualStack bool
	inode     uint32
}

// Listeners returns those of the calling thread's namespace whose port lies
// from low to high.
func Listeners(protocol config.Protocol, low, high uint16) ([]Listener, error) {
	found, err := fromDiag(protocol, low, high)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return fromProc(protocol, low, high)
	}
	return found, err
}

func fromDiag(protocol config.Protocol, low, high uint16) ([]Listener, error) {
	conn, err := nlquery.Dial(unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, fmt.Errorf("list %s sockets: %w", protocol, err)
	}
	defer conn.Close()

	var found []Listener
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		replies, err := conn.Dump(unix.SOCK_DIAG_BY_FAMILY, request(family, protocol, low, high))
		if err != nil {
			return nil, fmt.Errorf("list %s sockets: %w", protocol, err)
		}
		for _, reply := range replies {
			for _, l := range parse(protocol, reply) {
				if low <= l.Addr.Port() && l.Addr.Port() <= high { // SCTP ignores the request's filter
					found = append(found, l)
				}
			}
		}
	}
	return found, nil
}

func waitingState(protocol config.Protocol) int {
	if protocol == config.UDP {
		return stateUnconnect
	}
	return stateListen
}

func request(family uint8, protocol config.Protocol, low, high uint16) []byte {
	body := make(nlquery.Attrs, requestSize)
	body[0], body[1] = family, uint8(protocol)
	binary.NativeEndian.PutUint32(body[4:], 1<<waitingState(protocol))

	// Each test takes 8 bytes, and rejects by jumping 4 past the program's end.
	test := func(code []byte, op uint8, port, left uint16) []byte {
		code = binary.NativeEndian.AppendUint16(append(code, op, 8), left+4)
		return binary.NativeEndian.AppendUint16(append(code, 0, 0), port)
	}
	return body.Put(attrBytecode, test(test(nil, sourceAtLeast, low, 16), sourceAtMost, high, 8)...)
}

// parse returns a listener for each address of a socket.
func parse(protocol config.Protocol, reply []byte) []Listener {
	if len(reply) < replySize {
		return nil
	}
	attrs := nlquery.Attrs(reply[replySize:])
	addrs := []netip.Addr{address(uint16(reply[0]), reply[8:])}
	// SCTP lists its addresses, of which it may have several. Its header has only one, and :: as 0.0.0.0.
	if locals := attrs.Get(attrLocals); len(locals) >= storageSize {
		addrs = nil
		for local := range slices.Chunk(locals[:len(locals)/storageSize*storageSize], storageSize) {
			family, at := binary.NativeEndian.Uint16(local), 8
			if family == unix.AF_INET {
				at = 4
			}
			addrs = append(addrs, address(family, local[at:]))
		}
	}
	var found []Listener
	for _, addr := range addrs {
		found = append(found, Listener{
			Protocol:  protocol,
			Addr:      netip.AddrPortFrom(addr.Unmap(), binary.BigEndian.Uint16(reply[4:])),
			DualStack: addr == netip.IPv6Unspecified() && attrs.Get(attrV6Only).Number() == 0,
			inode:     binary.NativeEndian.Uint32(reply[68:]),
		})
	}
	return found
}

func address(family uint16, raw []byte) netip.Addr {
	if family == unix.AF_INET {
		return netip.AddrFrom4([4]byte(raw))
	}
	return netip.AddrFrom16([16]byte(raw))
}
