package trace

import (
	"cmp"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// Link is an interface that a packet comes in or goes out by.
type Link struct {
	Name  string
	Index int
}

// Packet is an imagined packet, as it is after any DNAT and before any SNAT. It
// comes in by the link that leads back to its source.
type Packet struct {
	Protocol config.Protocol
	Src, Dst netip.AddrPort
	In, Out  Link
	// FromHost and ToHost say that an address is one of the host's own.
	FromHost, ToHost bool
	// Bridged says that it only crosses a bridge.
	Bridged bool
	// Established is false for a connection's first packet, and Reply true for
	// those that go back to its client.
	Established, Reply bool
	// Published is where the connection was aimed, if DNAT sent it elsewhere.
	Published netip.AddrPort
	// Masquerade is the client's address as the server sees it, if SNAT changed that.
	Masquerade netip.Addr
	// Discovery is Solicitation or Advertisement for a packet of IPv6's neighbour
	// discovery, which conntrack does not track.
	Discovery uint8

	mark mark
	flow flow
	// shownSrc and shownDst are what the headers hold, where NAT makes that differ.
	shownSrc, shownDst netip.AddrPort
	// beforeTracking says that conntrack has yet to see the packet, and
	// needsTracking that its NAT depends on that.
	beforeTracking, needsTracking bool
}

// The ICMPv6 types of neighbour discovery.
const (
	Solicitation  = 135
	Advertisement = 136
)

// Discover returns a packet of neighbour discovery. A solicitation goes to the group of
// the address that it asks for.
func Discover(kind uint8, from, to netip.Addr) Packet {
	if last := to.As16(); kind == Solicitation {
		to = netip.AddrFrom16([16]byte{0: 0xff, 1: 0x02, 11: 1, 12: 0xff, 13: last[13], 14: last[14], 15: last[15]})
	}
	return Packet{Protocol: unix.IPPROTO_ICMPV6, Discovery: kind, Src: netip.AddrPortFrom(from, 0), Dst: netip.AddrPortFrom(to, 0)}
}

// flow is what conntrack keeps from one packet of a connection to the next.
type flow struct {
	mark   mark
	labels [16]byte
	// missed says that a packet may have been kept from conntrack, so that nothing of its flow is known.
	missed bool
}

type mark struct {
	value  uint32
	unsure bool
}

// Mark returns the packet's mark so far, and whether that is certain.
func (p *Packet) Mark() (value uint32, sure bool) { return p.mark.value, !p.mark.unsure }

// Answer returns the reply to p.
func (p *Packet) Answer() Packet {
	reply := *p
	reply.Established, reply.mark = true, mark{}
	reply.Src, reply.Dst, reply.In, reply.Out = p.Dst, p.Src, p.Out, p.In
	reply.FromHost, reply.ToHost, reply.Reply = p.ToHost, p.FromHost, !p.Reply
	return reply
}

// Client returns the connection's client as its server sees it.
func (p *Packet) Client() netip.AddrPort {
	src, _ := p.original()
	return netip.AddrPortFrom(cmp.Or(p.Masquerade, src.Addr()), src.Port())
}

func (p *Packet) ipv6() bool { return p.Dst.Addr().Is6() }

// untrack does what a NOTRACK does.
func (p *Packet) untrack() action {
	if p.needsTracking {
		return action{verb: untrack}
	}
	p.flow.missed = p.flow.missed || p.beforeTracking && p.Discovery == 0
	return action{}
}

func (p *Packet) multicast() bool { return p.Dst.Addr().IsMulticast() }

// original returns the source and destination of the connection's first packet.
func (p *Packet) original() (src, dst netip.AddrPort) {
	if src, dst = p.Src, p.Dst; p.Reply {
		src, dst = dst, src
	}
	return src, cmp.Or(p.Published, dst)
}

// seenBy returns p as it is when it comes to a chain.
func (p *Packet) seenBy(b base) Packet {
	seen, entering := *p, b.hook == Prerouting || b.hook == Output
	seen.beforeTracking = entering && b.priority < conntrackPriority
	if b.hook == Prerouting {
		seen.Out = Link{}
	}
	seen.needsTracking = seen.beforeTracking && (p.Published.IsValid() || p.Masquerade.IsValid())
	beforeDNAT, afterSNAT := entering && (b.nat || b.priority < priorities["nat"]), b.hook == Postrouting && !b.nat && b.priority >= snatPriority
	switch {
	case beforeDNAT && !p.Reply && p.Published.IsValid():
		seen.shownDst, seen.ToHost = p.Published, true
		if !p.Established {
			seen.Dst, seen.Published = p.Published, netip.AddrPort{}
		}
	case beforeDNAT && p.Reply && p.Masquerade.IsValid():
		seen.shownDst, seen.ToHost = p.Client(), true
	case afterSNAT && p.Reply:
		seen.shownSrc = p.Published
	case afterSNAT:
		seen.shownSrc = p.Client()
	}
	return seen
}
