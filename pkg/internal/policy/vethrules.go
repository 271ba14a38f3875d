package policy

import "github.com/gangway-cni/gangway/pkg/internal/kernel/nft"

// VethRules is how the kernel's tables treat one veth.
type VethRules struct {
	// Unknown says that the veth is no workload's.
	Unknown bool
	// IngressLimited says that some policy selects it for ingress.
	IngressLimited bool
}

// VethRules reads the kernel, for a program that does not have the ruleset.
func (e *Enforcer) VethRules(veth string) (s VethRules, err error) {
	holds := func(set nft.Set) bool {
		var found []nft.Element
		if err == nil {
			found, err = e.conn.Find(e.bridge, set.Name, []string{string(nft.Ifname(veth))})
		}
		return len(found) > 0
	}
	s.Unknown, s.IngressLimited = !holds(vethsSet), holds(limitedVeths(Ingress))
	return s, err
}
