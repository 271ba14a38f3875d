package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

// conntrackTable reports a table with a tenth or less to spare. A full one makes
// some room by evicting, so it hovers just below its limit.
func conntrackTable() []Finding {
	const setting link.Sysctl = "netfilter/nf_conntrack_max"
	count, _ := strconv.Atoi(link.Sysctl("netfilter/nf_conntrack_count").Get())
	limit, _ := strconv.Atoi(setting.Get()) // 0 with no conntrack, or no limit
	if limit == 0 || limit-count > limit/10 {
		return nil
	}
	f := Finding{
		Check: "conntrack", Severity: Note, Message: fmt.Sprintf("the conntrack table holds %d of its %d connections", count, limit),
		Effect: "while it is full, the kernel drops new connections", Remedy: "raise the limit, and keep that in /etc/sysctl.d; `conntrack -L` shows what fills it",
		Commands: []string{fmt.Sprintf("sysctl -w %s=%d", setting, 2*limit)},
	}
	if limit-count <= limit/100 {
		f.Severity = Fault
	}
	return []Finding{f}
}

func familyFlag(addr netip.Addr) string {
	if addr.Is6() {
		return "-6"
	}
	return "-4"
}

// bridgeNetfilter checks that a Kubernetes node translates replies between pods on one bridge.
func (e *exam) bridgeNetfilter(n *kernel.Network, live []attach.Attachment) []Finding {
	// podman names its containers as pods too, but with no namespace.
	pods := slices.ContainsFunc(live, func(a attach.Attachment) bool { return a.Workload.Kind == "pod" && a.Workload.Namespace != "" })
	if n.Bridge == "" || !pods && len(n.Firewall.ClusterCIDRs) == 0 {
		return nil
	}
	var found []Finding
	for i, tables := range []string{"iptables", "ip6tables"} {
		setting := link.Sysctl("bridge/bridge-nf-call-" + tables)
		if len(n.Prefixes(i == 1)) == 0 || e.filters(n.Bridge, i == 1) {
			continue
		}
		f := Finding{
			Check: "br-netfilter", Severity: Fault, Network: n.Name, Message: fmt.Sprintf("sysctl %s is 0 on a Kubernetes node", setting),
			Effect: "a pod gets no answer from a Service whose pod is on the same bridge, such as the cluster's DNS",
			Remedy: "turn it on, and keep it on in /etc/modules-load.d and /etc/sysctl.d", Commands: []string{fmt.Sprintf("sysctl -w %s=1", setting)},
		}
		if !link.HasBridgeNetfilter() {
			f.Message, f.Commands = "the module br_netfilter is not loaded on a Kubernetes node", append([]string{"modprobe br_netfilter"}, f.Commands...)
		}
		found = append(found, f)
	}
	return fold(found)
}

// mtu finds containers that send larger packets than the uplink takes.
func (e *exam) mtu(n *kernel.Network, live []attach.Attachment) []Finding {
	if !n.Link.Gateway || n.LAN() || len(e.external) == 0 || !e.external[0].uplink {
		return nil
	}
	const nomadMTU = `mode = "bridge" has no setting for it, so move the jobs to a network of mode = "cni/NAME"`
	limit := e.host.Links().UplinkMTU(n)
	var found []Finding
	for _, a := range live {
		if !a.HasDefaultRoute() {
			continue
		}
		e.enter(a.Record, func(sandbox *link.Sandbox) error {
			inner, err := sandbox.Link(a.IfName)
			if inner != nil && inner.Attrs().MTU > limit {
				found = append(found, Finding{
					Check: "mtu", Severity: Fault, Network: n.Name,
					Message:  fmt.Sprintf("%s has MTU %d, above the %d of the uplink %s", a, inner.Attrs().MTU, limit, e.external[0].link.Name),
					Effect:   "large packets are lost wherever ICMP is filtered, so connections open and then hang",
					Remedy:   remedyFor(n.Network, "remove the conflist's mtu key or lower it", nomadMTU) + ", and restart the containers or lower theirs now",
					Commands: []string{shell("nsenter", "--net="+a.Sandbox.Path, "ip", "link", "set", "dev", a.IfName, "mtu", strconv.Itoa(limit))},
				})
			}
			return err
		})
	}
	return fold(found)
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
			if from.link != to.link && !to.isTunnel() && !slices.ContainsFunc(e.travel(sample).forth.drops, func(v trace.Verdict) bool { return !v.Unsure }) {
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
