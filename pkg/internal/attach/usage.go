package attach

import (
	"math/big"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// MaxFree is where a count of free addresses stops: the largest whole number
// that every JSON reader keeps exact.
const MaxFree = 1<<53 - 1

// Usage counts the addresses of one subnet.
type Usage struct {
	state.Subnet
	// Used includes Reclaimable, which dead attachments hold until they are wanted.
	Used, Reclaimable uint64
	Free              uint64
	// Counted is false where Free is not known: another plugin gives out the
	// addresses, or no ADD has brought the ranges since /run was emptied.
	Counted bool
}

// On returns the attachments of a network.
func (v View) On(n *state.Network) []Attachment {
	return slices.DeleteFunc(slices.Clone(v.Attachments), func(a Attachment) bool { return !uses(a.Record, n) })
}

// Usage counts the addresses in each subnet of n, other programs' leases included.
func (v View) Usage(n *state.Network) ([]Usage, error) {
	dead := map[netip.Addr]bool{}
	if n.LeaseDir != "" {
		leases, err := ipam.OpenLeases(n.LeaseDir, false)
		if err != nil {
			return nil, err
		}
		defer leases.Close()
		all, err := leases.All()
		if err != nil {
			return nil, err
		}
		for addr := range all {
			dead[addr] = false
		}
	}
	for _, a := range v.On(n) {
		for _, held := range a.Addresses {
			dead[held.Prefix.Addr()] = a.Life == Dead
		}
	}
	var usages []Usage
	for _, s := range n.Subnets {
		ranges := slices.DeleteFunc(slices.Clone(n.Ranges), func(r config.Range) bool { return r.Subnet != s.Prefix || s.Retired })
		u, free := Usage{Subnet: s, Counted: len(ranges) > 0 || s.Retired}, capacity(ranges)
		for addr, isDead := range dead {
			if !s.Prefix.Contains(addr) {
				continue
			}
			u.Used++
			if slices.ContainsFunc(ranges, func(r config.Range) bool { return r.Contains(addr) && addr != r.Gateway }) {
				free.Sub(free, big.NewInt(1))
				if isDead {
					u.Reclaimable++
				}
			}
		}
		if u.Free = MaxFree; free.Cmp(big.NewInt(MaxFree)) < 0 {
			u.Free = free.Uint64()
		}
		usages = append(usages, u)
	}
	return usages, nil
}

func capacity(ranges []config.Range) *big.Int {
	sum := new(big.Int)
	for _, r := range ranges {
		sum.Add(sum, new(big.Int).SetBytes(r.End.AsSlice())).Sub(sum, new(big.Int).SetBytes(r.Start.AsSlice()))
		if !slices.ContainsFunc(ranges, func(other config.Range) bool { return r.Contains(other.Gateway) }) {
			sum.Add(sum, big.NewInt(1))
		}
	}
	return sum
}
