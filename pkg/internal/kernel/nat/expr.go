package nat

import (
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A phrase is a few words of a rule, as nft lists it. The builders below are
// named for those words, and emit what nft itself would, so that a listing of
// the table loads again.
type phrase []expr.Any

// family is the words that differ between IPv4 and IPv6.
type family struct {
	ipv6                 bool
	proto                uint8
	size                 uint32
	srcOffset, dstOffset uint32
	addrType             nftables.SetDatatype
	// onLink is never masqueraded, since it does not leave the bridge.
	onLink []netip.Prefix
}

var (
	ip4 = family{false, unix.NFPROTO_IPV4, 4, 12, 16, nftables.TypeIPAddr, []netip.Prefix{
		netip.PrefixFrom(netip.AddrFrom4([4]byte{224}), 4), netip.PrefixFrom(netip.AddrFrom4([4]byte{255, 255, 255, 255}), 32),
	}}
	ip6 = family{true, unix.NFPROTO_IPV6, 16, 8, 24, nftables.TypeIP6Addr, []netip.Prefix{
		netip.PrefixFrom(netip.AddrFrom16([16]byte{0xff}), 8), linkLocal6,
	}}
	families = []family{ip4, ip6}

	localhost  = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	loopback4  = netip.PrefixFrom(netip.AddrFrom4([4]byte{127}), 8)
	loopback6  = netip.PrefixFrom(netip.IPv6Loopback(), 128)
	linkLocal6 = netip.PrefixFrom(netip.AddrFrom16([16]byte{0xfe, 0x80}), 10)
)

func familyOf(addr netip.Addr) family {
	if addr.Is6() {
		return ip6
	}
	return ip4
}

const (
	is    = expr.CmpOpEq
	isNot = expr.CmpOpNeq

	ctStatusSNAT = 1 << 4
	ctStatusDNAT = 1 << 5
)

// register returns the register that starts offset bytes into a concatenation.
func register(offset uint32) uint32 {
	if offset%16 == 0 {
		return unix.NFT_REG_1 + offset/16
	}
	return unix.NFT_REG32_00 + offset/4
}

func meta(key expr.MetaKey, offset uint32) expr.Any {
	return &expr.Meta{Key: key, Register: register(offset)}
}

func payload(base expr.PayloadBase, from, size, offset uint32) expr.Any {
	return &expr.Payload{Base: base, Offset: from, Len: size, DestRegister: register(offset)}
}

func compare(op expr.CmpOp, value ...byte) expr.Any {
	return &expr.Cmp{Op: op, Register: 1, Data: value}
}

func bitwise(mask, xor []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: xor}
}

func word(value uint32) []byte { return binaryutil.NativeEndian.PutUint32(value) }

// flags tests whether any of bits is set in what load loads.
func flags(load expr.Any, op expr.CmpOp, bits uint32) phrase {
	// A flag is set when the masked value is not zero, so the test turns round.
	return phrase{load, bitwise(word(bits), word(0)), compare(is+isNot-op, word(0)...)}
}

// only must come before a rule's first phrase about addresses.
func (f family) only() phrase { return phrase{meta(expr.MetaKeyNFPROTO, 0), compare(is, f.proto)} }

func (f family) address(from uint32, op expr.CmpOp, prefixes []netip.Prefix) phrase {
	var words phrase
	for _, p := range prefixes {
		words = append(words, payload(expr.PayloadBaseNetworkHeader, from, f.size, 0))
		if !p.IsSingleIP() {
			words = append(words, bitwise(net.CIDRMask(p.Bits(), p.Addr().BitLen()), make([]byte, f.size)))
		}
		words = append(words, compare(op, p.Addr().AsSlice()...))
	}
	return words
}

func (f family) saddr(op expr.CmpOp, prefixes ...netip.Prefix) phrase {
	return f.address(f.srcOffset, op, prefixes)
}

func (f family) daddr(op expr.CmpOp, prefixes ...netip.Prefix) phrase {
	return f.address(f.dstOffset, op, prefixes)
}

func ifname(name string) []byte {
	return append([]byte(name), make([]byte, unix.IFNAMSIZ-len(name))...)
}

func iifname(op expr.CmpOp, name string) phrase {
	return phrase{meta(expr.MetaKeyIIFNAME, 0), compare(op, ifname(name)...)}
}

func oifname(op expr.CmpOp, name string) phrase {
	return phrase{meta(expr.MetaKeyOIFNAME, 0), compare(op, ifname(name)...)}
}

func ctState(bits uint32) phrase { return flags(&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, is, bits) }

func ctDNAT() phrase { return flags(&expr.Ct{Key: expr.CtKeySTATUS, Register: 1}, is, ctStatusDNAT) }

func marked(bits uint32) phrase { return flags(meta(expr.MetaKeyMARK, 0), is, bits) }

// writeMark changes the bits of mask, and no others, to value.
func writeMark(mask, value uint32) phrase {
	return phrase{meta(expr.MetaKeyMARK, 0), bitwise(word(^mask), word(value)), &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1}}
}

func toLocalAddress() phrase {
	return phrase{&expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true}, compare(is, word(unix.RTN_LOCAL)...)}
}

func dport(offset uint32) expr.Any { return payload(expr.PayloadBaseTransportHeader, 2, 2, offset) }

// addUDPPort is "add @set { udp dport }".
func addUDPPort(set string) phrase {
	return phrase{
		meta(expr.MetaKeyL4PROTO, 0), compare(is, unix.IPPROTO_UDP),
		dport(0), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_ADD},
	}
}

// dnatByMap is "dnat to [daddr .] meta l4proto . th dport map @set".
func (f family) dnatByMap(set string, withAddress bool) phrase {
	var words phrase
	var offset uint32
	if withAddress {
		words, offset = phrase{payload(expr.PayloadBaseNetworkHeader, f.dstOffset, f.size, 0)}, f.size
	}
	return append(words, meta(expr.MetaKeyL4PROTO, offset), dport(offset+4),
		&expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: set},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.proto), RegAddrMin: 1, RegProtoMin: register(f.size)})
}

// iifnameIn is "iifname @set".
func iifnameIn(set string) phrase {
	return phrase{meta(expr.MetaKeyIIFNAME, 0), &expr.Lookup{SourceRegister: 1, SetName: set}}
}

// senderNotIn is "iifname . ether saddr != @set".
func senderNotIn(set string) phrase {
	return phrase{
		meta(expr.MetaKeyIIFNAME, 0), payload(expr.PayloadBaseLLHeader, 6, 6, unix.IFNAMSIZ),
		&expr.Lookup{SourceRegister: 1, SetName: set, Invert: true},
	}
}

func masquerade() phrase       { return phrase{&expr.Masq{}} }
func accept() phrase           { return phrase{&expr.Verdict{Kind: expr.VerdictAccept}} }
func drop() phrase             { return phrase{&expr.Verdict{Kind: expr.VerdictDrop}} }
func leave() phrase            { return phrase{&expr.Verdict{Kind: expr.VerdictReturn}} }
func jump(chain string) phrase { return phrase{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }
