// Package mesh joins one node's workloads to those of a cluster's other nodes. It
// keeps the routes, the tunnel and the guard table, and probes the peers. It does
// not know where the list of nodes comes from.
//
// An agent runs Probe in a goroutine. Whenever the nodes change it calls Set,
// SyncGuard and SyncRoutes, and then puts Network into its conflist. It calls
// SyncGuard again when another program changes overlay.GuardTable, and SyncRoutes
// when a link, an address or a route that Concerns it changes. It enforces its
// policies through policy.WithGateways.
package mesh

import (
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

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
	// guarded is what the guard table was last written for.
	guarded overlay.Uplink

	mu sync.Mutex
	// latest is nil until SyncRoutes has found the uplink. What it points to never changes.
	latest *view
	// asked is nil until the first survey. It is replaced, and never changed.
	asked map[overlay.Way]bool
	// lost has the cause for each node that does not answer probes.
	lost map[string]overlay.Cause
}

// view is a plan, and the nodes that it was made for.
type view struct {
	*overlay.Plan
	overlay.Config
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
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.asked == nil {
		// Peers that asked the agent's last run for the tunnel ask again only once they are cut off.
		routes, _, _ := overlay.Wanted()
		m.asked = map[overlay.Way]bool{}
		for _, r := range routes {
			m.asked[r.Way()] = r.Asked
		}
	}
	o := m.options
	return overlay.Config{Cluster: m.cluster, Mode: o.Tunnel, Port: o.TunnelPort, MTU: o.MTU, Admitted: o.IngressCIDRs, Unmasqueraded: o.NonMasqueradeCIDRs, Asked: m.asked}
}

// SyncGuard writes the table that says who may reach the tunnel and the workloads.
func (m *Mesh) SyncGuard(conn *nft.Conn) error {
	c := m.config()
	m.guarded = m.uplink(c)
	return conn.Apply(c.Guard(m.guarded))
}

// uplink returns the guard's or, before any SyncRoutes, what the host has now: a
// restart must not take rules away. A host with no uplink still gets its guard.
func (m *Mesh) uplink(c overlay.Config) overlay.Uplink {
	if m.latest == nil {
		if plan, err := overlay.Survey(c); err == nil {
			return plan.Uplink
		}
	}
	return m.guarded
}

// Admitted returns the sources that the guard lets reach the workloads. It changes with Set and SyncRoutes.
func (m *Mesh) Admitted() []netip.Prefix {
	c := m.config()
	return c.Admits(m.uplink(c))
}

// SyncRoutes writes the routes and the tunnel, and reports whether that changed
// Network. It must not run before SyncGuard has succeeded. A peer that cannot be
// routed to is no error, since it would make every agent unready.
func (m *Mesh) SyncRoutes(conn *nft.Conn) (networkChanged bool, err error) {
	c := m.config()
	plan, err := overlay.Survey(c)
	if err != nil {
		return false, err
	}
	if !reflect.DeepEqual(plan.Uplink, m.guarded) {
		if err := conn.Apply(c.Guard(plan.Uplink)); err != nil {
			return false, err
		}
		m.guarded = plan.Uplink
	}
	changes, err := plan.Apply()
	if changes > 0 {
		slog.Info("changed routes", "changed", changes, "total", len(plan.Routes))
	}
	before := &overlay.Plan{}
	if m.latest != nil {
		before = m.latest.Plan
	}
	for _, r := range plan.Obstructed {
		if !slices.Contains(before.Obstructed, r) {
			slog.Error("cannot route to a node's workloads", "node", r.Node, "subnet", r.Subnet, "cause", r.Cause, "remedy", r.Obstacle)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latest = &view{plan, c}
	return plan.MTU != before.MTU, err
}

// Concerns reports whether a route that has come or gone calls for SyncRoutes. Another
// program's may lead to a peer. The kernel's own follow from addresses, and come with every veth.
func Concerns(protocol uint8, removed bool) bool {
	if protocol == overlay.Protocol {
		return removed
	}
	return protocol != unix.RTPROT_KERNEL
}

// Network fails until SyncRoutes has found the node's uplink.
func (m *Mesh) Network() (Network, error) {
	n := m.network
	if m.latest == nil {
		return n, errors.New("the workloads' MTU is not known until the node's uplink is found")
	}
	n.MTU = m.latest.Plan.MTU
	return n, nil
}

// Collect adds the mesh's metrics to page.
func (m *Mesh) Collect(page *metrics.Page) {
	m.mu.Lock()
	defer m.mu.Unlock()
	plan, causes := &overlay.Plan{}, map[string]overlay.Cause{}
	if m.latest != nil {
		plan = m.latest.Plan
	}
	maps.Copy(causes, m.lost)
	for _, r := range plan.Obstructed {
		causes[r.Node] = r.Cause
	}
	tunnelled := 0
	for _, r := range plan.Routes {
		if r.Tunnel {
			tunnelled++
		}
	}
	routes := page.Metric("agent_routes", metrics.Gauge, "Routes to other nodes.")
	routes.Add(float64(len(plan.Routes)-tunnelled), "via", "link")
	routes.Add(float64(tunnelled), "via", "tunnel")
	page.Metric("agent_unreachable_nodes", metrics.Gauge, "Nodes whose workloads this node cannot reach.").Add(float64(len(causes)))
	each := page.Metric("agent_unreachable_node", metrics.Gauge, "A node whose workloads this node cannot reach, and the likely cause.")
	for _, node := range slices.Sorted(maps.Keys(causes))[:min(len(causes), maxListed)] {
		each.Add(1, "node", node, "cause", string(causes[node]))
	}
}
