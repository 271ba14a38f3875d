package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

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
	packet := trace.Packet{
		Protocol: config.UDP, Src: netip.AddrPortFrom(peer, clientPort), Dst: tunnel,
		In: traceLink(e.linkAt(e.match(towards(peer)).Index)), ToHost: true,
	}
	for _, v := range e.tracer.Drops(trace.Input, &packet) {
		if v.Unsure || v.Table.Own {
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
	bridge := traceLink(e.linkCalled(n.Bridge)).Index
	return roomy && !slices.ContainsFunc(e.clusterRoutes(n), func(r link.Route) bool { return r.Dst.Overlaps(cluster) && r.Index != bridge })
}

// clusterRoutes returns routes to other nodes' parts of n's cluster. It asks for the
// first subnets of n's own size, for those after n's, and for some throughout.
func (e *exam) clusterRoutes(n *kernel.Network) []link.Route {
	if routes, asked := e.nodeSubnets[n.Name]; asked {
		return routes
	}
	var routes []link.Route
	for _, cluster := range n.Firewall.ClusterCIDRs {
		probes := spread(cluster)
		for _, own := range n.Prefixes(cluster.Addr().Is6()) {
			around := max(cluster.Bits(), own.Bits()-spreadBits)
			probes = slices.Concat(probes, spread(netip.PrefixFrom(cluster.Addr(), around)), spread(netip.PrefixFrom(own.Addr(), around)))
		}
		for _, addr := range probes {
			if r := e.match(towards(addr)); !r.Discards && !r.Local && r.Dst.Bits() > 1 && !slices.Contains(routes, r) {
				routes = append(routes, r)
			}
		}
	}
	e.nodeSubnets[n.Name] = routes
	return routes
}
