package overlay

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// GuardTable names the table that Guard describes.
var GuardTable = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway_nodes"}

// PolicyTable names the inet table and the bridge table that hold NetworkPolicy.
const PolicyTable = "gangway_kube"

func removeTables(reader ruleset.Reader) error {
	conn := nft.New(reader)
	defer conn.Close()
	return conn.Apply(nft.Table{ID: GuardTable},
		nft.Table{ID: ruleset.Table{Family: unix.NFPROTO_INET, Name: PolicyTable}},
		nft.Table{ID: ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: PolicyTable}})
}

// NodeAddrs returns every address of every node.
func (c Cluster) NodeAddrs() []netip.Prefix {
	var all []netip.Prefix
	for _, n := range append([]Node{c.Self}, c.Peers...) {
		for _, addr := range n.Addrs {
			all = append(all, netip.PrefixFrom(addr, addr.BitLen()))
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
	nodes := c.nodeLandmarks()
	return slices.DeleteFunc(all, func(subnet netip.Prefix) bool {
		_, held := nodes.within(subnet)
		return held
	})
}

// Guard describes the table that lets only nodes use the tunnel, and only nodes,
// pods and c.Admitted reach the pods.
func (c Config) Guard() nft.Table {
	bridge, others := c.Bridges[0], slices.Concat(c.Admitted, c.Strays)
	const vniOffset = 8 + 4 // after the UDP header and VXLAN's flags
	tunnel := slices.Concat(nft.Protocol(unix.IPPROTO_UDP), nft.Dport.Compare(nft.Is, nft.Port(c.Port)...),
		nft.Payload(expr.PayloadBaseTransportHeader, vniOffset, 3).Compare(nft.Is, 0, VNI>>8, VNI&0xff))
	fromPod := nft.From(nft.Is, bridge)

	nodes, pods := c.NodeAddrs(), c.PodSubnets()
	var sets []nft.Set
	input := []nft.Rule{nft.NewRule("no tunnel for pods", fromPod, tunnel, nft.Drop())}
	var relayed, ingress []nft.Rule
	for _, f := range nft.Families {
		nodeSet, podSet, admitted := "nodes"+f.Suffix(), "pods"+f.Suffix(), "admitted"+f.Suffix()
		sets = append(sets, f.PrefixSet(nodeSet, nodes), f.PrefixSet(podSet, pods), f.PrefixSet(admitted, slices.Concat(nodes, pods, others)))
		input = append(input, nft.NewRule("the tunnel is for nodes", f.Only(), tunnel, nft.NotIn(nodeSet, f.Src()), nft.Drop()))
		// Masqueraded, these would reach another node's tunnel under this node's address.
		relayed = append(relayed,
			nft.NewRule("no pod's packet to a tunnel", fromPod, f.Only(), tunnel, nft.NotIn(podSet, f.Dst()), nft.Drop()),
			nft.NewRule("no Service's packet to a tunnel", nft.CtDNAT(), f.Only(), tunnel, nft.NotIn(podSet, f.Dst()), nft.Drop()))
		ingress = append(ingress, nft.NewRule("pod addresses are for nodes, pods and --ingress-cidr",
			nft.To(nft.Is, bridge), nft.From(nft.IsNot, bridge), f.Only(), nft.NotIn(admitted, f.Src()), nft.Drop()))
	}
	passed := []nft.Rule{nft.NewRule("known flows", nft.Known(), nft.Accept()), nft.NewRule("Services and hostPorts", nft.CtDNAT(), nft.Accept())}
	const beforeFilter = -10
	return nft.Table{ID: GuardTable, Sets: sets, Provides: "the limits on who reaches the tunnel and the pods", Chains: []nft.Chain{
		{Name: "input", Type: "filter", Hook: unix.NF_INET_LOCAL_IN, Priority: beforeFilter, Rules: input},
		{Name: "forward", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: beforeFilter, Rules: slices.Concat(relayed, passed, ingress)},
	}}
}
