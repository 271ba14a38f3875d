package policy

import (
	"errors"
	"net/netip"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// Drops returns what the named workload's policies have refused. The counts
// start again after a flush.
func (e *Enforcer) Drops(workload string) (drops Drops, err error) {
	err = e.count(&drops, identifier(workload))
	return drops, err
}

// DropsAt is Drops for whichever workload has some addresses.
func (e *Enforcer) DropsAt(addrs []netip.Addr) (drops Drops, err error) {
	owners, err := e.owners(addrs)
	for owner := range owners {
		err = errors.Join(err, e.count(&drops, owner))
	}
	return drops, err
}

func (e *Enforcer) count(drops *Drops, owner string) error {
	for _, d := range Directions {
		for _, v := range viewsOf(d) {
			packets, err := e.conn.Counted(e.inet, workloadChain(v, owner))
			if err != nil {
				return err
			}
			drops[d] += packets
		}
	}
	return nil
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
