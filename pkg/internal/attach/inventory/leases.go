package inventory

import (
	"errors"
	"maps"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Leases returns a folder of leases, which stays locked until the transaction
// ends. Return its error from Update's f to wait for one that is busy.
func (tx *Tx) Leases(dir string) (*store.Leases, error) {
	if leases := tx.leases[dir]; leases != nil {
		return leases, nil
	}
	leases, err := store.OpenLeases(dir, tx.awaited)
	if err != nil {
		return nil, err
	}
	tx.leases[dir] = leases
	if tx.Plan.Stamp.Leases[dir] != leases.Digest() {
		tx.DistrustLeases(dir)
	}
	return leases, nil
}

// DistrustLeases makes the next ADD compare a folder with the records.
func (tx *Tx) DistrustLeases(dir string) { delete(tx.Plan.Stamp.Leases, dir) }

// Lease writes the leases of r's addresses, if they come from asked's ranges. suffice
// says that the folder then covers every address in use.
func (tx *Tx) Lease(r *store.Record, asked config.IPAM, suffice bool) error {
	// The bridge's other networks can no longer go by their leases alone.
	for _, n := range tx.Plan.Networks {
		if n.Bridge == r.Network.Bridge && n.LeaseDir != r.LeaseDir && slices.ContainsFunc(kernel.Addrs(r.Addresses), n.InRanges) {
			tx.DistrustLeases(n.LeaseDir)
		}
	}
	if asked.LeaseDir == "" {
		return nil
	}
	tx.DistrustLeases(r.LeaseDir)
	leases, err := tx.Leases(r.LeaseDir)
	if err != nil {
		return err
	}
	for _, addr := range kernel.Addrs(r.Addresses) {
		if err := leases.Put(addr, r.Key); err != nil {
			return err
		}
		if slices.Contains(asked.Fixed, addr) { // the one after it is the likeliest to be asked for next
			continue
		}
		set, _ := asked.SetOf(addr)
		if err := leases.Advance(set, addr); err != nil {
			return err
		}
	}
	if suffice {
		tx.Plan.Stamp.Leases[r.LeaseDir] = leases.Digest()
	}
	return nil
}

// Release frees those of addresses in dir that are still leased to key.
func (tx *Tx) Release(dir string, key kernel.Key, addresses []kernel.Address) error {
	if dir == "" || len(addresses) == 0 {
		return nil
	}
	leases, err := tx.Leases(dir)
	if err != nil {
		return err
	}
	for _, a := range addresses {
		if err := leases.Release(a.Prefix.Addr(), key); err != nil {
			return err
		}
	}
	return nil
}

// ReleaseByKey frees what LeasedTo finds, bar the leases of another network
// namespace's attachment with the same key.
func (tx *Tx) ReleaseByKey(key kernel.Key, dir string) error {
	leased, errs := LeasedTo(tx.Plan, key, dir)
	for dir, addresses := range leased {
		all, err := tx.All()
		if err != nil {
			return err
		}
		for _, r := range all {
			if r.LeaseDir == dir && tx.Life(r) == model.Elsewhere {
				addresses = slices.DeleteFunc(addresses, func(a kernel.Address) bool { return r.Holds(a.Prefix.Addr()) })
			}
		}
		errs = errors.Join(errs, tx.Release(dir, key, addresses))
	}
	return errs
}

// LeasedTo returns the addresses leased to key in dir, and in each folder that the plan knows.
func LeasedTo(plan *store.Plan, key kernel.Key, dir string) (map[string][]kernel.Address, error) {
	dirs := maps.Clone(plan.LeaseDirs)
	dirs[dir] = ""
	delete(dirs, "")
	var errs error
	leased := map[string][]kernel.Address{}
	for dir := range dirs {
		all, err := store.Folder(dir).All()
		errs = errors.Join(errs, err)
		for addr, lease := range all {
			if lease.Names(key) {
				leased[dir] = append(leased[dir], kernel.LoneAddress(addr))
			}
		}
	}
	return leased, errs
}
