package nat

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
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
func inetChains(networks []*state.Network) []nft.Chain {
	return []nft.Chain{
		{Name: publishChain, Rules: publish(networks)},
		{Name: closedChain, Rules: fromClosed(networks)},
		{Name: "guard", Type: "filter", Hook: unix.NF_INET_PRE_ROUTING, Priority: -300, Rules: guard(networks)},
		{Name: "prerouting", Type: "nat", Hook: unix.NF_INET_PRE_ROUTING, Priority: DNATPriority, Rules: []nft.Rule{
			nft.NewRule("127.0.0.1 is for the host alone", ip4.Only(), ip4.Daddr(is, loopback4), nft.Return()),
			nft.NewRule("ports, from outside", nft.ToLocalAddress(), nft.Jump(publishChain)),
		}},
		{Name: "output", Type: "nat", Hook: unix.NF_INET_LOCAL_OUT, Priority: DNATPriority, Rules: []nft.Rule{
			nft.NewRule("ports, from the host", nft.ToLocalAddress(), nft.Jump(publishChain)),
		}},
		{Name: "forward", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: -10, Rules: forward(networks)},
		{Name: "postrouting", Type: "nat", Hook: unix.NF_INET_POST_ROUTING, Priority: 101, Rules: postrouting(networks)},
	}
}

// publish sees the first packet of each flow to a local address.
//
// Postrouting must tell this DNAT from kube-proxy's, which keeps a pod's
// address. So packets that may need their source rewritten are marked before
// the lookups, and unmarked if none hits. The mark is never put on a packet from
// the LAN without masqAll, as the reference portmap would masquerade it.
func publish(networks []*state.Network) []nft.Rule {
	rules := []nft.Rule{nft.NewRule("note UDP ports that may have flows", nft.Protocol(unix.IPPROTO_UDP), nft.AddTo(seenSet, nft.Dport))}
	var bits uint32
	for _, n := range networks {
		if !n.Parts.Has(config.PartPorts) {
			continue
		}
		bit := markOf(n)
		bits |= bit
		if n.Publish.SNAT && n.Publish.MasqAll {
			rules = append(rules, of(n, "mark for masqAll", nft.WriteMark(bit, bit)))
			continue
		}
		for f, subnet := range subnets(n) {
			rules = append(rules, of(n, "mark own containers", f.Only(), f.Saddr(is, subnet), nft.WriteMark(bit, bit)))
		}
	}
	rules = append(rules,
		nft.NewRule("ports on one IPv4 address", ip4.Only(), ip4.DNATByMap(ip4.portMap(true), ip4.Dst(), nft.L4Proto, nft.Dport)),
		nft.NewRule("ports on one IPv6 address", ip6.Only(), ip6.DNATByMap(ip6.portMap(true), ip6.Dst(), nft.L4Proto, nft.Dport)),
		nft.NewRule("ports on 127.0.0.1", ip4.Only(), ip4.Daddr(is, netip.PrefixFrom(localhost, 32)), ip4.DNATByMap(ip4.portMap(false), nft.L4Proto, nft.Dport)),
		nft.NewRule("ports on other IPv4 addresses", ip4.Only(), ip4.Daddr(isNot, loopback4), ip4.DNATByMap(ip4.portMap(false), nft.L4Proto, nft.Dport)),
		nft.NewRule("ports on other IPv6 addresses", ip6.Only(), ip6.Daddr(isNot, loopback6, linkLocal6), ip6.DNATByMap(ip6.portMap(false), nft.L4Proto, nft.Dport)),
	)
	if bits != 0 {
		rules = append(rules, nft.NewRule("not published: unmark", nft.WriteMark(bits, 0)))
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
func postrouting(networks []*state.Network) []nft.Rule {
	var replies, egress []nft.Rule
	for _, n := range networks {
		bit := markOf(n)
		for f, subnet := range subnets(n) {
			if n.Publish.SNAT {
				from := f.Saddr(is, subnet)
				if n.Publish.MasqAll {
					from = nil
				}
				replies = append(replies, of(n, "masquerade hairpin to "+subnet.String(), f.Only(), from, f.Daddr(is, subnet), nft.Mark.HasAny(bit), nft.Masquerade()))
			}
			if n.Publish.SNAT && !f.ipv6 {
				replies = append(replies, of(n, "masquerade loopback to "+subnet.String(), f.Only(), f.Saddr(is, loopback4), f.Daddr(is, subnet), nft.Masquerade()))
			}
			if n.Link.Masquerade && n.Parts.Has(config.PartPorts) {
				egress = append(egress, of(n, "keep the address to a published port", f.Only(), f.Saddr(is, subnet), nft.Mark.HasAny(bit), nft.CtDNAT(), nft.Return()))
			}
			if n.Link.Masquerade {
				egress = append(egress, of(n, "masquerade egress from "+subnet.String(), f.Only(), f.Saddr(is, subnet), f.Daddr(isNot, unmasqueraded(n, f)...), nft.Masquerade()))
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
func guard(networks []*state.Network) []nft.Rule {
	var rules []nft.Rule
	for _, n := range networks {
		from := nft.From(is, n.Bridge)
		if n.Bridge == "" {
			if !n.Publish.SNAT {
				continue
			}
			from = nft.From(isNot, "lo") // another plugin's links, one a container
		}
		rules = append(rules,
			of(n, "guard: nothing to loopback", from, ip4.Only(), ip4.Daddr(is, loopback4), nft.Drop()),
			of(n, "guard: nothing from loopback", from, ip4.Only(), ip4.Saddr(is, loopback4), nft.Drop()))
	}
	return rules
}

// forward says who gets in. Only its drops are final: an accept here cannot undo
// a drop in another table, which is the job of package firewall.
func forward(networks []*state.Network) []nft.Rule {
	var leaks, policies, published []nft.Rule
	anySameBridge := len(fromClosed(networks)) > 0
	for _, n := range networks {
		if n.Bridge == "" {
			continue
		}
		for f, subnet := range subnets(n) {
			if n.Link.Masquerade { // NAT skips what conntrack calls invalid
				leaks = append(leaks, of(n, "no unmasqueraded packets from "+subnet.String(), nft.CtState(expr.CtStateBitINVALID),
					f.Only(), f.Saddr(is, subnet), f.Daddr(isNot, unmasqueraded(n, f)...), nft.Drop()))
			}
		}
		if n.Isolated() && !n.LAN {
			policies = append(policies, of(n, "no route to neighbours", nft.From(is, n.Bridge), nft.To(is, n.Bridge), nft.Drop()))
		}
		if anySameBridge && n.Parts.Has(config.PartFirewall) && n.Firewall.Policy != config.PolicyOpen {
			policies = append(policies, of(n, "policy is not open", nft.From(is, n.Bridge), nft.Jump(closedChain)))
		}
		if n.Firewall.Policy == config.PolicyPublished {
			published = append(published, publishedOnly(n)...)
		}
	}
	established := nft.NewRule("known flows", nft.CtState(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), nft.Accept())
	// A rule of its own: no test of ct status holds for a packet that is invalid or untracked.
	dnat := nft.NewRule("anyone's DNAT", nft.CtDNAT(), nft.Accept())
	return slices.Concat([]nft.Rule{established}, leaks, policies, []nft.Rule{dnat}, published)
}

func publishedOnly(n *state.Network) []nft.Rule {
	var rules []nft.Rule
	for _, f := range families {
		admitted := state.OfFamily(slices.Concat(n.Firewall.ClusterCIDRs, n.Firewall.IngressCIDRs), f.ipv6)
		if !slices.ContainsFunc(admitted, func(p netip.Prefix) bool { return p.Bits() == 0 }) {
			rules = append(rules, of(n, "published ports only",
				nft.To(is, n.Bridge), nft.From(isNot, n.Bridge), f.Only(), f.Saddr(isNot, admitted...), nft.Drop()))
		}
	}
	return rules
}

// fromClosed sees new flows from the bridges whose policy is not open.
func fromClosed(networks []*state.Network) []nft.Rule {
	var rules []nft.Rule
	for _, n := range networks {
		if n.Bridge != "" && n.Closed() {
			rules = append(rules, of(n, "same bridge only", nft.To(is, n.Bridge), nft.From(isNot, n.Bridge), nft.Drop()))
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
