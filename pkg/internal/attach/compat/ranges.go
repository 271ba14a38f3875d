package compat

import (
	"slices"
	"strconv"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// host-local serves one interface again if a later call names other ranges, and one
// DEL frees all of its leases. Each later call has a record of its own, and these
// are numbered from the first's name.

func laterName(first string, n int) string {
	return kernel.Key{ContainerID: first, IfName: strconv.Itoa(n)}.Name()
}

// laterRecords returns the records of the calls that followed the one named first.
func laterRecords(first string) (later []*store.Record) {
	for {
		r, err := store.Load(laterName(first, len(later)+1))
		if err != nil {
			return later
		}
		later = append(later, r)
	}
}

// nameForRanges names the record of a call for some ranges, where first is the key's
// live record. One that has an address in them already is the call's to meet.
func nameForRanges(first *store.Record, sets []config.RangeSet) string {
	later := laterRecords(first.Name)
	for _, r := range append([]*store.Record{first}, later...) {
		for _, in := range slices.Concat(sets...) {
			if slices.ContainsFunc(r.Addresses, func(a kernel.Address) bool { return in.Contains(a.Prefix.Addr()) }) {
				return r.Name
			}
		}
	}
	return laterName(first.Name, len(later)+1)
}

// releaseLater frees the leases of the later calls. It starts with the last, so
// that a kill leaves no gap in the numbers.
func releaseLater(h *inventory.Host, first *store.Record) error {
	later := laterRecords(first.Name)
	if len(later) == 0 {
		return nil
	}
	return h.Update(func(tx *inventory.Tx) error {
		for _, r := range slices.Backward(later) {
			if err := tx.Release(r.LeaseDir, r.Key, r.Addresses); err != nil {
				return err
			}
			if err := tx.Drop(r, config.AllParts); err != nil {
				return err
			}
		}
		return nil
	})
}
