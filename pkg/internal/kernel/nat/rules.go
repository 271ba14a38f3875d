package nat

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Chains that others jump to.
const (
	publishChain = "publish"
	closedChain  = "from_closed"
)

// DNATPriority puts published ports just behind iptables' DNAT.
const DNATPriority = -99

// inetChains is the packet path. docs/architecture.md gives the reason for each
// hook and priority. A chain comes before any that jumps to it.
func inetChains(networks []*state.Network) []chain {
	return []chain{
		{name: publishChain, rules: publish(networks)},
		{name: closedChain, rules: fromClosed(networks)},
		{"guard", "filter", unix.NF_INET_PRE_ROUTING, -300, guard(networks)},
		{"prerouting", "nat", unix.NF_INET_PRE_ROUTING, DNATPriority, []rule{
			fixed("127.0.0.1 is for the host alone", ip4.only(), ip4.daddr(is, loopback4), leave()),
			fixed("ports, from outside", toLocalAddress(), jump(publishChain)),
		}},
		{"output", "nat", unix.NF_INET_LOCAL_OUT, DNATPriority, []rule{
			fixed("ports, from the host", toLocalAddress(), jump(publishChain)),
		}},
		{"forward", "filter", unix.NF_INET_FORWARD, -10, forward(networks)},
		{"postrouting", "nat", unix.NF_INET_POST_ROUTING, 101, postrouting(networks)},
	}
}

func bridgeChains() []chain {
	const bridgePrerouting = 0
	return []chain{{"macspoofchk", "filter", bridgePrerouting, -300, []rule{
		fixed("macspoofchk", iifnameIn(checkedSet), senderNotIn(macSet), drop()),
	}}}
}

// publish sees the first packet of each flow to a local address.
//
// Postrouting must tell this DNAT from kube-proxy's, which keeps a pod's
// address. So packets that may need their source rewritten are marked before
// the lookups, and unmarked if none hits. The mark is never put on a packet from
// the LAN without masqAll, as the reference portmap would masquerade it.
func publish(networks []*state.Network) []rule {
	rules := []rule{fixed("note UDP ports that may have flows", addUDPPort(seenSet))}
	var bits uint32
	for _, n := range networks {
		if !n.Parts.Has(config.PartPorts) {
			continue
		}
		bit := markOf(n)
		bits |= bit
		if n.Publish.SNAT && n.Publish.MasqAll {
			rules = append(rules, of(n, "mark for masqAll", writeMark(bit, bit)))
			continue
		}
		for f, subnet := range subnets(n) {
			rules = append(rules, of(n, "mark own containers", f.only(), f.saddr(is, subnet), writeMark(bit, bit)))
		}
	}
	rules = append(rules,
		fixed("ports on one IPv4 address", ip4.only(), ip4.dnatByMap(ip4.portMap(true), true)),
		fixed("ports on one IPv6 address", ip6.only(), ip6.dnatByMap(ip6.portMap(true), true)),
		fixed("ports on 127.0.0.1", ip4.only(), ip4.daddr(is, netip.PrefixFrom(localhost, 32)), ip4.dnatByMap(ip4.portMap(false), false)),
		fixed("ports on other IPv4 addresses", ip4.only(), ip4.daddr(isNot, loopback4), ip4.dnatByMap(ip4.portMap(false), false)),
		fixed("ports on other IPv6 addresses", ip6.only(), ip6.daddr(isNot, loopback6, linkLocal6), ip6.dnatByMap(ip6.portMap(false), false)),
	)
	if bits != 0 {
		rules = append(rules, fixed("not published: unmark", writeMark(bits, 0)))
	}
	return rules
}

// Covers reports whether a port published on every address answers on addr.
// It says in Go what the last three lookups of publish say.
func Covers(addr netip.Addr) bool {
	return addr == localhost || !addr.IsLoopback() && !linkLocal6.Contains(addr)
}

// postrouting rewrites the source of egress, and of the traffic to a published
// port whose reply would otherwise miss the host. Its priority lets an
// operator's own SNAT, and kube-proxy's, decide first.
func postrouting(networks []*state.Network) []rule {
	var replies, egress []rule
	for _, n := range networks {
		bit := markOf(n)
		for f, subnet := range subnets(n) {
			if n.Publish.SNAT {
				from := f.saddr(is, subnet)
				if n.Publish.MasqAll {
					from = nil
				}
				replies = append(replies, of(n, "masquerade hairpin to "+subnet.String(), f.only(), from, f.daddr(is, subnet), marked(bit), masquerade()))
			}
			if n.Publish.SNAT && !f.ipv6 {
				replies = append(replies, of(n, "masquerade loopback to "+subnet.String(), f.only(), f.saddr(is, loopback4), f.daddr(is, subnet), masquerade()))
			}
			if n.Link.Masquerade && n.Parts.Has(config.PartPorts) {
				egress = append(egress, of(n, "keep the address to a published port", f.only(), f.saddr(is, subnet), marked(bit), ctDNAT(), leave()))
			}
			if n.Link.Masquerade {
				egress = append(egress, of(n, "masquerade egress from "+subnet.String(), f.only(), f.saddr(is, subnet), f.daddr(isNot, unmasqueraded(n, f)...), masquerade()))
			}
		}
	}
	return append(replies, egress...)
}

// unmasqueraded returns the destinations that see n's containers' own addresses.
func unmasqueraded(n *state.Network, f family) []netip.Prefix {
	return slices.Concat(n.Prefixes(f.ipv6), state.OfFamily(n.Firewall.ClusterCIDRs, f.ipv6), f.onLink)
}

// guard keeps containers from the host's loopback, which route_localnet opens.
// It runs before conntrack turns a reply's address back into 127.0.0.1.
func guard(networks []*state.Network) []rule {
	var rules []rule
	for _, n := range networks {
		from := iifname(is, n.Bridge)
		if n.Bridge == "" {
			if !n.Publish.SNAT {
				continue
			}
			from = iifname(isNot, "lo") // another plugin's links, one a container
		}
		rules = append(rules,
			of(n, "guard: nothing to loopback", from, ip4.only(), ip4.daddr(is, loopback4), drop()),
			of(n, "guard: nothing from loopback", from, ip4.only(), ip4.saddr(is, loopback4), drop()))
	}
	return rules
}

// forward says who gets in. Only its drops are final: an accept here cannot undo
// a drop in another table, which is the job of package firewall.
func forward(networks []*state.Network) []rule {
	var leaks, policies, published []rule
	anySameBridge := len(fromClosed(networks)) > 0
	for _, n := range networks {
		if n.Bridge == "" {
			continue
		}
		for f, subnet := range subnets(n) {
			if n.Link.Masquerade { // NAT skips what conntrack calls invalid
				leaks = append(leaks, of(n, "no unmasqueraded packets from "+subnet.String(), ctState(expr.CtStateBitINVALID),
					f.only(), f.saddr(is, subnet), f.daddr(isNot, unmasqueraded(n, f)...), drop()))
			}
		}
		if n.Isolated() && !n.LAN {
			policies = append(policies, of(n, "no route to neighbours", iifname(is, n.Bridge), oifname(is, n.Bridge), drop()))
		}
		if anySameBridge && n.Parts.Has(config.PartFirewall) && n.Firewall.Policy != config.PolicyOpen {
			policies = append(policies, of(n, "policy is not open", iifname(is, n.Bridge), jump(closedChain)))
		}
		if n.Firewall.Policy == config.PolicyPublished {
			published = append(published, publishedOnly(n)...)
		}
	}
	established := fixed("known flows", ctState(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), accept())
	// A rule of its own: no test of ct status holds for a packet that is invalid or untracked.
	dnat := fixed("anyone's DNAT", ctDNAT(), accept())
	return slices.Concat([]rule{established}, leaks, policies, []rule{dnat}, published)
}

func publishedOnly(n *state.Network) []rule {
	var rules []rule
	for _, f := range families {
		admitted := state.OfFamily(slices.Concat(n.Firewall.ClusterCIDRs, n.Firewall.IngressCIDRs), f.ipv6)
		if !slices.ContainsFunc(admitted, func(p netip.Prefix) bool { return p.Bits() == 0 }) {
			rules = append(rules, of(n, "published ports only",
				oifname(is, n.Bridge), iifname(isNot, n.Bridge), f.only(), f.saddr(isNot, admitted...), drop()))
		}
	}
	return rules
}

// fromClosed sees new flows from the bridges whose policy is not open.
func fromClosed(networks []*state.Network) []rule {
	var rules []rule
	for _, n := range networks {
		if n.Bridge != "" && n.Closed() {
			rules = append(rules, of(n, "same bridge only", oifname(is, n.Bridge), iifname(isNot, n.Bridge), drop()))
		}
	}
	return rules
}

func markOf(n *state.Network) uint32 { return 1 << n.Publish.MarkBit }

// subnets yields each of n's subnets with its family.
func subnets(n *state.Network) func(yield func(family, netip.Prefix) bool) {
	return func(yield func(family, netip.Prefix) bool) {
		for _, f := range families {
			for _, subnet := range n.Prefixes(f.ipv6) {
				if !yield(f, subnet) {
					return
				}
			}
		}
	}
}
