package nat

import (
	"net/netip"

	"github.com/google/nftables/expr"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// A list is one of a network's lists of prefixes. Each family's share of it is
// a set, so a packet costs the same however long the list is.
type list struct {
	kind     string
	families []family
	in       func(*config.Network) *[]netip.Prefix
}

var (
	clusterList       = list{"cluster", families, func(n *config.Network) *[]netip.Prefix { return &n.Firewall.ClusterCIDRs }}
	ingressList       = list{"ingress", families, func(n *config.Network) *[]netip.Prefix { return &n.Firewall.IngressCIDRs }}
	nonMasqueradeList = list{"non_masquerade", families, func(n *config.Network) *[]netip.Prefix { return &n.Egress.NonMasqueradeCIDRs }}

	// lists also has those of the conditions.
	lists = []list{clusterList, ingressList, nonMasqueradeList, ip4.sourceList(), ip4.destinationList(), ip6.sourceList(), ip6.destinationList()}
)

func (l list) setName(n *kernel.Network, f family) string {
	return nameFor(n.Network, l.kind+f.Suffix())
}

func (l list) has(n *kernel.Network, f family) bool {
	return len(kernel.OfFamily(*l.in(&n.Network), f.IPv6)) > 0
}

// excludes is "field != @list", and nothing where the list is empty.
func (l list) excludes(n *kernel.Network, f family, field nft.Field) nft.Phrase {
	if !l.has(n, f) {
		return nil
	}
	return nft.NotIn(l.setName(n, f), field)
}

// listSets returns the sets of n's lists.
func listSets(n *kernel.Network) []nft.Set {
	var sets []nft.Set
	add := func(f family, name string, prefixes []netip.Prefix) {
		set := f.PrefixSet(name, prefixes)
		set.Network = n.Name
		sets = append(sets, set)
	}
	for _, f := range families {
		if subnets := n.Prefixes(f.IPv6); len(subnets) > 1 {
			add(f, subnetSet(n, f), subnets)
		}
		for _, l := range lists {
			if l.has(n, f) {
				add(f, l.setName(n, f), *l.in(&n.Network))
			}
		}
	}
	return sets
}

func subnetSet(n *kernel.Network, f family) string { return nameFor(n.Network, "subnets"+f.Suffix()) }

// inSubnets compares field with n's subnets of one family, and is nothing where there are none.
func inSubnets(n *kernel.Network, f family, field nft.Field, op expr.CmpOp) nft.Phrase {
	switch subnets := n.Prefixes(f.IPv6); {
	case len(subnets) <= 1:
		return field.Prefix(op, subnets...)
	case op == is:
		return nft.In(subnetSet(n, f), field)
	default:
		return nft.NotIn(subnetSet(n, f), field)
	}
}

// familiesOn returns the families in which n has a subnet.
func familiesOn(n *kernel.Network) []family {
	var found []family
	for _, f := range families {
		if len(n.Prefixes(f.IPv6)) > 0 {
			found = append(found, f)
		}
	}
	return found
}
