package sockets

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// fromProc is Listeners for a kernel that lacks the protocol's diag module. It
// is slower, and takes every socket on :: for dual-stack, as /proc does not say.
// It has nothing for SCTP.
func fromProc(protocol config.Protocol, low, high uint16) ([]Listener, error) {
	var found []Listener
	for _, suffix := range []string{"", "6"} {
		table, err := os.ReadFile("/proc/thread-self/net/" + protocol.String() + suffix)
		if err != nil && suffix == "" && protocol != config.SCTP { // IPv6 may be left out
			return nil, fmt.Errorf("list %s sockets: %w", protocol, err)
		}
		for line := range strings.Lines(string(table)) {
			if l, ok := parseLine(protocol, line); ok && low <= l.Addr.Port() && l.Addr.Port() <= high {
				found = append(found, l)
			}
		}
	}
	return found, nil
}

// parseLine reads a line of /proc/net/tcp or its like, if it is a listener's.
func parseLine(protocol config.Protocol, line string) (Listener, bool) {
	const localAt, stateAt, inodeAt = 1, 3, 9
	fields := strings.Fields(line)
	if len(fields) <= inodeAt || fields[stateAt] != fmt.Sprintf("%02X", waitingState(protocol)) {
		return Listener{}, false
	}
	// An address is printed as 32-bit words, in the machine's byte order.
	words, portText, _ := strings.Cut(fields[localAt], ":")
	var raw []byte
	for ; len(words) >= 8; words = words[8:] {
		word, _ := strconv.ParseUint(words[:8], 16, 32)
		raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
	}
	addr, ok := netip.AddrFromSlice(raw)
	port, _ := strconv.ParseUint(portText, 16, 16)
	inode, _ := strconv.ParseUint(fields[inodeAt], 10, 32)
	return Listener{
		Protocol: protocol, Addr: netip.AddrPortFrom(addr.Unmap(), uint16(port)), DualStack: addr == netip.IPv6Unspecified(), inode: uint32(inode),
	}, ok
}
