package policy

import "net/netip"

// DropsAt is Drops for whichever workload has some addresses.
func (e *Enforcer) DropsAt(addrs []netip.Addr) (drops Drops, err error) {
	owners, err := e.owners([]Workload{{Addrs: addrs}})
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
