package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

const nodesApart = "workloads here and on that node cannot reach each other"

// nodeRoutes finds the routes to a cluster's other nodes that the host lacks.
// Only the agent knows the nodes; without it, doctor knows their range.
func (e *exam) nodeRoutes() []Finding {
	wanted, byAgent, err := overlay.Wanted()
	if e.failed(err) {
		return nil
	}
	var found []Finding
	for _, r := range wanted {
		if r.Obstacle != "" {
			found = append(found, Finding{
				Check: "node-route", Severity: Fault, Message: fmt.Sprintf("gangway-agent cannot route %s to node %s", r.Subnet, r.Node),
				Effect: nodesApart, Remedy: r.Obstacle,
			})
		} else if have := e.match(towards(firstIn(r.Subnet))); have.Discards || have.Dst.Bits() < r.Subnet.Bits() {
			found = append(found, Finding{
				Check: "node-route", Severity: Fault, Message: fmt.Sprintf("the host has no route to %s, on node %s at %s", r.Subnet, r.Node, r.Via),
				Effect: nodesApart,
				Remedy: "gangway-agent restores such routes, so see that it runs on this node, and read its log",
			})
		}
	}
	for _, n := range e.view.Networks {
		for _, cluster := range n.Firewall.ClusterCIDRs {
			if !byAgent && e.leadsNowhere(n, cluster) {
				found = append(found, Finding{
					Check: "node-route", Severity: Note, Network: n.Name, Message: fmt.Sprintf("the host has no route to another node's part of %s", cluster),
					Effect: "traffic to pods on other nodes goes to the default router, and is lost unless that has their subnets",
					Remedy: "if there are other nodes and the router does not know them, add a route to each one's subnet, or run gangway-agent",
				})
			}
		}
	}
	return fold(append(found, e.lostPeers()...))
}

// lostPeers reports the nodes that do not answer the agent's probes.
func (e *exam) lostPeers() []Finding {
	peers, _, err := overlay.Probed()
	e.failed(err)
	var found []Finding
	for _, loss := range peers.Losses {
		f := Finding{
			Check: "node-probe", Severity: Fault, Message: fmt.Sprintf("probes of %s, on node %s, fail: %s", loss.Subnet, loss.Node, loss.Symptom),
			Effect: nodesApart, Remedy: loss.Remedy,
		}
		switch loss.Cause {
		case overlay.PathMTU:
			f.Effect = "connections between workloads here and on that node hang once they carry much"
		case overlay.TunnelPort:
			e.blameOwnFirewall(&f, loss.Via, peers.Tunnel)
		}
		found = append(found, f)
	}
	if more := peers.Lost - len(peers.Losses); more > 0 {
		found = append(found, Finding{
			Check: "node-probe", Severity: Fault, Message: fmt.Sprintf("probes of %d more subnets fail", more),
			Effect: "their workloads are out of reach too", Remedy: "the agent's log names each",
		})
	}
	return found
}

// blameOwnFirewall names this host's rule in f, if one drops the tunnel's packets from peer.
func (e *exam) blameOwnFirewall(f *Finding, peer netip.Addr, tunnel netip.AddrPort) {
	packet := trace.Packet{Protocol: config.UDP, Src: netip.AddrPortFrom(peer, clientPort), Dst: tunnel, In: e.routeLink(towards(peer)), ToHost: true}
	for _, v := range ownedBy(false, e.tracer.Drops(trace.Input, &packet)) {
		if v.Unsure {
			continue
		}
		port := fmt.Sprint(tunnel.Port(), "/udp")
		f.Remedy = fmt.Sprintf("%s drops the tunnel's packets; admit UDP port %d there, and on every other node", locate(v), tunnel.Port())
		if v.Table.Name == "firewalld" {
			f.Commands = []string{"firewall-cmd --add-port=" + port, "firewall-cmd --permanent --add-port=" + port}
		} else if conf, _ := os.ReadFile("/etc/ufw/ufw.conf"); strings.Contains(string(conf), "\nENABLED=yes") {
			f.Commands = []string{"ufw allow " + port}
		}
		return
	}
}

// leadsNowhere reports whether cluster has room for other nodes beside n, and no route to any.
func (e *exam) leadsNowhere(n *kernel.Network, cluster netip.Prefix) bool {
	own := n.Prefixes(cluster.Addr().Is6())
	roomy := slices.ContainsFunc(own, func(p netip.Prefix) bool { return cluster.Overlaps(p) && cluster.Bits() < p.Bits() })
	bridge := traceLink(e.byName[n.Bridge]).Index
	return roomy && !slices.ContainsFunc(e.clusterRoutes(n, cluster), func(r link.Route) bool { return r.Index != bridge })
}

// clusterRoutes returns the routes in force into one of n's clusterCIDRs. A table may be too long to read. So it asks
// where the first routes lead, and the 256 parts of each of: cluster, its first subnets of n's size, and those around n's.
func (e *exam) clusterRoutes(n *kernel.Network, cluster netip.Prefix) []link.Route {
	irrelevant := func(r link.Route) bool { return r.Discards || r.Local || r.Dst.Bits() <= 1 || !cluster.Overlaps(r.Dst) }
	routes, err := e.host.Links().SomeRoutes(cluster.Addr().Is6(), unix.RTN_UNICAST, 0)
	e.failed(err)
	routes = slices.DeleteFunc(routes, irrelevant)
	for _, own := range n.Prefixes(cluster.Addr().Is6()) {
		around := max(cluster.Bits(), own.Bits()-8)
		for _, span := range appendNew(nil, cluster, netip.PrefixFrom(cluster.Addr(), around), netip.PrefixFrom(own.Addr(), around).Masked()) {
			bits := min(span.Bits()+8, span.Addr().BitLen())
			for part := netip.PrefixFrom(span.Addr(), bits); span.Overlaps(part); part = netip.PrefixFrom(netipx.PrefixLastIP(part).Next(), bits) {
				routes = append(routes, link.Route{Dst: part})
			}
		}
	}
	for i, r := range routes {
		routes[i] = e.match(towards(firstIn(r.Dst)))
	}
	return slices.DeleteFunc(routes, irrelevant)
}
