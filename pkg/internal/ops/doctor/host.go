package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/modules"
	"github.com/gangway-cni/gangway/pkg/internal/store"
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

// mtu finds a container that sends larger packets than the uplink takes.
func (e *exam) mtu(sandbox *link.Sandbox, r *store.Record, flows []flow) []Finding {
	n := e.networkOf(r)
	leaves := slices.ContainsFunc(flows, func(f flow) bool { return f.owner == r && f.kind != asked })
	if !leaves || !n.Link.Gateway || n.LAN() || !r.HasDefaultRoute() || !e.external[0].uplink {
		return nil
	}
	const nomadMTU = `mode = "bridge" has no setting for it, so move the jobs to a network of mode = "cni/NAME"`
	inner, err := sandbox.Link(r.IfName)
	limit := e.host.Links().UplinkMTU(n)
	if e.failed(err) || inner == nil || inner.Attrs().MTU <= limit {
		return nil
	}
	return []Finding{{
		Check: "mtu", Severity: Fault, Network: n.Name,
		Message:  fmt.Sprintf("%s has MTU %d, above the %d of the uplink %s", r, inner.Attrs().MTU, limit, e.external[0].link.Name),
		Effect:   "large packets are lost wherever ICMP is filtered, so connections open and then hang",
		Remedy:   remedyFor(n.Network, "remove the conflist's mtu key or lower it", nomadMTU) + ", and restart the containers or lower theirs now",
		Commands: []string{shell("nsenter", "--net="+r.Sandbox.Path, "ip", "link", "set", "dev", r.IfName, "mtu", strconv.Itoa(limit))},
	}}
}

// missingModules finds what the kernel lacks, also on a host where no ADD has worked yet.
func (e *exam) missingModules() []Finding {
	missing, err := modules.Missing(config.RoleGangway.Parts())
	if e.failed(err) || len(missing) == 0 {
		return nil
	}
	return []Finding{{Check: "modules", Severity: Fault, Message: modules.Describe(missing), Effect: "an ADD that needs it fails", Remedy: modules.Remedy}}
}
