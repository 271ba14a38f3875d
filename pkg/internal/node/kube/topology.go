package kube

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
)

// masqueradeMark is kube-proxy's, in both of its modes.
const masqueradeMark = 1 << 14

const addressSetting = "kubelet's --node-ip, or the agents' --node-address=internal|external"

// topology gives each node its pod CIDRs, and the addresses of those of its pods
// that lie outside them. So pods outlive a change of their node's CIDR.
func (c *cluster) topology() (mesh.Cluster, error) {
	self := c.node(c.self)
	switch {
	case self == nil:
		return mesh.Cluster{}, fmt.Errorf("the cluster has no node %s; check that kubelet has registered it under that name", c.self)
	case len(self.subnets) == 0:
		return mesh.Cluster{}, fmt.Errorf("node %s has no spec.podCIDR; give kube-controller-manager --allocate-node-cidrs and --cluster-cidr, or kubeadm --pod-network-cidr", c.self)
	case len(self.addrs) == 0:
		return mesh.Cluster{}, fmt.Errorf("node %s has no InternalIP or ExternalIP; give its kubelet --node-ip", c.self)
	}
	strays := c.strays(self)
	maps.DeleteFunc(c.departed, func(name string, _ *node) bool { return strays[name] == nil })
	t := mesh.Cluster{Bridges: []string{bridgeName}, Strays: strays[c.self], MasqueradeMark: masqueradeMark, AddressSetting: addressSetting}
	t.Self = mesh.Node{Name: c.self, Addrs: self.addrs, Subnets: self.subnets}
	peers := maps.Clone(c.departed)
	for k, n := range c.nodes {
		if len(n.addrs) > 0 && peers[k.Name] == nil {
			peers[k.Name] = n
		}
	}
	delete(peers, c.self)
	byAge := func(a, b string) int { return cmp.Or(peers[a].created.Compare(peers[b].created), cmp.Compare(a, b)) }
	for _, name := range slices.SortedFunc(maps.Keys(peers), byAge) {
		n := peers[name]
		t.Peers = append(t.Peers, mesh.Node{Name: name, Addrs: n.addrs, Subnets: slices.Concat(n.subnets, strays[name])})
	}
	return t, nil
}

// strays returns, by node, the pod addresses that lie outside the node's CIDRs.
func (c *cluster) strays(self *node) map[string][]netip.Prefix {
	nodeAddrs := map[netip.Addr]bool{}
	for _, n := range c.nodes {
		for _, addr := range n.addrs {
			nodeAddrs[addr] = true
		}
	}
	strays := map[string][]netip.Prefix{}
	for addr := range c.claims {
		name := c.pods[c.owner(addr)].node
		if c.isStray(addr, name) && !self.holds(addr) && !nodeAddrs[addr] && addr.IsGlobalUnicast() {
			strays[name] = append(strays[name], ipconv.Single(addr))
		}
	}
	for _, addrs := range strays {
		slices.SortFunc(addrs, netip.Prefix.Compare)
	}
	return strays
}
