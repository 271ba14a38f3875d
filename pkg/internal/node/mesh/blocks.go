package mesh

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// WithGateways returns p as it must be enforced on a node whose Cluster has these
// Gateways. Policy sees a peer that uses the tunnel as its gateway, so each block of
// an ingress rule is made to hold a gateway exactly when it holds that node.
func WithGateways(p policy.Policy, gateways map[netip.Addr]netip.Addr) policy.Policy {
	rules := slices.Clone(p.Rules[policy.Ingress])
	for i, rule := range rules {
		peers := slices.Clone(rule.Peers)
		for j, block := range rule.Peers {
			if block.Kind != policy.Block {
				continue
			}
			peers[j].Except = slices.Clone(block.Except)
			for _, gateway := range slices.SortedFunc(maps.Keys(gateways), netip.Addr.Compare) {
				single := netip.PrefixFrom(gateway, gateway.BitLen())
				switch want := holds(block, gateways[gateway]); {
				case want == holds(block, gateway):
				case want:
					peers = append(peers, policy.Peer{Kind: policy.Block, CIDR: single})
				default:
					peers[j].Except = append(peers[j].Except, single)
				}
			}
		}
		rules[i].Peers = peers
	}
	p.Rules[policy.Ingress] = rules
	return p
}

func holds(block policy.Peer, addr netip.Addr) bool {
	return block.CIDR.Contains(addr) && !slices.ContainsFunc(block.Except, func(p netip.Prefix) bool { return p.Contains(addr) })
}
