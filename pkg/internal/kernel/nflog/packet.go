package nflog

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Packet is the outline of a logged packet.
type Packet struct {
	Prefix string
	// Forwarded says that it is neither to the host nor from it.
	Forwarded bool
	Protocol  uint8
	// The ports are 0 where the packet shows none.
	Source, Destination netip.AddrPort
}

// parse reads as much as there is of an IP packet.
func parse(data []byte) (p Packet) {
	const ip4Size, ip6Size = 20, 40
	var source, destination netip.Addr
	var transport []byte
	switch {
	case len(data) >= ip4Size && data[0]>>4 == 4:
		source, destination, p.Protocol = netip.AddrFrom4([4]byte(data[12:])), netip.AddrFrom4([4]byte(data[16:])), data[9]
		if fragmentOffset := binary.BigEndian.Uint16(data[6:]) & 0x1fff; fragmentOffset == 0 {
			transport = after(data, int(data[0]&0xf)*4)
		}
	case len(data) >= ip6Size && data[0]>>4 == 6:
		source, destination = netip.AddrFrom16([16]byte(data[8:])), netip.AddrFrom16([16]byte(data[24:]))
		p.Protocol, transport = skipExtensions(data[6], data[ip6Size:])
	}
	var ports [4]byte
	switch p.Protocol {
	case unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP:
		copy(ports[:], transport)
	}
	p.Source = netip.AddrPortFrom(source, binary.BigEndian.Uint16(ports[:]))
	p.Destination = netip.AddrPortFrom(destination, binary.BigEndian.Uint16(ports[2:]))
	return p
}

// skipExtensions need not know fragments, which conntrack has joined.
func skipExtensions(next uint8, data []byte) (uint8, []byte) {
	for len(data) >= 2 {
		switch next {
		case unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_DSTOPTS:
			next, data = data[0], after(data, (int(data[1])+1)*8)
		default:
			return next, data
		}
	}
	return next, nil
}

func after(data []byte, size int) []byte { return data[min(size, len(data)):] }
