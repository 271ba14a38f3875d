package address

import (
	"errors"
	"maps"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Release frees those of addresses in dir that are still leased to key.
func Release(tx *inventory.Tx, dir string, key store.Key, addresses []store.Address) error {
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
func ReleaseByKey(tx *inventory.Tx, key store.Key, dir string) error {
	leased, errs := LeasedTo(tx.Plan, key, dir)
	for dir, addresses := range leased {
		all, err := tx.All()
		if err != nil {
			return err
		}
		for _, r := range all {
			if r.LeaseDir == dir && tx.Life(r) == inventory.Elsewhere {
				addresses = slices.DeleteFunc(addresses, func(a store.Address) bool { return r.Holds(a.Prefix.Addr()) })
			}
		}
		errs = errors.Join(errs, Release(tx, dir, key, addresses))
	}
	return errs
}

// GiveBack sends DEL to the IPAM plugin that served r, if one did. The plugin may
// take its time, so no transaction may be open.
func GiveBack(h *inventory.Host, r *store.Record) error {
	if r.Delegate == nil {
		return nil
	}
	netns := ""
	if r.Origin == h.Links.Origin && link.Mounted(r.Sandbox) {
		netns = r.Sandbox.Path
	}
	_, err := ipam.Call(r.Delegate, "DEL", r.Key, netns)
	return err
}

// LeasedTo returns the addresses leased to key in dir, and in each folder that the plan knows.
func LeasedTo(plan *store.Plan, key store.Key, dir string) (map[string][]store.Address, error) {
	dirs := maps.Clone(plan.LeaseDirs)
	dirs[dir] = ""
	delete(dirs, "")
	var errs error
	leased := map[string][]store.Address{}
	for dir := range dirs {
		all, err := ipam.Folder(dir).All()
		errs = errors.Join(errs, err)
		for addr, lease := range all {
			if lease.Names(key) {
				leased[dir] = append(leased[dir], store.LoneAddress(addr))
			}
		}
	}
	return leased, errs
}
