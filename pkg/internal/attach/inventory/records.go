package inventory

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// records is every record, read once in a transaction that needs them all.
type records struct {
	// byName includes those rebuilt from the kernel, and a blank one for each torn file.
	byName map[string]*store.Record
	// rebuilt names the live ones that are not yet on disk.
	rebuilt map[string]bool
	// newer names the records that this release cannot read, and must not touch.
	newer []string
}

func (rs *records) sorted() []*store.Record { return store.OldestFirst(maps.Values(rs.byName)) }

// load reads every record, rebuilds the live ones that are lost, and puts back
// into the plan whatever they need.
func (tx *Tx) load() (*records, error) {
	if tx.records != nil {
		return tx.records, nil
	}
	rs := &records{byName: map[string]*store.Record{}, rebuilt: map[string]bool{}}
	var torn []string
	for _, name := range slices.Sorted(maps.Keys(tx.names)) {
		switch r, err := store.Load(name); {
		case err == nil:
			rs.byName[name] = r
		case errors.Is(err, store.ErrNewer):
			rs.newer = append(rs.newer, name)
		case errors.Is(err, store.ErrTorn):
			torn = append(torn, name)
		case !errors.Is(err, store.ErrMissing):
			return nil, err
		}
	}
	links, err := tx.Links.Links()
	if err != nil {
		return nil, err
	}
	tx.Plan.Networks = model.Restore(tx.Plan.Networks, tx.keepAlive(rs.sorted()))
	rebuilt, err := tx.rebuild(links, func(name string) bool { return rs.byName[name] == nil })
	if err != nil {
		return nil, err
	}
	for _, name := range torn {
		rs.byName[name] = store.Blank(name)
	}
	for _, r := range rebuilt {
		if !slices.Contains(rs.newer, r.Name) { // of which only the network counts
			rs.byName[r.Name], rs.rebuilt[r.Name] = r, true
		}
	}
	tx.Plan.Networks = model.Restore(tx.Plan.Networks, rebuilt)
	tx.records = rs
	return rs, nil
}

// All returns every record, oldest first. The usual ADD never calls it.
func (tx *Tx) All() ([]*store.Record, error) {
	rs, err := tx.load()
	if err != nil {
		return nil, err
	}
	return rs.sorted(), nil
}

// Live returns the records of the live attachments, oldest first.
func (tx *Tx) Live() ([]*store.Record, error) {
	all, err := tx.All()
	return tx.keepAlive(all), err
}

// Life is the host's, but for the attachment that is pending.
func (tx *Tx) Life(r *store.Record) model.Life {
	if r.Name == tx.Pending {
		return model.Alive
	}
	return tx.Host.Life(r)
}

func (tx *Tx) keepAlive(all []*store.Record) []*store.Record {
	return slices.DeleteFunc(all, func(r *store.Record) bool { return tx.Life(r) != model.Alive })
}

// Newer names the records that a newer release wrote, once All or Live has been called.
func (tx *Tx) Newer() []string { return tx.records.newer }

// Find returns the record called name, rebuilt if it was lost, or nil if there
// is no such attachment. It reads no other unless something shows damage.
func (tx *Tx) Find(name string) (*store.Record, error) {
	if tx.records == nil && !tx.names[name] && !tx.Stale() && !tx.Links.Exists(name) {
		return nil, nil
	}
	return tx.Search(name)
}

// Search is Find for a name that the kernel has shown to be in use.
func (tx *Tx) Search(name string) (*store.Record, error) {
	if !kernel.IsName(name) {
		return nil, nil
	}
	if tx.records == nil || slices.Contains(tx.records.newer, name) {
		if r, err := store.Load(name); !store.Lost(err) {
			return r, err
		}
	}
	rs, err := tx.load()
	if err != nil {
		return nil, err
	}
	return rs.byName[name], nil
}

// Save writes r.
func (tx *Tx) Save(r *store.Record) error {
	if err := r.Save(); err != nil {
		return err
	}
	tx.names[r.Name] = true
	if tx.records != nil {
		tx.records.byName[r.Name] = r
		delete(tx.records.rebuilt, r.Name)
	}
	return nil
}

// Drop takes parts out of r, and deletes it when none is left.
func (tx *Tx) Drop(r *store.Record, parts config.Parts) error {
	r.Parts &^= parts
	if parts.Has(config.PartPorts) {
		r.Ports = nil
	}
	if r.Parts != 0 {
		// The rest of the chain's DEL will remove a record that a full disk keeps from shrinking.
		if err := tx.Save(r); !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT) {
			return err
		}
		return nil
	}
	if err := store.Remove(r.Name); err != nil {
		return err
	}
	delete(tx.names, r.Name)
	noteFreed(r)
	if tx.records != nil {
		delete(tx.records.byName, r.Name)
	}
	return nil
}

// VerifyRecords finds the records that are lost, and those that cannot be read.
func (tx *Tx) VerifyRecords() ([]drift.Fault, error) {
	all, err := tx.All()
	if err != nil {
		return nil, err
	}
	var faults []drift.Fault
	for _, r := range all {
		if tx.records.rebuilt[r.Name] {
			faults = append(faults, drift.Fault{
				Piece: drift.Record, Network: r.Network.Name, Minor: true, Text: "the record of " + r.String() + " is lost",
				Done: "rebuilt the record of " + r.String(), Mend: func() error { return tx.Save(r) },
			})
		}
	}
	for _, name := range tx.Newer() {
		_, err := store.Load(name)
		faults = append(faults, drift.Fault{Piece: drift.Record, Text: fmt.Sprint(err)})
	}
	return faults, nil
}
