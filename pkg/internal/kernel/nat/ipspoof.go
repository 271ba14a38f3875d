package nat

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

const (
	ipSpoofChain = "ipspoofchk"
	ndChain      = "neighbor_discovery"

	// ipCheckedSet holds the veths under ipspoofchk, and the source sets every veth with its addresses.
	ipCheckedSet = "ip_checked"
	sourceSet    = "sources"
	// ndTargetSet and ndMACSet hold hashes of what a veth may advertise.
	ndTargetSet = "nd_targets"
	ndMACSet    = "nd_macs"
)

// The ICMPv6 types.
const (
	listenerReport        = 131
	routerSolicitation    = 133
	routerAdvertisement   = 134
	neighborSolicitation  = 135
	neighborAdvertisement = 136
	redirect              = 137
	listenerReport2       = 143
)

// Before 1.0.9, nft has no name for the target or the options of neighbour
// discovery, and cannot load a rule that looks nameless bytes up in a set. It can
// load one that looks up their hash, by way of the packet's mark.
//
// A job may choose its own address, and so search for one with its neighbour's
// hash. Three hashes are more bits than a subnet leaves it to choose.
var targetSeeds = []uint32{1, 2, 3}

const macSeed = 1

func ipSpoofSets() []nft.Set {
	sets := []nft.Set{
		{Name: ipCheckedSet, Key: nft.Type{nftables.TypeIFName}},
		{Name: ndTargetSet, Key: nft.Type{nftables.TypeIFName, nftables.TypeIP6Addr, nftables.TypeMark}},
		{Name: ndMACSet, Key: nft.Type{nftables.TypeIFName, nftables.TypeMark}},
	}
	for _, f := range nft.Families {
		sets = append(sets, nft.Set{Name: sourceSet + f.Suffix(), Key: nft.Type{nftables.TypeIFName, f.AddrType}})
	}
	return sets
}

func etherType(kind uint16) nft.Phrase {
	return nft.Meta(expr.MetaKeyPROTOCOL, 2).Compare(nft.Is, binary.BigEndian.AppendUint16(nil, kind)...)
}

var (
	icmpType  = nft.Payload(expr.PayloadBaseTransportHeader, 0, 1)
	ndTarget  = nft.Payload(expr.PayloadBaseTransportHeader, 8, 16)
	arpSender = nft.Payload(expr.PayloadBaseNetworkHeader, 14, 4)
)

// icmpv6 is "icmpv6 type first-last".
func icmpv6(first, last byte) nft.Phrase {
	match := icmpType.Compare(nft.Is, first)
	if last != first {
		match = icmpType.Between([]byte{first}, []byte{last})
	}
	return slices.Concat(etherType(unix.ETH_P_IPV6), nft.Protocol(unix.IPPROTO_ICMPV6), match)
}

// ipSpoofChains let pass what they know to be the container's own, and nothing
// else. A frame with two VLAN tags, say, could hide any source.
func ipSpoofChains() []nft.Chain {
	ip4, ip6, arp := etherType(unix.ETH_P_IP), etherType(unix.ETH_P_IPV6), etherType(unix.ETH_P_ARP)
	arpMAC := nft.Payload(expr.PayloadBaseNetworkHeader, 8, 6)
	sources4, sources6 := sourceSet+nft.IP4.Suffix(), sourceSet+nft.IP6.Suffix()
	none4, fromNone6 := netip.IPv4Unspecified().AsSlice(), nft.IP6.Src().Compare(nft.Is, netip.IPv6Unspecified().AsSlice()...)
	only := func(kind byte) nft.Phrase { return icmpv6(kind, kind) }

	sources := []nft.Rule{
		nft.NewRule("own IPv4 address", ip4, nft.In(sources4, nft.IIFName, nft.IP4.Src()), nft.Return()),
		nft.NewRule("neighbour discovery", icmpv6(routerSolicitation, redirect), nft.Goto(ndChain)),
		nft.NewRule("own IPv6 address", ip6, nft.In(sources6, nft.IIFName, nft.IP6.Src()), nft.Return()),
		nft.NewRule("another's MAC in ARP", arp, nft.NotIn(macSet, nft.IIFName, arpMAC), nft.Drop()),
		nft.NewRule("own address in ARP", arp, nft.In(sources4, nft.IIFName, arpSender), nft.Return()),
		nft.NewRule("ARP probe", arp, arpSender.Compare(nft.Is, none4...), nft.Return()),
		nft.NewRule("DHCP", ip4, nft.IP4.Src().Compare(nft.Is, none4...), nft.Protocol(unix.IPPROTO_UDP),
			nft.Sport.Compare(nft.Is, nft.Port(68)...), nft.Dport.Compare(nft.Is, nft.Port(67)...), nft.Return()),
		nft.NewRule("multicast report", only(listenerReport), fromNone6, nft.Return()),
		nft.NewRule("multicast report 2", only(listenerReport2), fromNone6, nft.Return()),
		nft.NewRule("another's address", nft.Drop()),
	}

	body := func(offset, size uint32) nft.Field { return nft.Payload(expr.PayloadBaseTransportHeader, offset, size) }
	// A message has a fixed part, and room for the one option that holds a MAC.
	oneOwnMAC := func(what string, kinds nft.Phrase, fixed uint32) []nft.Rule {
		length := nft.Payload(expr.PayloadBaseNetworkHeader, 4, 2)
		return []nft.Rule{
			nft.NewRule("more options in "+what, kinds, length.Compare(expr.CmpOpGt, 0, byte(fixed+8)), nft.Drop()),
			nft.NewRule("another's MAC in "+what, kinds, nft.MarkWithHash(body(fixed+2, 6), macSeed), nft.NotIn(ndMACSet, nft.IIFName, nft.Mark), nft.Drop()),
		}
	}
	discovery := slices.Concat([]nft.Rule{
		nft.NewRule("duplicate address detection", only(neighborSolicitation), fromNone6, nft.Return()),
		nft.NewRule("another's address", ip6, nft.NotIn(sources6, nft.IIFName, nft.IP6.Src()), nft.Drop()),
		nft.NewRule("router advertisement", only(routerAdvertisement), nft.Drop()),
		nft.NewRule("redirect", only(redirect), nft.Drop()),
	}, oneOwnMAC("router discovery", only(routerSolicitation), 8), oneOwnMAC("neighbour discovery", icmpv6(neighborSolicitation, neighborAdvertisement), 24))
	for _, seed := range targetSeeds {
		discovery = append(discovery, nft.NewRule("another's address as target", only(neighborAdvertisement),
			nft.MarkWithHash(ndTarget, seed), nft.NotIn(ndTargetSet, nft.IIFName, nft.IP6.Src(), nft.Mark), nft.Drop()))
	}
	// A packet has no mark when it leaves a container.
	discovery = append(discovery, nft.NewRule("clear the hash", nft.SetMark(0)))
	return []nft.Chain{{Name: ipSpoofChain, Rules: append(toTagChain(), sources...)}, {Name: ndChain, Rules: discovery}}
}

// linkLocal returns the address that Linux makes of a MAC, as in RFC 4291.
func linkLocal(mac net.HardwareAddr) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
}

// ChecksAddresses reports whether e puts its owner under ipspoofchk.
func (e Element) ChecksAddresses() bool { return e.set == ipCheckedSet }
