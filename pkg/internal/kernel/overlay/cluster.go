// Package overlay routes pods' packets to the other nodes of a cluster: directly
// to a node on the same link, and through VXLAN to any other.
package overlay

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// Node is a machine of the cluster.
type Node struct {
	Name string
	// ID is set where two nodes may have one name.
	ID string
	// Addrs has the preferred address of each family first.
	Addrs []netip.Addr
	// Subnets hold its pods' addresses. The node has the first address of each, as
	// their gateway. One of a single address is a pod from an earlier subnet.
	Subnets []netip.Prefix
}

// Key tells n from every other node.
func (n Node) Key() string { return cmp.Or(n.ID, n.Name) }

// first returns the first of addrs in a family, or the zero value.
func first(addrs []netip.Addr, ipv6 bool) netip.Addr {
	at := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Is6() == ipv6 })
	if at < 0 {
		return netip.Addr{}
	}
	return addrs[at]
}

// Gateway returns a node's own address in one of its subnets.
func Gateway(subnet netip.Prefix) netip.Addr { return subnet.Addr().Next() }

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
	// AddressSetting ends the advice "choose a node's address with ...".
	AddressSetting string
}

// NodeAddrs returns every address of every node.
func (c Cluster) NodeAddrs() []netip.Prefix {
	var all []netip.Prefix
	for _, n := range append([]Node{c.Self}, c.Peers...) {
		for _, addr := range n.Addrs {
			all = append(all, ipconv.Single(addr))
		}
	}
	return all
}

// PodSubnets returns the subnets of every node. It leaves out one that holds a
// node's address, as that is a LAN, whose other machines must not pass for pods.
func (c Cluster) PodSubnets() []netip.Prefix {
	all := slices.Clone(c.Self.Subnets)
	for _, n := range c.Peers {
		all = append(all, n.Subnets...)
	}
	nodes := c.reservedByNodes()
	return slices.DeleteFunc(all, func(subnet netip.Prefix) bool {
		_, held := nodes.within(subnet)
		return held
	})
}

// Gateways maps each peer's gateways to its address. What a node sends through the
// tunnel comes from its gateway, and gets the node's address back after the filter
// chains. So a filter by address must match a gateway exactly when it matches the node.
func (c Cluster) Gateways() map[netip.Addr]netip.Addr {
	gateways, nodes := map[netip.Addr]netip.Addr{}, c.reservedByNodes()
	for _, peer := range c.Peers {
		for _, subnet := range peer.Subnets {
			if _, lan := nodes.within(subnet); lan || subnet.IsSingleIP() || c.overlapsSelf(subnet) {
				continue
			}
			if addr := first(peer.Addrs, subnet.Addr().Is6()); addr.IsValid() {
				gateways[Gateway(subnet)] = addr
			}
		}
	}
	return gateways
}

// without returns c less some of its peers' subnets.
func (c Cluster) without(subnets []netip.Prefix) Cluster {
	c.Peers = slices.Clone(c.Peers)
	for i, peer := range c.Peers {
		c.Peers[i].Subnets = slices.DeleteFunc(slices.Clone(peer.Subnets), func(s netip.Prefix) bool { return slices.Contains(subnets, s) })
	}
	return c
}

func (c Cluster) overlapsSelf(subnet netip.Prefix) bool {
	return slices.ContainsFunc(c.Self.Subnets, subnet.Overlaps)
}

// tunnelsOver6 goes by the node's addresses, and not by its links, so that both ends agree.
func (c Cluster) tunnelsOver6() bool { return !first(c.Self.Addrs, false).IsValid() }

// Mode says which nodes are reached through the tunnel.
type Mode string

// The values of the agent's --tunnel.
const (
	Auto   Mode = "auto"
	Always Mode = "always"
	Never  Mode = "never"
)

// Way is the traffic of one family between this node's pods and a peer's.
type Way struct {
	// Node is the peer's Key.
	Node string
	IPv6 bool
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
	// Unmasqueraded see the pods' own addresses.
	Unmasqueraded []netip.Prefix
	// Asked has the ways on which the peer uses the tunnel. This node then does too,
	// since a reverse path filter drops what comes back by another way.
	Asked map[Way]bool
}
