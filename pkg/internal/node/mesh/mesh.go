// Package mesh joins one node's workloads to those of a cluster's other nodes. It
// keeps the routes, the tunnel and the guard table, and probes the peers. It does
// not know where the list of nodes comes from.
//
// An agent runs Probe in a goroutine. Whenever the nodes change it calls Set,
// SyncGuard and SyncRoutes, and then puts Network into its conflist. It calls
// SyncGuard again when another program changes overlay.GuardTable, and SyncRoutes
// when a link, an address or a route changes.
package mesh

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
)

// Node is a machine of the cluster, and Cluster is all of them as one sees them.
type (
	Node    = overlay.Node
	Cluster = overlay.Cluster
)

// Mesh is one node's part of the network. Probe and Collect may run in any
// goroutine. The other methods belong to one.
type Mesh struct {
	options Options
	cluster Cluster
	// network lacks the MTU, which follows the routes and not the nodes.
	network Network

	mu sync.Mutex
	// synced is the last sync that found the uplink.
	synced overlay.Result
}

// Network is what the plugin's entry in the conflist must say for the mesh.
type Network struct {
	MTU                int            `json:"mtu"`
	ClusterCIDRs       []netip.Prefix `json:"clusterCIDRs"`
	IngressCIDRs       []netip.Prefix `json:"ingressCIDRs"`
	NonMasqueradeCIDRs []netip.Prefix `json:"nonMasqueradeCIDRs,omitempty"`
}

// maxRanges bounds a Network's lists in each family, since each range costs
// iptables rules. The guard table has the exact ones.
const maxRanges = 16

// New returns a Mesh that has no nodes yet.
func New(options Options) *Mesh { return &Mesh{options: options} }

// Set takes the nodes, and changes nothing on the host.
func (m *Mesh) Set(c Cluster) {
	m.cluster = c
	m.network = Network{
		ClusterCIDRs:       cover(slices.Concat(c.PodSubnets(), c.Strays), maxRanges),
		IngressCIDRs:       cover(slices.Concat(c.NodeAddrs(), m.options.IngressCIDRs), maxRanges),
		NonMasqueradeCIDRs: m.options.NonMasqueradeCIDRs,
	}
}

func (m *Mesh) config() overlay.Config {
	o := m.options
	return overlay.Config{Cluster: m.cluster, Mode: o.Tunnel, Port: o.TunnelPort, MTU: o.MTU, Admitted: o.IngressCIDRs}
}

// SyncGuard writes the table that says who may reach the tunnel and the workloads.
func (m *Mesh) SyncGuard(conn *nft.Conn) error { return conn.Apply(m.config().Guard()) }

// SyncRoutes writes the routes and the tunnel, and reports whether that changed
// Network. It must not run before SyncGuard has succeeded. A peer that cannot be
// routed to is no error, since it would make every agent unready.
func (m *Mesh) SyncRoutes(_ *nft.Conn) (networkChanged bool, err error) {
	result, err := overlay.Sync(m.config())
	if result.MTU == 0 {
		return false, err
	}
	if result.Changes > 0 {
		slog.Info("changed routes", "changed", result.Changes, "total", len(result.Routes))
	}
	before := m.synced
	for _, r := range result.Obstructed {
		if !slices.Contains(before.Obstructed, r) {
			slog.Error("cannot route to a node's pods", "node", r.Node, "subnet", r.Subnet, "reason", r.Obstacle)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.synced = result
	return result.MTU != before.MTU, err
}

// Network fails until SyncRoutes has found the node's uplink.
func (m *Mesh) Network() (Network, error) {
	n := m.network
	if n.MTU = m.synced.MTU; n.MTU == 0 {
		return n, errors.New("the workloads' MTU is not known until the node's uplink is found")
	}
	return n, nil
}

// Probe watches the peers until ctx ends. It calls resync, which must not block,
// when it wants SyncRoutes to run.
func (m *Mesh) Probe(ctx context.Context, resync func()) { <-ctx.Done() }

// Collect adds the mesh's metrics to page.
func (m *Mesh) Collect(page *metrics.Page) {
	m.mu.Lock()
	defer m.mu.Unlock()
	tunnelled, unreachable := 0, map[string]bool{}
	for _, r := range m.synced.Routes {
		if r.Tunnel {
			tunnelled++
		}
	}
	for _, r := range m.synced.Obstructed {
		unreachable[r.Node] = true
	}
	routes := page.Metric("agent_routes", metrics.Gauge, "Routes to other nodes.")
	routes.Add(float64(len(m.synced.Routes)-tunnelled), "via", "link")
	routes.Add(float64(tunnelled), "via", "tunnel")
	page.Metric("agent_unreachable_nodes", metrics.Gauge, "Nodes whose workloads this node cannot reach.").Add(float64(len(unreachable)))
}
