package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

// refusedTransit names the step that a program needs if it counts on the host to route for it.
func (e *exam) refusedTransit() []Finding {
	conn := nft.New(e.host.Ruleset())
	defer conn.Close()
	var found []Finding
	for _, global := range []link.Sysctl{link.Forwarding4, link.Forwarding6} {
		ipv6 := global == link.Forwarding6
		at := slices.IndexFunc(e.view.Networks, func(n *kernel.Network) bool { return n.Forwards(ipv6) })
		if at < 0 {
			continue
		}
		packets, err := conn.Counted(nat.Inet, nat.NoRouterChain(ipv6))
		if e.failed(err); packets == 0 {
			continue
		}
		f := Finding{
			Check: "router", Severity: Note, Message: fmt.Sprintf("%s is not 1, so gangway has refused to route %d packets for other machines", global, packets),
			Effect:   "the host routes only for containers, and for what a NAT translates",
			Remedy:   "if a VPN server, VMs or another program need a router, ask for one, and keep that in /etc/sysctl.d; a link that learns its IPv6 route then needs accept_ra=2 there too",
			Commands: []string{fmt.Sprintf("sysctl -w %s=1", global), "gangway repair"},
		}
		if e.view.Networks[at].Transit(ipv6).All {
			f.Message = fmt.Sprintf("%s was turned on after gangway's last repair, and gangway has refused to route %d packets for other machines", global, packets)
			f.Severity, f.Remedy, f.Commands = Fault, "have gangway lift its drop; the watcher does that at once", f.Commands[1:]
		}
		found = append(found, f)
	}
	return found
}

// transit finds pairs of the host's other links between which it forwards, as someone has asked it to.
func (e *exam) transit() []Finding {
	var pairs, elements []string
	for _, from := range e.external {
		ipv6 := from.prefix.Addr().Is6()
		routes := slices.ContainsFunc(e.view.Networks, func(n *kernel.Network) bool { return n.Forwards(ipv6) && n.Transit(ipv6).All })
		if !routes || from.isTunnel() {
			continue
		}
		for _, to := range e.externalAt(anyAddress(from.prefix.Addr())) {
			sample := trace.Packet{
				Protocol: config.TCP, Src: netip.AddrPortFrom(from.peers[0], clientPort), Dst: netip.AddrPortFrom(to.peers[0], httpsPort), In: from.link, Out: to.link,
			}
			if from.link != to.link && !to.isTunnel() && !stops(e.travel(sample).forth.drops) {
				pairs = appendNew(pairs, from.link.Name+" to "+to.link.Name)
				elements = appendNew(elements, fmt.Sprintf("%q . %q", from.link.Name, to.link.Name))
			}
		}
	}
	if pairs == nil {
		return nil
	}
	return []Finding{{
		Check: "router", Severity: Note, Message: "forwarding is on for the whole host, and no firewall keeps it from routing " + some(pairs),
		Effect: "a machine on one of those networks can reach the other through this host",
		Remedy: "if it is not meant to be a router, drop that traffic, and save the rule with the host's own",
		Commands: []string{
			shell("nft", "add table inet no_transit { chain forward { type filter hook forward priority filter; }; }"),
			shell("nft", fmt.Sprintf("add rule inet no_transit forward iifname . oifname { %s } ct state new ct status & dnat == 0 drop", strings.Join(elements, ", "))),
		},
	}}
}

// isTunnel holds for the link of a VPN or an overlay, which is there to be routed to.
func (x externalAddress) isTunnel() bool { return !x.uplink && x.prefix.IsSingleIP() }
