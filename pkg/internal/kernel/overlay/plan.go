// Package overlay routes pods' packets to the other nodes of a cluster: directly
// to a node on the same link, and through VXLAN to any other.
package overlay

import (
	"fmt"
	"net/netip"
	"slices"
)

// Mode says which nodes are reached through the tunnel.
type Mode string

// The values of the agent's --tunnel.
const (
	Auto   Mode = "auto"
	Always Mode = "always"
	Never  Mode = "never"
)

// Node is a machine of the cluster.
type Node struct {
	Name string
	// Addrs has the preferred address of each family first.
	Addrs []netip.Addr
	// Subnets hold its pods' addresses.
	Subnets []netip.Prefix
}

func (n Node) addr(ipv6 bool) (netip.Addr, bool) {
	at := slices.IndexFunc(n.Addrs, func(a netip.Addr) bool { return a.Is6() == ipv6 })
	if at < 0 {
		return netip.Addr{}, false
	}
	return n.Addrs[at], true
}

// Cluster is the nodes as one of them sees them.
type Cluster struct {
	Self Node
	// Peers has the older first, of two that claim one subnet.
	Peers []Node
	// Bridges hold this node's pods.
	Bridges []string
	// Strays are the addresses of this node's pods that lie outside its subnets.
	Strays []netip.Prefix
	// MasqueradeMark is the bit by which a service proxy asks for a masquerade, or 0.
	MasqueradeMark uint32
}

// Config is all that the routes, the tunnel and the guard follow from.
type Config struct {
	Cluster
	Mode Mode
	// Port is the tunnel's UDP port.
	Port uint16
	// MTU is the pods', or 0 for what fits.
	MTU int
	// Admitted may reach the pods, beside nodes and pods.
	Admitted []netip.Prefix
}

// Route leads one subnet to its node.
type Route struct {
	Subnet netip.Prefix `json:"subnet"`
	Node   string       `json:"node"`
	// Via is the node's address.
	Via    netip.Addr `json:"via"`
	Tunnel bool       `json:"tunnel,omitzero"`
	// Obstacle says why the host cannot have the route, and what to do. It is empty if it can.
	Obstacle string `json:"obstacle,omitzero"`
}

// uplink is where the host has its node address of one family. The zero value
// says that it has none.
type uplink struct {
	prefix     netip.Prefix
	index, mtu int
}

type uplinks struct{ v4, v6 uplink }

func (u uplinks) of(addr netip.Addr) uplink {
	if addr.Is6() {
		return u.v6
	}
	return u.v4
}

// underlay returns the uplink that carries the tunnel. The Node object decides,
// and not the links, so that both ends agree.
func (c Cluster) underlay(u uplinks) uplink {
	if _, ok := c.Self.addr(false); ok {
		return u.v4
	}
	return u.v6
}

// What VXLAN adds to a packet: an IP header, UDP, its own, and Ethernet.
const (
	overhead4 = 20 + 8 + 8 + 14
	overhead6 = 40 + 8 + 8 + 14
)

// mtu leaves room for the tunnel before any node needs it, since a running
// pod's MTU cannot follow when one joins.
func (c Config) mtu(u uplinks) int {
	link := c.underlay(u)
	switch {
	case c.MTU != 0:
		return c.MTU
	case c.Mode == Never:
		return link.mtu
	case link.prefix.Addr().Is6():
		return link.mtu - overhead6
	default:
		return link.mtu - overhead4
	}
}

// plan chooses the way to each subnet. It returns apart the routes that have an obstacle.
func (c Config) plan(u uplinks, taken landmarks) (routes, obstructed []Route) {
	local := c.underlay(u).prefix.Addr()
	for _, peer := range c.Peers {
		for _, subnet := range peer.Subnets {
			r := Route{Subnet: subnet, Node: peer.Name}
			r.Via, _ = peer.addr(subnet.Addr().Is6())
			if c.Mode == Always || !u.of(r.Via).prefix.Contains(r.Via) {
				if c.Mode == Never {
					continue
				}
				r.Tunnel = true
				r.Via, _ = peer.addr(local.Is6())
			}
			if l, held := taken.within(subnet); held {
				r.Obstacle = fmt.Sprintf("the subnet holds %s, %s; give that node a pod CIDR that nothing else uses", l.addr, l.what)
			} else if !r.Via.IsValid() {
				r.Obstacle = "that node has no address in the tunnel's family; give its kubelet one with --node-ip"
			}
			if r.Obstacle != "" {
				obstructed = append(obstructed, r)
			} else {
				routes = append(routes, r)
			}
		}
	}
	return routes, obstructed
}
