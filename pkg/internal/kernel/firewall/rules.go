// Package firewall clears a way through other people's firewalls: iptables in
// both flavours, and firewalld. An accept in gangway's own table could not undo
// their drops. It overrides a host's default verdict, and never a rule that
// someone wrote on purpose.
package firewall

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// The chains that FORWARD jumps to.
const (
	AdminChain   = "GANGWAY-ADMIN"
	ForwardChain = "GANGWAY-FORWARD"
)

// rule is a rule in one of gangway's two chains.
type rule struct {
	network string
	match   []string
	target  string
	// list is set if the target is the root of one.
	list *listChain
}

// rules holds those of each of the two chains.
type rules map[string][]rule

// networks names those that have rules, each once.
func (all rules) networks() []string {
	var names []string
	for _, r := range slices.Concat(all[AdminChain], all[ForwardChain]) {
		if !slices.Contains(names, r.network) {
			names = append(names, r.network)
		}
	}
	return names
}

// comment is how the rule is recognised. It repeats the matches, because each
// release and flavour of iptables has its own way to store and print them.
func (r rule) comment() string {
	words := slices.DeleteFunc(slices.Clone(r.match), func(w string) bool { return w == "-m" || w == "conntrack" || w == "--ctstate" })
	return fmt.Sprintf("gangway %.64s: %s", r.network, cmp.Or(strings.Join(words, " "), "everything"))
}

// text is r as iptables-restore reads it. config allows no space, quote or
// backslash in the names that it holds.
func (r rule) text() string {
	return fmt.Sprintf("%s -m comment --comment %q -j %s", strings.Join(r.match, " "), r.comment(), r.target)
}

func ctstate(states string, match ...string) []string {
	return slices.Concat(match, []string{"-m", "conntrack", "--ctstate", states})
}

// wanted returns the rules of each chain for one family, or nil if no network needs any.
func wanted(networks []*state.Network, ipv6 bool) rules {
	var sources, admin, early, forward []rule
	for _, n := range networks {
		if !usesIptables(n, ipv6) {
			continue
		}
		jump := func(target string, match ...string) rule { return rule{network: n.Name, match: match, target: target} }
		accept := func(match ...string) rule { return jump("ACCEPT", match...) }
		// The reference shows its admin chain all that is forwarded, once however many networks name it.
		seesAll := func(r rule) bool { return r.match == nil && r.target == n.Firewall.AdminChain }
		if n.Firewall.AcceptFirst && !slices.ContainsFunc(admin, seesAll) {
			admin = append(admin, jump(n.Firewall.AdminChain))
		}
		for _, side := range sides(n, ipv6) {
			if n.Parts.Has(config.PartFirewall) && !n.Firewall.AcceptFirst {
				// The source's admin chain goes first, and sees traffic within the network once.
				sources = append(sources, jump(n.Firewall.AdminChain, side.from...))
				admin = append(admin, jump(n.Firewall.AdminChain, slices.Concat([]string{"!"}, side.from, side.to)...))
			}
			switch {
			case !n.Parts.Has(config.PartFirewall): // portmap alone opens its ports, and no more
				forward = append(forward, accept(ctstate("DNAT", side.to...)...), accept(ctstate("DNAT", side.from...)...))
				continue
			case n.Firewall.AcceptFirst:
				if n.IsolationChain != "" {
					sources = append(sources, jump(n.IsolationChain, side.from...))
				}
				early = append(early, accept(side.from...), accept(ctstate("RELATED,ESTABLISHED", side.to...)...))
			case n.LAN || !n.Link.Gateway:
				// The host is not this bridge's router, and must not become the LAN's.
				forward = append(forward, accept(slices.Concat(side.from, side.to)...), accept(ctstate("DNAT", side.from...)...))
				if n.Link.Gateway {
					for _, subnet := range n.Prefixes(ipv6) {
						forward = append(forward, accept(append(slices.Clone(side.from), "-s", subnet.String())...))
					}
				}
			default:
				forward = append(forward, accept(side.from...))
			}
			// Two rules, since nft lists the three states as DNAT alone, and some hosts load that listing at boot.
			forward = append(forward, accept(ctstate("RELATED,ESTABLISHED", side.to...)...), accept(ctstate("DNAT", side.to...)...))
			forward = append(forward, acceptListed(n, "-s", admitted(n, ipv6), side.to)...)
		}
		if n.HostLink() != n.Bridge && n.Parts.Has(config.PartFirewall) {
			// br_netfilter shows traffic within a VLAN as the bridge's own.
			forward = append(forward, accept("-i", n.Bridge, "-o", n.Bridge))
		}
		// A NodePort's traffic to a pod on another node never touches the bridge.
		for _, flag := range []string{"-d", "-s"} {
			forward = append(forward, acceptListed(n, flag, state.OfFamily(n.Firewall.ClusterCIDRs, ipv6), ctstate("DNAT"))...)
		}
	}
	if len(forward) == 0 {
		return nil
	}
	return rules{AdminChain: slices.Concat(sources, admin, early), ForwardChain: forward}
}

// acceptListed accepts what fits match and has one of prefixes at flag, -s or -d.
func acceptListed(n *state.Network, flag string, prefixes []netip.Prefix, match []string) []rule {
	if len(prefixes) > longestInline {
		list := newTree(flag, prefixes)
		return []rule{{network: n.Name, match: match, target: list.name, list: list}}
	}
	var each []rule
	for _, p := range prefixes {
		each = append(each, rule{network: n.Name, match: append([]string{flag, p.String()}, match...), target: "ACCEPT"})
	}
	return each
}

func usesIptables(n *state.Network, ipv6 bool) bool {
	layer2 := len(n.Subnets) == 0 // br_netfilter shows FORWARD its traffic in either family
	return n.Parts.Has(config.PartFirewall|config.PartPorts) && n.Firewall.Backend.Allows(config.BackendIptables) &&
		(layer2 || len(n.Prefixes(ipv6)) > 0)
}

// side is how to match traffic from and to a network.
type side struct{ from, to []string }

// sides matches by bridge, or by subnet where the reference plugins would.
func sides(n *state.Network, ipv6 bool) []side {
	if n.Bridge != "" && !n.Firewall.AcceptFirst {
		return []side{{[]string{"-i", n.HostLink()}, []string{"-o", n.HostLink()}}}
	}
	var all []side
	for _, subnet := range n.Prefixes(ipv6) {
		all = append(all, side{[]string{"-s", subnet.String()}, []string{"-d", subnet.String()}})
	}
	return all
}

// admitted returns the sources that may reach n's containers at their own addresses.
func admitted(n *state.Network, ipv6 bool) []netip.Prefix {
	sources := state.OfFamily(slices.Concat(n.Firewall.ClusterCIDRs, n.Firewall.IngressCIDRs), ipv6)
	if all := slices.IndexFunc(sources, func(p netip.Prefix) bool { return p.Bits() == 0 }); all >= 0 {
		return sources[all : all+1]
	}
	slices.SortFunc(sources, netip.Prefix.Compare)
	return slices.Compact(sources)
}
