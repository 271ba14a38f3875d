package nat

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// Chains that are named in several places.
const (
	publishChain   = "publish"
	publishedChain = "published"
	closedChain    = "from_closed"
	sourceChain    = "other_source"
	guardChain     = "guard"
)

// DNATPriority puts published ports just behind iptables' DNAT.
const DNATPriority = -99

// publishLabel is the conntrack label of a flow that has met publishChain. With
// a rewritten destination it tells gangway's DNAT from kube-proxy's. A packet's
// mark could not, since VPNs and others use all of its bits.
const publishLabel = 113

// inetChains is the packet path. docs/packet-path.md gives the reason for each
// hook and priority. A chain comes before any that jumps to it.
func inetChains(all []*kernel.Network) []nft.Chain {
	networks := slices.DeleteFunc(slices.Clone(all), func(n *kernel.Network) bool { return n.Spared })
	hooked := func(name, kind string, hook uint32, priority int32, rules ...nft.Rule) nft.Chain {
		return nft.Chain{Name: name, Type: kind, Hook: hook, Priority: priority, Rules: rules}
	}
	note := nft.NewRule("note UDP ports that may have flows", nft.Protocol(unix.IPPROTO_UDP), nft.ToLocalAddress(), nft.Jump(seenChain))
	refuse := []nft.Rule{nft.NewRule("count for doctor", nft.Counter(), nft.Drop())}
	return []nft.Chain{
		{Name: seenChain, Rules: noteUDP()},
		{Name: publishChain, Rules: publish(networks)},
		{Name: publishedChain, Rules: published(networks)},
		{Name: closedChain, Rules: fromClosed(networks)},
		{Name: sourceChain, Rules: otherSource(networks)},
		{Name: NoRouterChain(false), Rules: refuse},
		{Name: NoRouterChain(true), Rules: refuse},
		hooked(guardChain, "filter", unix.NF_INET_PRE_ROUTING, -300, guard(networks)...),
		hooked("udp_prerouting", "nat", unix.NF_INET_PRE_ROUTING, -199, note),
		hooked("udp_output", "nat", unix.NF_INET_LOCAL_OUT, -199, note),
		hooked("prerouting", "nat", unix.NF_INET_PRE_ROUTING, DNATPriority,
			nft.NewRule("127.0.0.1 is for the host alone", ip4.Only(), ip4.Daddr(is, loopback4), nft.Return()),
			nft.NewRule("ports, from outside", nft.ToLocalAddress(), nft.Jump(publishChain))),
		hooked("output", "nat", unix.NF_INET_LOCAL_OUT, DNATPriority,
			nft.NewRule("begins on the host", nft.SetCtLabel(outputLabel)),
			nft.NewRule("ports, from the host", nft.ToLocalAddress(), nft.Jump(publishChain))),
		hooked("sources", "filter", unix.NF_INET_PRE_ROUTING, -90, sources(networks)...),
		hooked("input", "filter", unix.NF_INET_LOCAL_IN, -10, notForTheHost(networks)...),
		hooked("forward", "filter", unix.NF_INET_FORWARD, -10, append(forward(networks, len(networks) < len(all)), forgedTransit(all)...)...),
		hooked("postrouting", "nat", unix.NF_INET_POST_ROUTING, 101, postrouting(networks)...),
		hooked(transitChain, "filter", unix.NF_INET_POST_ROUTING, 200, transit(all)...),
	}
}

// publish sees the first packet of each flow to a local address that no earlier
// DNAT has taken. Each lookup names its protocol, or nft 0.9.8 could not load it.
func publish(networks []*kernel.Network) []nft.Rule {
	rules := []nft.Rule{nft.NewRule("a DNAT from here on is gangway's", nft.SetCtLabel(publishLabel))}
	for _, f := range families {
		rules = append(rules, toConditions(networks, f, true)...)
		for _, p := range protocols {
			rules = append(rules, nft.NewRule(p.String()+" ports on one "+f.String()+" address",
				f.Only(), nft.Protocol(uint8(p)), f.DNATByMap(partOf(f.portMap(true), p), f.Dst(), nft.Dport)))
		}
	}
	otherLoopback := []nft.Phrase{ip4.Only(), ip4.Daddr(is, loopback4)}
	for _, addr := range config.Localhosts {
		otherLoopback = append(otherLoopback, ip4.Daddr(isNot, netip.PrefixFrom(addr, 32)))
	}
	rules = append(rules,
		nft.NewRule("not the rest of loopback", append(otherLoopback, nft.Return())...),
		nft.NewRule("not ::1", ip6.Only(), ip6.Daddr(is, loopback6), nft.Return()),
		nft.NewRule("not link-local addresses", ip6.Only(), ip6.Daddr(is, linkLocal6), nft.Return()))
	for _, f := range families {
		rules = append(rules, toConditions(networks, f, false)...)
		for _, p := range protocols {
			rules = append(rules, nft.NewRule(p.String()+" ports on every "+f.String()+" address",
				f.Only(), nft.Protocol(uint8(p)), f.DNATByMap(f.portMap(false), nft.L4Proto, nft.Dport)))
		}
	}
	return rules
}

// Covers reports whether a port published on every address answers on addr.
// It says in Go what the three returns in publish say.
func Covers(addr netip.Addr) bool {
	return slices.Contains(config.Localhosts, addr) || !addr.IsLoopback() && !linkLocal6.Contains(addr)
}

// published sees the flows that publish has sent to a container. It rewrites the
// source where the reply would miss the host, and spares the rest the egress rules.
func published(networks []*kernel.Network) []nft.Rule {
	var rewrites, keeps []nft.Rule
	for _, n := range networks {
		if !n.Parts.Has(config.PartPorts) {
			continue
		}
		for _, f := range familiesOn(n) {
			to := inSubnets(n, f, f.Dst(), is)
			keeps = append(keeps, of(n, "keep other "+f.String()+" clients' addresses", f.Only(), to, nft.Accept()))
			switch {
			case !n.Publish.SNAT:
			case n.Publish.MasqAll:
				rewrites = append(rewrites, of(n, "masquerade every "+f.String()+" client", f.Only(), to, nft.Masquerade()))
			default:
				rewrites = append(rewrites, of(n, "masquerade "+f.String()+" hairpin", f.Only(), inSubnets(n, f, f.Src(), is), to, nft.Masquerade()))
				if !f.IPv6 {
					rewrites = append(rewrites, of(n, "masquerade loopback", f.Only(), f.Saddr(is, loopback4), to, nft.Masquerade()))
				}
			}
		}
	}
	return append(rewrites, keeps...)
}

// postrouting rewrites sources. Its priority lets an operator's own SNAT, and
// kube-proxy's, decide first.
func postrouting(networks []*kernel.Network) []nft.Rule {
	rules := []nft.Rule{nft.NewRule("to a published port", nft.CtDNAT(), nft.CtLabel(publishLabel), nft.Jump(publishedChain))}
	for _, n := range networks {
		if !n.Link.Masquerade {
			continue
		}
		for _, f := range familiesOn(n) {
			rewrite := nft.Masquerade()
			for _, addr := range n.Egress.SNATAddresses {
				if addr.Is6() == f.IPv6 {
					rewrite = nft.SNAT(addr)
				}
			}
			rules = append(rules, of(n, "masquerade "+f.String()+" egress", egress(n, f), rewrite))
		}
	}
	return rules
}

// egress matches the packets of n's containers whose source is to be rewritten.
func egress(n *kernel.Network, f family) nft.Phrase {
	return slices.Concat(f.Only(), isMember(n, f, f.Src()), inSubnets(n, f, f.Dst(), isNot), f.Daddr(isNot, f.onLink...),
		clusterList.excludes(n, f, f.Dst()), nonMasqueradeList.excludes(n, f, f.Dst()))
}

// unmasqueraded returns the destinations that egress leaves out.
func unmasqueraded(n *kernel.Network, f family) []netip.Prefix {
	return slices.Concat(n.Prefixes(f.IPv6), f.onLink, n.Firewall.ClusterCIDRs, n.Egress.NonMasqueradeCIDRs)
}
