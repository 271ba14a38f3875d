package attach

import (
	"maps"
	"math/big"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// MaxFree is where a count of free addresses stops: the largest whole number
// that every JSON reader keeps exact.
const MaxFree = 1<<53 - 1

// Usage counts the addresses of one subnet.
type Usage struct {
	kernel.Subnet
	// Used includes Reclaimable, which dead attachments hold until they are wanted.
	Used, Reclaimable uint64
	Free              uint64
	// Counted is false where Free is not known: another plugin gives out the
	// addresses, or no ADD has brought the ranges since /run was emptied.
	Counted bool
}

// countAddresses counts the addresses in each subnet of n, other programs' leases included.
// held has those of n's attachments, each with whether its holder is dead.
func countAddresses(n *store.Network, held map[netip.Addr]bool) ([]Usage, error) {
	dead := map[netip.Addr]bool{}
	if n.LeaseDir != "" {
		all, err := store.Folder(n.LeaseDir).All()
		if err != nil {
			return nil, err
		}
		for addr := range all {
			dead[addr] = false
		}
	}
	maps.Copy(dead, held)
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
		u.Free = MaxFree
		if free.Cmp(big.NewInt(MaxFree)) < 0 {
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
