package inventory

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// VerifyLeases checks that r's addresses are leased to it.
func (tx *Tx) VerifyLeases(r *store.Record) ([]drift.Fault, error) {
	if r.LeaseDir == "" || r.Adopted { // an adopted lease is its own plugin's to release
		return nil, nil
	}
	var faults []drift.Fault
	for _, a := range r.Addresses {
		addr := a.Prefix.Addr()
		lease, found, err := store.Folder(r.LeaseDir).Get(addr)
		if err != nil {
			return nil, err
		}
		if a.OtherLink || found && lease.Names(r.Key) {
			continue
		}
		fault := drift.Fault{
			Done:  fmt.Sprintf("wrote the lease of %s to %s in %s", addr, r, r.LeaseDir),
			Piece: drift.Lease, Network: r.Network.Name, Text: fmt.Sprintf("the lease of %s to %s is missing from %s", addr, r, r.LeaseDir),
			Mend: func() error {
				return tx.rewrite(r.LeaseDir, addr, lease, func(l *store.Leases) error { return l.Put(addr, r.Key) })
			},
		}
		if found && !lease.Remnant(r.Key) {
			fault.Text = fmt.Sprintf("the lease of %s names container %s, though %s has that address", addr, lease.Key().ContainerID, r)
			if named, err := store.Load(lease.Key().Name()); err != nil || tx.Life(named) != model.Dead {
				fault.Mend = nil
			}
		}
		faults = append(faults, fault)
	}
	return faults, nil
}

// rewrite locks a folder and changes addr's lease, unless host-local has written
// that since it was read as was.
func (tx *Tx) rewrite(dir string, addr netip.Addr, was store.Lease, change func(*store.Leases) error) error {
	leases, err := tx.Leases(dir)
	if err != nil {
		return err
	}
	if now, found, err := leases.Get(addr); err != nil || found && now != was {
		return err
	}
	return change(leases)
}

// Audit makes one folder of leases agree with the records, and gives each lease
// that another program wrote a record, so that it can be freed after the next reboot.
func (tx *Tx) Audit(dir, network string) error {
	live, err := tx.Live()
	if err != nil {
		return err
	}
	faults, err := tx.verifyWhole(dir, network)
	for _, r := range live {
		if r.LeaseDir == dir && err == nil {
			var more []drift.Fault
			more, err = tx.VerifyLeases(r)
			faults = append(faults, more...)
		}
	}
	if err != nil {
		return err
	}
	mended, err := drift.Mend(slices.DeleteFunc(faults, func(f drift.Fault) bool { return f.Mend == nil }))
	if len(mended) > 0 {
		tx.CountRepair()
	}
	drift.Log(mended)
	return errors.Join(err, tx.tidy(dir, network))
}

// eachFolder visits the folders that have been audited or hold a live lease.
func (tx *Tx) eachFolder(visit func(dir, network string) error) error {
	live, err := tx.Live()
	dirs := maps.Clone(tx.Plan.LeaseDirs)
	for _, r := range live {
		if r.LeaseDir != "" {
			dirs[r.LeaseDir] = r.Network.Name
		}
	}
	for _, dir := range slices.Sorted(maps.Keys(dirs)) {
		err = errors.Join(err, visit(dir, dirs[dir]))
	}
	return err
}

// VerifyFolders finds the torn leases that no record can restore.
func (tx *Tx) VerifyFolders() (faults []drift.Fault, err error) {
	err = tx.eachFolder(func(dir, network string) error {
		more, err := tx.verifyWhole(dir, network)
		faults = append(faults, more...)
		return err
	})
	return faults, err
}

// TidyFolders is the rest of an audit, for every folder.
func (tx *Tx) TidyFolders() error {
	return tx.eachFolder(tx.tidy)
}

func (tx *Tx) verifyWhole(dir, network string) ([]drift.Fault, error) {
	records, err := tx.All()
	if err != nil {
		return nil, err
	}
	leases, err := store.Folder(dir).All()
	var faults []drift.Fault
	for _, addr := range torn(dir, leases, records) {
		faults = append(faults, drift.Fault{
			Done:  fmt.Sprintf("removed the torn lease of %s from %s", addr, dir),
			Piece: drift.Lease, Network: network, Minor: true, Text: fmt.Sprintf("the lease of %s in %s is empty or torn", addr, dir),
			Mend: func() error {
				return tx.rewrite(dir, addr, leases[addr], func(l *store.Leases) error { return l.Remove(addr) })
			},
		})
	}
	return faults, err
}

// torn returns the addresses whose leases in dir name nobody, and that no record holds.
// A lease with no interface name may be an old host-local's. Beside a torn record,
// it was cut short along with that.
func torn(dir string, leases map[netip.Addr]store.Lease, records []*store.Record) []netip.Addr {
	powerCut := slices.ContainsFunc(records, (*store.Record).IsBlank)
	return slices.DeleteFunc(slices.SortedFunc(maps.Keys(leases), netip.Addr.Compare), func(addr netip.Addr) bool {
		key := leases[addr].Key()
		cutShort := powerCut && key.IfName == "" && !slices.ContainsFunc(records, func(r *store.Record) bool { return r.Name == key.Name() })
		return !leases[addr].Torn() && !cutShort ||
			slices.ContainsFunc(records, func(r *store.Record) bool { return r.LeaseDir == dir && !r.Adopted && r.Holds(addr) })
	})
}

// tidy gives the dead their leases back, so that they can return, and adopts the others.
func (tx *Tx) tidy(dir, network string) error {
	records, err := tx.All()
	if err != nil {
		return err
	}
	leases, err := store.Folder(dir).All()
	if err != nil {
		return err
	}
	for _, r := range records {
		if r.LeaseDir != dir || r.Adopted {
			continue
		}
		for _, a := range r.Addresses {
			addr := a.Prefix.Addr()
			if lease := leases[addr]; !a.OtherLink && !lease.Names(r.Key) && lease.Remnant(r.Key) {
				delete(leases, addr)
				if err := tx.rewrite(dir, addr, lease, func(l *store.Leases) error { return l.Put(addr, r.Key) }); err != nil {
					return err
				}
			}
		}
	}
	if err := tx.adopt(dir, network, leases); err != nil {
		return err
	}
	tx.Plan.LeaseDirs[dir] = network
	return nil
}
