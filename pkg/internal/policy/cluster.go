package policy

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// WithCluster returns p with a cluster's ranges taken out of Outside.
func WithCluster(p Policy, ranges []netip.Prefix) Policy {
	for _, d := range Directions {
		p.Rules[d] = slices.Clone(p.Rules[d])
		for i, rule := range p.Rules[d] {
			peers := slices.Clone(rule.Peers)
			for j := range peers {
				if peers[j].Kind == Outside {
					peers[j].Except = ranges
				}
			}
			p.Rules[d][i].Peers = peers
		}
	}
	return p
}

// spareRemote lets the inet table hold more remote workloads than it describes.
func spareRemote(inet *nft.Table) {
	inet.Spared.Prefixes = []string{namespacePrefix}
	for i, set := range inet.Sets {
		if strings.HasPrefix(set.Name, groupPrefix) || strings.HasPrefix(set.Name, namespacePrefix) {
			inet.Sets[i].Declared = false
		}
	}
}

// WithGateways returns p as it must be enforced on a node whose peers have these
// gateways. Policy sees a peer that uses the tunnel as its gateway, so each block of
// an ingress rule is made to hold a gateway exactly when it holds that node. Outside holds them all.
func WithGateways(p Policy, gateways map[netip.Addr]netip.Addr) Policy {
	rules := slices.Clone(p.Rules[Ingress])
	for i, rule := range rules {
		peers := slices.Clone(rule.Peers)
		for j, block := range rule.Peers {
			if block.Kind != Block && block.Kind != Outside {
				continue
			}
			peers[j].Except = slices.Clone(block.Except)
			for _, gateway := range slices.SortedFunc(maps.Keys(gateways), netip.Addr.Compare) {
				single := ipconv.Single(gateway)
				switch want := block.Kind == Outside || holds(block, gateways[gateway]); {
				case want == holds(block, gateway):
				case want:
					peers = append(peers, Peer{Kind: Block, CIDR: single})
				default:
					peers[j].Except = append(peers[j].Except, single)
				}
			}
		}
		rules[i].Peers = peers
	}
	p.Rules[Ingress] = rules
	return p
}

func holds(block Peer, addr netip.Addr) bool {
	return block.CIDR.Contains(addr) && !ipconv.Contains(block.Except, addr)
}
