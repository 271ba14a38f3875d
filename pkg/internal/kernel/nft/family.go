package nft

import (
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Family is the words that differ between IPv4 and IPv6.
type Family struct {
	IPv6 bool
	// Proto is the NFPROTO constant.
	Proto                uint8
	AddrType             nftables.SetDatatype
	srcOffset, dstOffset uint32
}

// The families.
var (
	IP4      = Family{false, unix.NFPROTO_IPV4, nftables.TypeIPAddr, 12, 16}
	IP6      = Family{true, unix.NFPROTO_IPV6, nftables.TypeIP6Addr, 8, 24}
	Families = []Family{IP4, IP6}
)

// FamilyOf returns addr's family.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is6() {
		return IP6
	}
	return IP4
}

// Suffix is "4" or "6", for the names of sets.
func (f Family) Suffix() string {
	if f.IPv6 {
		return "6"
	}
	return "4"
}

// Only is "meta nfproto". In an inet table it must come before a rule's first
// phrase about addresses.
func (f Family) Only() Phrase { return Meta(expr.MetaKeyNFPROTO, 1).Compare(Is, f.Proto) }

// Src is the field "ip saddr" or "ip6 saddr".
func (f Family) Src() Field {
	return Payload(expr.PayloadBaseNetworkHeader, f.srcOffset, f.AddrType.Bytes)
}

// Dst is the field "ip daddr" or "ip6 daddr".
func (f Family) Dst() Field {
	return Payload(expr.PayloadBaseNetworkHeader, f.dstOffset, f.AddrType.Bytes)
}

// Saddr is "ip saddr op prefix", for each prefix. A rule has room for about 40,
// so a list that a user gives belongs in a PrefixSet.
func (f Family) Saddr(op expr.CmpOp, prefixes ...netip.Prefix) Phrase {
	return f.Src().Prefix(op, prefixes...)
}

// Daddr is "ip daddr op prefix", for each prefix.
func (f Family) Daddr(op expr.CmpOp, prefixes ...netip.Prefix) Phrase {
	return f.Dst().Prefix(op, prefixes...)
}

// Prefix is "field op prefix", for each prefix.
func (f Field) Prefix(op expr.CmpOp, prefixes ...netip.Prefix) Phrase {
	var words Phrase
	for _, p := range prefixes {
		if p.IsSingleIP() {
			words = append(words, f.Compare(op, p.Addr().AsSlice()...)...)
		} else {
			words = append(words, f.Masked(net.CIDRMask(p.Bits(), p.Addr().BitLen()), op, p.Addr().AsSlice()...)...)
		}
	}
	return words
}

// DNATByMap is "dnat to field . field map @set", for a map to an address and a port.
func (f Family) DNATByMap(set string, fields ...Field) Phrase {
	return append(load(fields),
		&expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: set},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.Proto), RegAddrMin: 1, RegProtoMin: register(f.AddrType.Bytes)})
}

// DNAT is "dnat to addr:port".
func DNAT(to netip.AddrPort) Phrase {
	return Phrase{
		&expr.Immediate{Register: 1, Data: to.Addr().AsSlice()}, &expr.Immediate{Register: 2, Data: Port(to.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(FamilyOf(to.Addr()).Proto), RegAddrMin: 1, RegProtoMin: 2},
	}
}

// SNAT is "snat to addr".
func SNAT(addr netip.Addr) Phrase {
	return Phrase{
		&expr.Immediate{Register: 1, Data: addr.AsSlice()},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(FamilyOf(addr).Proto), RegAddrMin: 1},
	}
}
