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
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// The chains that FORWARD jumps to.
const (
	AdminChain   = "GANGWAY-ADMIN"
	ForwardChain = "GANGWAY-FORWARD"
)

// rule is a rule in one of gangway's two chains.
type rule struct {
	network string
	// address is set if the rule is for one container.
	address netip.Addr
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

// wanted returns the rules of each chain for one family.
// A network that has rules in lost keeps those.
func wanted(networks []*kernel.Network, ipv6 bool, lost map[string]rules) rules {
	var sources, admin, early, forward []rule
	for _, n := range networks {
		if kept := lost[n.Name]; len(kept) > 0 && n.Lost.Has(config.PartFirewall) {
			for _, r := range kept[AdminChain] {
				switch {
				case r.target == "ACCEPT":
					early = append(early, r)
				case len(r.match) > 0 && r.match[0] != "!":
					sources = append(sources, r)
				default:
					admin = append(admin, r)
				}
			}
			forward = append(forward, kept[ForwardChain]...)
			continue
		}
		forward = append(forward, acceptDHCP(n, ipv6)...)
		if !usesIptables(n, ipv6) {
			continue
		}
		jump := func(target string, match ...string) rule { return rule{network: n.Name, match: match, target: target} }
		// The reference shows its admin chain all that is forwarded, once however many networks name it.
		seesAll := func(r rule) bool { return r.match == nil && r.target == n.Firewall.AdminChain }
		if n.Firewall.AcceptFirst && !slices.ContainsFunc(admin, seesAll) {
			admin = append(admin, jump(n.Firewall.AdminChain))
		}
		if link := n.HostLink(); link != "" && n.Firewall.AdminChain != "" && !n.Firewall.AcceptFirst {
			// The source's admin chain goes first, and sees traffic within the network once.
			sources = append(sources, jump(n.Firewall.AdminChain, "-i", link))
			admin = append(admin, jump(n.Firewall.AdminChain, "!", "-i", link, "-o", link))
			if n.ByAddress() || !n.Link.Gateway {
				forward = append(forward, jump("ACCEPT", "-i", link, "-o", link))
			}
		}
		for _, side := range sides(n, ipv6) {
			first, last := side.accepts(n, ipv6)
			early, forward = append(early, first...), append(forward, last...)
		}
		if n.HostLink() != n.Bridge && n.Parts.Has(config.PartFirewall) {
			// br_netfilter shows traffic within a VLAN as the bridge's own.
			forward = append(forward, jump("ACCEPT", "-i", n.Bridge, "-o", n.Bridge))
		}
		// A NodePort's traffic to a pod on another node never touches the bridge.
		for _, flag := range []string{"-d", "-s"} {
			forward = append(forward, acceptListed(n, flag, kernel.OfFamily(n.Firewall.ClusterCIDRs, ipv6), ctstate("DNAT"))...)
		}
	}
	if len(forward) == 0 {
		return rules{}
	}
	return rules{AdminChain: slices.Concat(sources, admin, early), ForwardChain: forward}
}

// acceptDHCP lets a container get its lease under the reference's names. Their accepts
// go by its address, which it has yet to be given, and br_netfilter shows FORWARD the
// broadcasts. A network of gangway's own type accepts all that stays on its bridge.
func acceptDHCP(n *kernel.Network, ipv6 bool) []rule {
	ownType := n.Parts.Has(config.PartFirewall) && !n.Firewall.AcceptFirst
	if !n.Link.DHCP || ipv6 || ownType || !n.Firewall.Backend.Allows(config.BackendIptables) {
		return nil
	}
	const client, server = "68", "67"
	accept := func(from, to string) rule {
		return rule{network: n.Name, match: []string{"-i", n.Bridge, "-o", n.Bridge, "-p", "udp", "--sport", from, "--dport", to}, target: "ACCEPT"}
	}
	return []rule{accept(client, server), accept(server, client)}
}

// accepts returns the accepts of one side of n, for the head of FORWARD and for its end.
func (s side) accepts(n *kernel.Network, ipv6 bool) (first, last []rule) {
	accept := func(match ...string) rule {
		return rule{network: n.Name, address: s.address, match: match, target: "ACCEPT"}
	}
	switch {
	case !n.Parts.Has(config.PartFirewall): // portmap alone opens its ports, and no more
		return nil, []rule{accept(ctstate("DNAT", s.to...)...), accept(ctstate("DNAT", s.from...)...)}
	case n.Firewall.AcceptFirst:
		first = []rule{accept(s.from...), accept(ctstate("RELATED,ESTABLISHED", s.to...)...)}
	case !n.HostRoutes:
		last = []rule{accept(ctstate("DNAT", s.from...)...)}
	default:
		last = []rule{accept(s.from...)}
	}
	// Two rules, since nft lists the three states as DNAT alone, and some hosts load that listing at boot.
	last = append(last, accept(ctstate("RELATED,ESTABLISHED", s.to...)...), accept(ctstate("DNAT", s.to...)...))
	for _, r := range acceptListed(n, "-s", admitted(n, ipv6), s.to) {
		r.address = s.address
		last = append(last, r)
	}
	return first, last
}

// acceptListed accepts what fits match and has one of prefixes at flag, -s or -d.
func acceptListed(n *kernel.Network, flag string, prefixes []netip.Prefix, match []string) []rule {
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

func usesIptables(n *kernel.Network, ipv6 bool) bool {
	layer2 := len(n.Subnets) == 0 // br_netfilter shows FORWARD its traffic in either family
	return n.Parts.Has(config.PartFirewall|config.PartPorts) && n.Firewall.Backend.Allows(config.BackendIptables) &&
		(layer2 || len(n.Prefixes(ipv6)) > 0 || len(n.Openings(ipv6)) > 0)
}

// side is how to match traffic from and to a network, or the container of it that has address.
type side struct {
	from, to []string
	address  netip.Addr
}

// sides matches by bridge, or by subnet where the reference plugins would. Among
// other machines it matches each container.
func sides(n *kernel.Network, ipv6 bool) []side {
	var link side
	if n.Bridge != "" && !n.Firewall.AcceptFirst {
		link = side{from: []string{"-i", n.HostLink()}, to: []string{"-o", n.HostLink()}}
		if !n.ByAddress() {
			return []side{link}
		}
	}
	var all []side
	for _, p := range n.Openings(ipv6) {
		all = append(all, side{slices.Concat(link.from, []string{"-s", p.String()}), slices.Concat(link.to, []string{"-d", p.String()}), containerIn(n, p)})
	}
	return all
}

// containerIn returns the address of the one container that an opening of n is for, if it is for one.
func containerIn(n *kernel.Network, opening netip.Prefix) netip.Addr {
	if n.ByAddress() && opening.IsSingleIP() {
		return opening.Addr()
	}
	return netip.Addr{}
}

// admitted returns the sources that may reach n's containers at their own addresses.
func admitted(n *kernel.Network, ipv6 bool) []netip.Prefix {
	sources := kernel.OfFamily(slices.Concat(n.Firewall.ClusterCIDRs, n.Firewall.IngressCIDRs), ipv6)
	if all := slices.IndexFunc(sources, func(p netip.Prefix) bool { return p.Bits() == 0 }); all >= 0 {
		return sources[all : all+1]
	}
	slices.SortFunc(sources, netip.Prefix.Compare)
	return slices.Compact(sources)
}
