package nat

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// arrivals returns the links that prerouting may see n's packets come in by.
// With br_netfilter on, it sees a VLAN's packets on the bridge itself.
func arrivals(n *kernel.Network) []string { return slices.Compact([]string{n.Bridge, n.HostLink()}) }

// guard keeps containers from the host's loopback, which route_localnet opens.
// It runs before conntrack turns a reply's address back into 127.0.0.1.
func guard(networks []*kernel.Network) []nft.Rule {
	var rules []nft.Rule
	add := func(n *kernel.Network, from nft.Phrase) {
		rules = append(rules,
			of(n, "guard: nothing to loopback", from, ip4.Only(), ip4.Daddr(is, loopback4), nft.Drop()),
			of(n, "guard: nothing from loopback", from, ip4.Only(), ip4.Saddr(is, loopback4), nft.Drop()))
	}
	for _, n := range networks {
		if n.Bridge != "" {
			for _, link := range arrivals(n) {
				add(n, nft.From(is, link))
				if n.Unguarded {
					rules = append(rules, of(n, "guard: no router advertisements", nft.From(is, link), ip6.Only(), nft.Protocol(unix.IPPROTO_ICMPV6),
						icmpType.Compare(is, routerAdvertisement), nft.Drop()))
				}
			}
		} else if n.Publish.SNAT {
			add(n, nft.From(isNot, "lo")) // another plugin's links, one a container
		}
	}
	return rules
}

// checksSources reports whether only containers are behind n's bridge. On the
// LAN any source can be right, and another plugin's bridge may be the LAN. There the
// host's firewall is opened by source.
//
// A conflist that keeps gangway's defaults was not written for the LAN, so a port
// that its bridge gains later does not lift the check.
func checksSources(n *kernel.Network) bool { return n.OwnsLinks() && (!n.LAN() || !n.Link.Deliberate) }

// sources picks the packets from a bridge whose source is outside its subnets.
func sources(networks []*kernel.Network) []nft.Rule {
	var rules []nft.Rule
	for _, n := range networks {
		if !checksSources(n) {
			continue
		}
		for _, link := range arrivals(n) {
			for _, f := range families {
				rules = append(rules, of(n, "check other "+f.String()+" sources",
					nft.From(is, link), f.Only(), inSubnets(n, f, f.Src(), isNot), nft.Jump(sourceChain)))
			}
		}
	}
	return rules
}

// otherSource keeps the host from taking or routing a packet whose source it
// does not route back to the bridge.
//
// With br_netfilter on, prerouting also sees frames that only cross the bridge, and
// containers may use any addresses among themselves. So what is not plainly for the
// host is called another host's: the bridge passes that on, and the IP stack drops it.
func otherSource(networks []*kernel.Network) []nft.Rule {
	notForHost := nft.PacketType.Compare(isNot, unix.PACKET_HOST)
	rules := []nft.Rule{
		nft.NewRule("link-local", ip6.Only(), ip6.Saddr(is, linkLocal6), nft.Return()),
		// As in DHCP, and while a link looks for duplicates.
		nft.NewRule("no IPv4 address yet", ip4.Only(), ip4.Saddr(is, netip.PrefixFrom(netip.IPv4Unspecified(), 32)), notForHost, nft.Return()),
		nft.NewRule("no IPv6 address yet", ip6.Only(), ip6.Saddr(is, netip.PrefixFrom(netip.IPv6Unspecified(), 128)), notForHost, nft.Return()),
		// A container on two networks answers for both by its default route.
		nft.NewRule("a reply", nft.CtReply(), nft.Return()),
		nft.NewRule("routed back to its bridge", nft.SourceRoutesBack(), nft.Return()),
	}
	for _, n := range networks {
		if link := n.HostLink(); checksSources(n) && link != n.Bridge {
			rules = append(rules, of(n, "routed back to its VLAN", nft.From(is, n.Bridge), nft.SourceRoutesTo(link), nft.Return()))
		}
	}
	return append(rules,
		nft.NewRule("made-up source, to the host", nft.ToLocalAddress(), nft.Drop()),
		nft.NewRule("made-up source, through a DNAT", nft.CtDNAT(), nft.Drop()),
		nft.NewRule("made-up source: not for routing", nft.SetPacketType(unix.PACKET_OTHERHOST)))
}

// notForTheHost drops the broadcasts and multicasts that otherSource has called another
// host's. The IP stack looks at that before prerouting, and then only if it is to route.
func notForTheHost(networks []*kernel.Network) (rules []nft.Rule) {
	for _, n := range networks {
		if checksSources(n) {
			rules = append(rules, of(n, "made-up source, to everyone", nft.PacketType.Compare(is, unix.PACKET_OTHERHOST), nft.From(is, n.HostLink()), nft.Drop()))
		}
	}
	return rules
}

// forward says who gets in. Only its drops are final: an accept here cannot undo
// a drop in another table, which is the job of package firewall. unknown says that
// some other network's settings are not known.
func forward(networks []*kernel.Network, unknown bool) []nft.Rule {
	var leaks, policies, published []nft.Rule
	anySameBridge := unknown || len(fromClosed(networks)) > 0
	for _, n := range networks {
		if n.Bridge == "" {
			continue
		}
		for _, f := range familiesOn(n) {
			if n.Link.Masquerade { // NAT skips what conntrack calls invalid
				leaks = append(leaks, of(n, "no unmasqueraded "+f.String()+" packets", nft.CtState(expr.CtStateBitINVALID), egress(n, f), nft.Drop()))
			}
		}
		if n.Isolated() && (n.OwnsLinks() || !n.LAN()) {
			policies = append(policies, isolation(n)...)
		}
		if anySameBridge && n.Firewall.Policy.Restricts() {
			policies = append(policies, of(n, "policy is not open", nft.From(is, n.HostLink()), nft.Jump(closedChain)))
		}
		if n.Firewall.Policy == config.PolicyPublished {
			published = append(published, publishedOnly(n)...)
		}
	}
	established := nft.NewRule("known flows", nft.Known(), nft.Accept())
	// A rule of its own: no test of ct status holds for a packet that is invalid or untracked.
	dnat := nft.NewRule("anyone's DNAT", nft.CtDNAT(), nft.Accept())
	return slices.Concat([]nft.Rule{established}, leaks, policies, []nft.Rule{dnat}, published)
}

// isolation keeps n's containers from reaching their neighbours through the gateway.
// With br_netfilter on it also sees what crosses the bridge, so it must spare the
// traffic between other programs' machines.
func isolation(n *kernel.Network) []nft.Rule {
	onBridge := slices.Concat(nft.From(is, n.HostLink()), nft.To(is, n.HostLink()))
	if !n.Shared() {
		return []nft.Rule{of(n, "no route to neighbours", onBridge, nft.Drop())}
	}
	var rules []nft.Rule
	for _, f := range families {
		from, to := isMember(n, f, f.Src()), isMember(n, f, f.Dst())
		if n.LAN() { // the way out is on the bridge too
			rules = append(rules, of(n, "no route between containers", onBridge, f.Only(), from, to, nft.Drop()))
			continue
		}
		rules = append(rules,
			of(n, "no route to neighbours", onBridge, f.Only(), from, nft.Drop()),
			of(n, "no route from neighbours", onBridge, f.Only(), to, nft.Drop()))
	}
	return rules
}

func publishedOnly(n *kernel.Network) []nft.Rule {
	var rules []nft.Rule
	for _, f := range families {
		var to nft.Phrase
		if n.Shared() {
			to = isMember(n, f, f.Dst())
		}
		rules = append(rules, of(n, "published ports only", nft.To(is, n.HostLink()), nft.From(isNot, n.HostLink()), f.Only(), to,
			clusterList.excludes(n, f, f.Src()), ingressList.excludes(n, f, f.Src()), nft.Drop()))
	}
	return rules
}

// fromClosed sees new flows from the bridges whose policy is not open.
func fromClosed(networks []*kernel.Network) []nft.Rule {
	var rules []nft.Rule
	for _, n := range networks {
		if n.Bridge != "" && n.Closed() {
			rules = append(rules, of(n, "same bridge only", nft.To(is, n.HostLink()), nft.From(isNot, n.HostLink()), nft.Drop()))
		}
	}
	return rules
}
