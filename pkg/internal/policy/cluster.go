package policy

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// masqueraded tells the connections whose client is some workload of a cluster, under its host's address.
type masqueraded struct {
	// label is their conntrack label, or 0 outside a cluster.
	label uint8
	// admitted has the ports of each ingress rule that is open to every workload.
	admitted []admitted
}

type admitted struct {
	family nft.Family
	ports  []Port
}

// admitsAll reports whether r allows every address of one family in ranges or, if they have none, in that family.
func (r Rule) admitsAll(f nft.Family, ranges []netip.Prefix) bool {
	ranges = slices.DeleteFunc(slices.Clone(ranges), func(p netip.Prefix) bool { return p.Addr().Is6() != f.IPv6 })
	return len(r.Peers) == 0 || slices.ContainsFunc(r.Peers, func(block Peer) bool {
		if block.Kind != Block || block.CIDR.Addr().Is6() != f.IPv6 {
			return false
		}
		if len(ranges) == 0 {
			return block.CIDR.Bits() == 0 && len(block.Except) == 0
		}
		addrs := block.Addrs()
		return !slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return !addrs.ContainsPrefix(p) })
	})
}

// masqueradedRules start a policy's chain, so that no rule goes by such a connection's address.
func (t *builder) masqueradedRules(v view, m masqueraded) (rules []nft.Rule) {
	if m.label == 0 || v.Direction != Ingress {
		return nil
	}
	for _, a := range m.admitted {
		rules = append(rules, nft.NewRule("open to every job", a.family.Only(), nft.CtLabel(m.label), t.allowPorts(v, a.ports)))
	}
	return append(rules, nft.NewRule("a job under its client's address", nft.CtLabel(m.label), nft.Return()))
}

// WithCluster returns p with a cluster's ranges taken out of Outside. A connection
// with the conntrack label counts as from an unknown address in those ranges.
func WithCluster(p Policy, ranges []netip.Prefix, label uint8) Policy {
	p.masqueraded = masqueraded{label: label}
	for _, rule := range p.Rules[Ingress] {
		for _, f := range nft.Families {
			if rule.admitsAll(f, ranges) {
				p.masqueraded.admitted = append(p.masqueraded.admitted, admitted{f, rule.Ports})
			}
		}
	}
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
