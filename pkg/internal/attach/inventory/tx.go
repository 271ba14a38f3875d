package inventory

import (
	"errors"
	"fmt"

	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Tx is one holding of the host's lock. No other program is run within it, and no
// other lock is awaited.
//
// The plan is dirty from before a change to the networks until a repair has run,
// so that the next call finishes what a killed one began.
type Tx struct {
	*Host
	// Plan stays readable after the transaction, as it was at its end.
	Plan *store.Plan

	lock      *store.Lock
	readOnly  bool
	extending bool
	// awaited is a lease folder's lock that an earlier try found busy.
	awaited *store.Lock

	// The caches. Each is read once, and then follows this transaction's own changes.
	names   store.Listing
	records *records
	leases  map[string]*ipam.Leases
	rules   Mark
}

// mostWaits bounds how many lease folders one Update waits for.
const mostWaits = 8

// Update runs f under the host's lock, and then saves the plan. If f fails on a
// lease folder that is busy, Update waits for that without the host's lock, and
// runs f again.
func (h *Host) Update(f func(*Tx) error) error {
	err := h.transact(&Tx{}, f)
	for range mostWaits {
		busy, ok := errors.AsType[*store.BusyError](err)
		if !ok {
			break
		}
		awaited, waitErr := store.LockFile(busy.Path)
		if waitErr != nil {
			return fmt.Errorf("open leases: %w", waitErr)
		}
		err = h.transact(&Tx{awaited: awaited}, f)
		awaited.Unlock()
	}
	return err
}

// Read is Update for an f that changes nothing.
func (h *Host) Read(f func(*Tx) error) error { return h.transact(&Tx{readOnly: true}, f) }

// CurrentPlan returns the plan, for work outside the lock.
func (h *Host) CurrentPlan() (plan *store.Plan, err error) {
	err = h.Read(func(tx *Tx) error {
		plan = tx.Plan
		return tx.CompletePlan()
	})
	return plan, err
}

// Peek is Read without the lock. It holds nobody up, and may see a call halfway.
func (h *Host) Peek(f func(*Tx) error) error { return h.run(&Tx{readOnly: true}, f) }

func (h *Host) transact(tx *Tx, f func(*Tx) error) (err error) {
	if tx.lock, err = store.LockHost(); err != nil {
		return err
	}
	defer tx.lock.Unlock()
	return h.run(tx, f)
}

func (h *Host) run(tx *Tx, f func(*Tx) error) (err error) {
	defer tx.close()
	if tx.Plan, err = store.LoadPlan(h.Links.Origin); err != nil {
		return err
	}
	if tx.names, err = store.Names(); err != nil {
		return err
	}
	tx.Host, tx.leases = h, map[string]*ipam.Leases{}
	tx.rules = Mark{tx.Plan.Generation, h.Tables.Commits, tx.Plan.Legacy}
	tx.Plan.Settled = tx.Plan.Settled && tx.Plan.Records == tx.names.Stamp()

	err = f(tx)
	// What matters was saved before it was acted on, so a DEL can bear a full /run.
	if err := tx.savePlan(); err != nil {
		journal.Failure("%v", err)
	}
	return err
}

func (tx *Tx) close() {
	for _, leases := range tx.leases {
		leases.Close()
	}
}

// savePlan stamps each cache as this transaction's own changes leave it. It does
// not look again, so a change by anyone else shows in the next transaction.
func (tx *Tx) savePlan() error {
	if tx.readOnly || !tx.Exclusive() {
		return nil
	}
	tx.Plan.Generation = tx.expectedGeneration()
	tx.Plan.Records = tx.names.Stamp()
	for dir, leases := range tx.leases {
		if tx.LeasesTrusted(dir) {
			tx.Plan.LeaseStamps[dir] = leases.Stamp()
		}
	}
	return tx.Plan.Save()
}

// Exclusive reports whether the lock has kept everyone else out so far. Deleting
// its file lets others in, and this transaction's plan is then thrown away.
func (tx *Tx) Exclusive() bool { return tx.lock.Intact() }

// ReadOnly reports whether the transaction came from Read.
func (tx *Tx) ReadOnly() bool { return tx.readOnly }

// Dirty reports whether the host needs a repair.
func (tx *Tx) Dirty() bool { return !tx.Plan.Settled }

// MadeDirty reports whether the plan is dirty because of this call's own changes.
func (tx *Tx) MadeDirty() bool { return tx.Dirty() && tx.madeDirty }

// MarkDirty saves the plan as dirty. Call it before changing what networks share.
func (tx *Tx) MarkDirty() error {
	tx.madeDirty = tx.madeDirty || !tx.Dirty()
	tx.Plan.Settled, tx.extending = false, false
	return tx.savePlan()
}

// BeginExtension is MarkDirty for a change that only adds to what the networks share,
// and so needs a repair only if it is cut short or someone else's comes between.
func (tx *Tx) BeginExtension() error {
	clean := !tx.Dirty()
	err := tx.MarkDirty()
	tx.extending = clean
	return err
}

// Extending reports whether an extension is all that makes the plan dirty.
func (tx *Tx) Extending() bool { return tx.extending }

// EndExtension makes the plan clean again, unless someone else has changed the rules meanwhile.
func (tx *Tx) EndExtension() {
	if !tx.Disturbed() {
		tx.TrustRules(tx.rules)
		tx.MarkClean()
	}
}

// MarkClean ends a repair that succeeded.
func (tx *Tx) MarkClean() { tx.Plan.Settled, tx.madeDirty = true, false }

// Purge deletes all of gangway's own state.
func (tx *Tx) Purge() error {
	tx.readOnly = true
	return store.Purge()
}

// Leases returns a folder of leases, which stays locked until the transaction
// ends. Return its error from Update's f to wait for one that is busy.
func (tx *Tx) Leases(dir string) (*ipam.Leases, error) {
	if leases := tx.leases[dir]; leases != nil {
		return leases, nil
	}
	leases, err := ipam.OpenLeases(dir, tx.awaited)
	if err != nil {
		return nil, err
	}
	tx.leases[dir] = leases
	if tx.Plan.LeaseStamps[dir] != leases.Stamp() {
		tx.DistrustLeases(dir)
	}
	return leases, nil
}

// LeasesTrusted reports whether an open folder's leases alone say which addresses are free.
func (tx *Tx) LeasesTrusted(dir string) bool {
	_, stamped := tx.Plan.LeaseStamps[dir]
	return stamped
}

// TrustLeases notes that an open folder's leases cover every address in use.
func (tx *Tx) TrustLeases(dir string) { tx.Plan.LeaseStamps[dir] = tx.leases[dir].Stamp() }

// DistrustLeases makes the next ADD compare a folder with the records.
func (tx *Tx) DistrustLeases(dir string) { delete(tx.Plan.LeaseStamps, dir) }
