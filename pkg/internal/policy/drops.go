package policy

import (
	"net/netip"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// DropsAt is Drops for whichever workload has some addresses.
func (e *Enforcer) DropsAt(addrs []netip.Addr) (drops Drops, err error) {
	owners, err := e.owners(addrs)
	for owner := range owners {
		for _, d := range Directions {
			count, err := e.conn.Counted(e.inet, d.String()+"_of_"+owner)
			if err != nil {
				return Drops{}, err
			}
			drops[d] += count
		}
	}
	return drops, err
}

// owners returns the identifiers of whoever has some addresses in the kernel.
func (e *Enforcer) owners(addrs []netip.Addr) (map[string]bool, error) {
	owners := map[string]bool{}
	for _, addr := range addrs {
		held, err := e.conn.Find(e.inet, workloadsSet(nft.FamilyOf(addr)).Name, []string{string(addr.AsSlice())})
		if err != nil {
			return nil, err
		}
		for _, element := range held {
			owners[element.Comment] = true
		}
	}
	return owners, nil
}
