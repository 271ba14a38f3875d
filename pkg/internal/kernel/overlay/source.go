package overlay

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// The chains here give what a node sends to other nodes' pods a source that those
// nodes admit, and whose replies come back the same way:
//
//	by a route:    an address that they do not admit ─> the node's address
//	by the tunnel: any address of the node ─> its gateway ─tunnel─> the node's address
//
// The same goes for a Service's clients that are no pods.

// The first NAT that rewrites a packet is the only one. A service proxy has
// priority 100, and masquerades to a link's first address. That is right on the
// tunnel, and may be wrong on the uplink. The plugin has 101.
const beforeProxy, afterPlugin = 99, 102

func gatewayMap(f nft.Family, gateways map[netip.Addr]netip.Addr) nft.Set {
	set := nft.Set{Name: "gateways" + f.Suffix(), Key: nft.Type{f.AddrType}, Data: nft.Type{f.AddrType}, Declared: true}
	for gateway, node := range gateways {
		if gateway.Is6() == f.IPv6 {
			set.Elements = append(set.Elements, nft.Element{Key: string(gateway.AsSlice()), Value: string(node.AsSlice())})
		}
	}
	return set
}

// snatRandomly is "snat to addr fully-random". Flows from many clients would
// otherwise race for one port.
func snatRandomly(addr netip.Addr) nft.Phrase {
	return nft.Phrase{
		&expr.Immediate{Register: 1, Data: addr.AsSlice()},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(nft.FamilyOf(addr).Proto), RegAddrMin: 1, FullyRandom: true},
	}
}

// snatByMap is "snat to ip saddr map @set".
func snatByMap(f nft.Family, set string) nft.Phrase {
	return nft.Phrase{
		f.Src().Load(1), &expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: set},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(f.Proto), RegAddrMin: 1},
	}
}

// fromLocalAddress is "fib saddr type local".
func fromLocalAddress() nft.Phrase {
	return nft.Phrase{&expr.Fib{Register: 1, FlagSADDR: true, ResultADDRTYPE: true}, &expr.Cmp{Op: nft.Is, Register: 1, Data: nft.Word(unix.RTN_LOCAL)}}
}

// clearMark is "meta mark set meta mark & ~bits".
func clearMark(bits uint32) nft.Phrase {
	return nft.Phrase{
		nft.Mark.Load(1), &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: nft.Word(^bits), Xor: nft.Word(0)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

func (c Config) sourceChains(u Uplink) []nft.Chain {
	const routedChain = "routed"
	var uplinks, routed, tunnelled []nft.Rule
	for _, link := range u.links {
		uplinks = append(uplinks, nft.NewRule("towards other nodes", nft.To(nft.Is, link), nft.Jump(routedChain)))
	}
	for _, f := range nft.Families {
		noPod := nft.NotIn(podSet(f), f.Src())
		if addr := u.Addr(f.IPv6); addr.IsValid() {
			toPod := slices.Concat(f.Only(), nft.In(podSet(f), f.Dst()))
			if mark := c.MasqueradeMark; mark != 0 {
				routed = append(routed, nft.NewRule("the proxy's masquerade", toPod, nft.CtDNAT(), nft.Mark.HasAny(mark), clearMark(mark), snatRandomly(addr)))
			}
			routed = append(routed,
				nft.NewRule("a Service's client", toPod, noPod, nft.CtDNAT(), snatRandomly(addr)),
				nft.NewRule("the node's other addresses", toPod, nft.NotIn(admittedSet(f), f.Src()), fromLocalAddress(), nft.SNAT(addr)))
			// Another node would not know this one by whichever address a masquerade picks.
			for _, bridge := range c.Bridges {
				routed = append(routed, nft.NewRule("a pod, to another node itself", nft.From(nft.Is, bridge), f.Only(), nft.In(nodeSet(f), f.Dst()),
					nft.NotIn(unmasqueradedSet(f), f.Dst()), nft.Ct(expr.CtKeySTATUS, 4).Masked(nft.Word(nft.StatusDNAT), nft.Is, nft.Word(0)...), nft.SNAT(addr)))
			}
		}
		if gateway := u.Gateway(f.IPv6); gateway.IsValid() {
			toPod := slices.Concat(nft.To(nft.Is, Device), f.Only(), nft.In(podSet(f), f.Dst()))
			tunnelled = append(tunnelled,
				nft.NewRule("a Service's client", toPod, noPod, nft.CtDNAT(), snatRandomly(gateway)),
				nft.NewRule("the node, as its gateway", toPod, noPod, fromLocalAddress(), nft.SNAT(gateway)))
		}
		for _, bridge := range c.Bridges {
			tunnelled = append(tunnelled, nft.NewRule("a gateway, as its node", nft.To(nft.Is, bridge), f.Only(), snatByMap(f, "gateways"+f.Suffix())))
		}
	}
	return []nft.Chain{
		{Name: routedChain, Rules: routed},
		{Name: "uplink_source", Type: "nat", Hook: unix.NF_INET_POST_ROUTING, Priority: beforeProxy, Rules: uplinks},
		{Name: "tunnel_source", Type: "nat", Hook: unix.NF_INET_POST_ROUTING, Priority: afterPlugin, Rules: tunnelled},
	}
}
