package policy

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// Unnamed has the conntrack labels of the connections that may be from a job that has no name here.
type Unnamed struct {
	// Job says that the client is a job.
	Job uint8
	// Masqueraded says that it may be one, under its host's address. Any sender can bring this about, so it must give no right.
	Masqueraded uint8
}

// masqueraded has what a policy's ingress rules allow such connections. It is the zero value outside a cluster.
type masqueraded struct {
	Unnamed
	// anyJob admits a job at any address.
	anyJob []Rule
	// eitherWay admits a client that is allowed both as a job and as what its address says.
	eitherWay []Rule
	// byAddress admits a job that has its own address.
	byAddress []Rule
}

// holdsAll reports whether block has every address of its family in ranges or, if they have none, in that family.
func holdsAll(block Peer, ranges []netip.Prefix) bool {
	ranges = slices.DeleteFunc(slices.Clone(ranges), func(p netip.Prefix) bool { return p.Addr().Is6() != block.CIDR.Addr().Is6() })
	if len(ranges) == 0 {
		return block.CIDR.Bits() == 0 && len(block.Except) == 0
	}
	addrs := block.Addrs()
	return !slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return !addrs.ContainsPrefix(p) })
}

func (m *masqueraded) add(rule Rule, ranges []netip.Prefix) {
	if len(rule.Peers) == 0 {
		m.eitherWay, m.byAddress = append(m.eitherWay, rule), append(m.byAddress, rule)
		return
	}
	var blocks, wide, families []Peer
	for _, peer := range rule.Peers {
		if peer.Kind != Block {
			continue
		}
		if blocks = append(blocks, peer); holdsAll(peer, ranges) {
			wide, families = append(wide, peer), append(families, Peer{Kind: Block, CIDR: netip.PrefixFrom(peer.CIDR.Addr(), 0).Masked()})
		}
	}
	if blocks != nil {
		m.byAddress = append(m.byAddress, Rule{Peers: blocks, Ports: rule.Ports})
	}
	if wide != nil {
		m.eitherWay = append(m.eitherWay, Rule{Peers: wide, Ports: rule.Ports})
		m.anyJob = append(m.anyJob, Rule{Peers: families, Ports: rule.Ports})
	}
}

// masqueradedRules start a policy's chain, and keep such connections from the rest of it.
func (t *builder) masqueradedRules(v view, m masqueraded) (rules []nft.Rule) {
	if m.Unnamed == (Unnamed{}) || v.Direction != Ingress {
		return nil
	}
	admit := func(purpose string, label uint8, by []Rule) {
		for _, rule := range t.allowRules(v, by) {
			rules = append(rules, nft.NewRule(purpose, nft.CtLabel(label), rule.Words))
		}
	}
	admit("open to every job", m.Job, m.anyJob)
	admit("open to every job, and to this address", m.Masqueraded, m.eitherWay)
	rules = append(rules, nft.NewRule("a job under its client's address", nft.CtLabel(m.Masqueraded), nft.Return()))
	admit("open to this job's address", m.Job, m.byAddress)
	return append(rules, nft.NewRule("a job with no name", nft.CtLabel(m.Job), nft.Return()))
}

// WithCluster returns p with a cluster's ranges, and the connections that have one of labels, taken out of Outside.
func WithCluster(p Policy, ranges []netip.Prefix, labels Unnamed) Policy {
	p.masqueraded = masqueraded{Unnamed: labels}
	for _, rule := range p.Rules[Ingress] {
		p.masqueraded.add(rule, ranges)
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
