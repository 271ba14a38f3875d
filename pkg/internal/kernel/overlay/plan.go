// Package overlay routes pods' packets to the other nodes of a cluster: directly
// to a node on the same link, and through VXLAN to any other.
package overlay

import (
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
	Self  Node
	Peers []Node
	Mode  Mode
	// Port is the tunnel's UDP port.
	Port uint16
}

// Route leads one subnet to its node.
type Route struct {
	Subnet netip.Prefix `json:"subnet"`
	Node   string       `json:"node"`
	// Via is the node's address.
	Via    netip.Addr `json:"via"`
	Tunnel bool       `json:"tunnel,omitzero"`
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
func (c Cluster) mtu(u uplinks) int {
	link := c.underlay(u)
	switch {
	case c.Mode == Never:
		return link.mtu
	case link.prefix.Addr().Is6():
		return link.mtu - overhead6
	default:
		return link.mtu - overhead4
	}
}

// plan chooses the way to each subnet. It also returns the nodes that the tunnel
// cannot reach, as they have no address in its family.
func (c Cluster) plan(u uplinks) (routes []Route, unreachable []string) {
	local := c.underlay(u).prefix.Addr()
	for _, peer := range c.Peers {
		for _, subnet := range peer.Subnets {
			direct, ok := peer.addr(subnet.Addr().Is6())
			if ok && c.Mode != Always && u.of(direct).prefix.Contains(direct) {
				routes = append(routes, Route{subnet, peer.Name, direct, false})
				continue
			}
			if c.Mode == Never {
				continue
			}
			remote, ok := peer.addr(local.Is6())
			if !ok {
				unreachable = append(unreachable, peer.Name)
				continue
			}
			routes = append(routes, Route{subnet, peer.Name, remote, true})
		}
	}
	return routes, slices.Compact(unreachable)
}
