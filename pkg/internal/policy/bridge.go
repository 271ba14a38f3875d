package policy

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// The bridge table shuts the ways round the inet table, by veth. It has no
// conntrack, so it judges no flow. It lets a limited workload have only frames
// that the inet table will see and attribute rightly: untagged unicast IP
// between the addresses that the two ends were given.

// The bridge family's hooks.
const (
	bridgePrerouting = iota
	bridgeInput
	bridgeForward
	bridgeOutput
)

const (
	// bridgePriority comes before br_netfilter, at 0, and after ipspoofchk.
	bridgePriority = -190
	// vethPrefix starts the name of each veth that gangway makes.
	vethPrefix = "vethg"

	limitedChain = "limited"
	closedChain  = "closed"
	taggedChain  = "tagged"
)

// notUnicast holds the destinations that reach more than the address's owner,
// or that no workload was given: multicast, broadcast and link-local.
var notUnicast = []netip.Prefix{netip.MustParsePrefix("224.0.0.0/3"), netip.MustParsePrefix("fe00::/7")}

func carries(protocol uint16) nft.Phrase {
	return nft.Meta(expr.MetaKeyPROTOCOL, 2).Compare(nft.Is, nft.Port(protocol)...)
}

// only must come before a rule's first phrase about addresses.
func only(f nft.Family) nft.Phrase {
	if f.IPv6 {
		return carries(unix.ETH_P_IPV6)
	}
	return carries(unix.ETH_P_IP)
}

// ifTagged applies verdict to frames with a VLAN tag. br_netfilter skips them,
// and a container takes one with VLAN 0 as if it had no tag.
func ifTagged(verdict nft.Phrase) []nft.Rule {
	etherType := nft.Payload(expr.PayloadBaseLLHeader, 12, 2)
	return []nft.Rule{
		nft.NewRule("a VLAN tag", etherType.Compare(nft.Is, nft.Port(unix.ETH_P_8021Q)...), verdict),
		nft.NewRule("a VLAN tag", etherType.Compare(nft.Is, nft.Port(unix.ETH_P_8021AD)...), verdict),
	}
}

func (t *builder) addBridgeChains(rs Ruleset) {
	fromLimited := nft.In(t.set(limitedVeths(Egress)).Name, nft.IIFName)
	toLimited := nft.In(t.set(limitedVeths(Ingress)).Name, nft.OIFName)
	t.set(vethsSet)
	t.set(dhcpSet)

	var tagged, input, forward, output []nft.Rule
	if rs.CloseUnknown {
		unknown := func(port nft.Field, group expr.MetaKey) nft.Rule {
			return nft.NewRule("a veth that is no workload's", port.Compare(nft.Is, []byte(vethPrefix)...),
				nft.Meta(group, 4).Compare(nft.Is, nft.Word(kernel.VethGroup)...), nft.NotIn(vethsSet.Name, port), nft.Goto(closedChain))
		}
		input, output = append(input, unknown(nft.IIFName, expr.MetaKeyIIFGROUP)), append(output, unknown(nft.OIFName, expr.MetaKeyOIFGROUP))
		forward = slices.Concat(input, output)
	}
	for _, veth := range rs.Unfiltered {
		t.addKey(unfilteredSet, nft.Ifname(veth))
	}
	if len(rs.Unfiltered) > 0 {
		forward = append(forward,
			nft.NewRule("no br_netfilter", fromLimited, nft.In(unfilteredSet.Name, nft.IIFName), nft.Goto(closedChain)),
			nft.NewRule("no br_netfilter", toLimited, nft.In(unfilteredSet.Name, nft.OIFName), nft.Goto(closedChain)))
	}
	for _, f := range nft.Families {
		input = append(input, nft.NewRule("a forged source", only(f), t.forged(f), nft.Drop()))
		// A bridge that filters VLANs takes the tag off before the forward hook.
		tagged = append(tagged, nft.NewRule("ingress is limited", only(f), nft.In(t.set(limitedSet(f)).Name, f.Dst()), nft.Drop()))
	}
	tagged = append(tagged, nft.NewRule("egress is limited", fromLimited, nft.Drop()))
	egress := nft.NewRule("egress is limited", fromLimited, nft.Goto(limitedChain))
	input = append(input, egress)
	forward = append(forward, egress, nft.NewRule("ingress is limited", toLimited, nft.Goto(limitedChain)))

	base := func(name string, hook uint32, rules []nft.Rule) {
		if len(rules) > 0 && !rs.OnlyAudit {
			t.addChain(nft.Chain{Name: name, Type: "filter", Hook: hook, Priority: bridgePriority, Rules: rules})
		}
	}
	base("prerouting", bridgePrerouting, ifTagged(nft.Goto(taggedChain)))
	base("input", bridgeInput, input)
	base("forward", bridgeForward, forward)
	base("output", bridgeOutput, output)
	t.addChain(nft.Chain{Name: taggedChain, Rules: tagged})
	t.addChain(nft.Chain{Name: limitedChain, Rules: t.limitedRules()})
	t.addChain(nft.Chain{Name: closedChain, Rules: closedRules()})
}

// limitedRules see the frames of which at least one end is limited. The other
// is a workload, the host, or a port that leads to the LAN.
func (t *builder) limitedRules() []nft.Rule {
	rules := ifTagged(nft.Drop())
	var others []nft.Rule
	for i, f := range nft.Families {
		from, to := nft.In(originsSet(f).Name, nft.IIFName, f.Src()), nft.In(originsSet(f).Name, nft.OIFName, f.Dst())
		rules = append(rules, nft.NewRule("between workloads", only(f), from, to, nft.Accept()))
		others = append(others,
			nft.NewRule("to the host or the LAN", only(f), from, nft.NotIn(vethsSet.Name, nft.OIFName), f.Daddr(nft.IsNot, notUnicast[i]), nft.Accept()),
			nft.NewRule("from the LAN", only(f), to, nft.NotIn(vethsSet.Name, nft.IIFName), nft.NotIn(pinnedSet(f).Name, f.Src()), nft.Accept()))
	}
	return slices.Concat(rules, others, []nft.Rule{nft.NewRule("the rest", nft.Goto(closedChain))})
}

// closedRules leave a veth only what it takes to have an address on a link.
func closedRules() []nft.Rule {
	// nft 0.9.8 lists a rule about UDP without its family, unless it reads the IP header.
	version := nft.Payload(expr.PayloadBaseNetworkHeader, 0, 1)
	ip4, ip6 := slices.Concat(only(nft.IP4), version.Masked([]byte{0xf0}, nft.Is, 4<<4)), only(nft.IP6)
	fromWorkload, toWorkload := nft.In(vethsSet.Name, nft.IIFName), nft.In(vethsSet.Name, nft.OIFName)
	noWorkload := slices.Concat(nft.NotIn(vethsSet.Name, nft.IIFName), nft.NotIn(vethsSet.Name, nft.OIFName))
	return []nft.Rule{
		nft.NewRule("ARP", carries(unix.ETH_P_ARP), nft.Accept()),
		nft.NewRule("neighbour discovery", ip6, neighbourDiscovery(), nft.Accept()),
		nft.NewRule("between workloads", fromWorkload, toWorkload, nft.Drop()),
		nft.NewRule("multicast listeners, and asking for routers", ip6, icmpv6(listenerQuery, routerSolicitation), nft.Accept()),
		nft.NewRule("multicast listeners", ip6, icmpv6(listenerReport, listenerReport), nft.Accept()),
		nft.NewRule("routers", toWorkload, ip6, icmpv6(routerAdvertisement, routerAdvertisement), nft.Accept()),
		nft.NewRule("DHCP", nft.In(dhcpSet.Name, nft.IIFName), ip4, dhcp(Egress), nft.Accept()),
		nft.NewRule("DHCP", nft.In(dhcpSet.Name, nft.OIFName), ip4, dhcp(Ingress), nft.Accept()),
		// A container becomes a workload only once it has its lease.
		nft.NewRule("a first lease", noWorkload, ip4, nft.IP4.Daddr(nft.Is, netip.MustParsePrefix("255.255.255.255/32")), dhcp(Egress), nft.Accept()),
		nft.NewRule("a first lease", noWorkload, nft.IIFName.Compare(nft.IsNot, []byte(vethPrefix)...), ip4, dhcp(Ingress), nft.Accept()),
		nft.NewRule("the rest", nft.Drop()),
	}
}
