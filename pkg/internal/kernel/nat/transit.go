package nat

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// Containers need forwarding on every link, and the kernel then routes for anyone.
// Where nobody has asked for that, transitChain drops it.

// transitChain comes after every source NAT. What another program translates, as
// Docker, libvirt and most VPN servers do, it means to have routed.
const transitChain = "transit"

// outputLabel is the conntrack label of a flow that began in the host's output hook. From a VRF
// or an ipvlan link, nothing else tells such a flow from a routed one in postrouting.
const outputLabel = 111

// NoRouterChain counts and drops what the host does not route in one family.
func NoRouterChain(ipv6 bool) string {
	if ipv6 {
		return "no_router6"
	}
	return "no_router4"
}

// routedSet names the links that someone else has turned forwarding on for.
func routedSet(f family) string { return "routed_links" + f.Suffix() }

// guarded returns the families in which the host forwards only for containers.
func guarded(networks []*kernel.Network) []family {
	return slices.DeleteFunc(slices.Clone(families), func(f family) bool {
		return !slices.ContainsFunc(networks, func(n *kernel.Network) bool { return n.Forwards(f.IPv6) && !n.Transit(f.IPv6).All })
	})
}

// transitSets takes whole to mean that the single links have been read.
func transitSets(networks []*kernel.Network, whole bool) []nft.Set {
	var sets []nft.Set
	for _, f := range families {
		set := nft.Set{Name: routedSet(f), Key: nft.Type{nftables.TypeIFName}, Declared: whole, Minor: true}
		for _, name := range networks[0].Transit(f.IPv6).Links {
			set.Elements = append(set.Elements, nft.Element{Key: string(nft.Ifname(name))})
		}
		sets = append(sets, set)
	}
	return sets
}

func transit(all []*kernel.Network) []nft.Rule {
	if len(guarded(all)) == 0 {
		return nil
	}
	rules := []nft.Rule{
		nft.NewRule("known flows", nft.Known(), nft.Accept()),
		nft.NewRule("the host's own, or bridged", nft.Meta(expr.MetaKeyIIF, 4).Compare(is, nft.Word(0)...), nft.Accept()),
		nft.NewRule("anyone's DNAT", nft.CtDNAT(), nft.Accept()),
		nft.NewRule("anyone's SNAT", nft.Ct(expr.CtKeySTATUS, 4).HasAny(nft.StatusSNAT), nft.Accept()),
	}
	for _, n := range all {
		if n.HostRoutes && n.Bridge != "" && !n.Spared {
			rules = append(rules, containersTransit(n)...)
		}
	}
	// These name a link that they came in by, though the host did not route them.
	rules = append(rules,
		nft.NewRule("began on the host", nft.CtLabel(outputLabel), nft.Accept()),
		nft.NewRule("the host's tunnels", nft.FromLocalAddress(), nft.Accept()),
		nft.NewRule("IPVS", nft.ToLocalAddress(), nft.Accept()),
		nft.NewRule("neighbour discovery", ip6.Only(), nft.Payload(expr.PayloadBaseNetworkHeader, 7, 1).Compare(is, 255), nft.Accept()))
	for _, f := range guarded(all) {
		rules = append(rules,
			nft.NewRule("links that others route "+f.String()+" for", f.Only(), nft.In(routedSet(f), nft.IIFName), nft.Accept()),
			nft.NewRule("the host is no "+f.String()+" router", f.Only(), f.Daddr(isNot, f.onLink...), nft.Goto(NoRouterChain(f.IPv6))))
	}
	return rules
}

// containersTransit leaves out the other machines on a bridge that n shares with them.
func containersTransit(n *kernel.Network) []nft.Rule {
	from, to := nft.From(is, n.HostLink()), nft.To(is, n.HostLink())
	if !n.ByAddress() {
		rules := []nft.Rule{of(n, "route to containers", to, nft.Accept())}
		for _, link := range arrivals(n) {
			rules = append(rules, of(n, "route from containers", nft.From(is, link), nft.Accept()))
		}
		return rules
	}
	var rules []nft.Rule
	for _, f := range familiesOn(n) {
		rules = append(rules,
			of(n, "route "+f.String()+" to containers", to, f.Only(), isMember(n, f, f.Dst()), nft.Accept()),
			of(n, "route "+f.String()+" from containers", from, f.Only(), isMember(n, f, f.Src()), nft.Accept()))
	}
	return rules
}

// forgedTransit drops the sources that would get another machine's packet through transitChain:
// a container's, which is masqueraded, and the host's, which the kernel refuses only in IPv4.
func forgedTransit(all []*kernel.Network) (rules []nft.Rule) {
	for _, f := range guarded(all) {
		if f.IPv6 {
			rules = append(rules, nft.NewRule("nobody else sends as the host", f.Only(), f.Saddr(isNot, linkLocal6), nft.FromLocalAddress(), nft.Drop()))
		}
		for _, n := range all {
			if !n.Link.Masquerade || !n.Forwards(f.IPv6) || n.Spared {
				continue
			}
			var elsewhere nft.Phrase
			for _, link := range arrivals(n) {
				elsewhere = append(elsewhere, nft.From(isNot, link)...)
			}
			rules = append(rules, of(n, "nobody else sends "+f.String()+" as a container", elsewhere, egress(n, f), nft.Drop()))
		}
	}
	return rules
}
