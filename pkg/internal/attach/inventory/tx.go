package inventory

import (
	"errors"
	"fmt"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// Tx is one holding of the host's lock. No other program is run within it, and no
// other lock is awaited.
type Tx struct {
	*Host
	// Plan stays readable after the transaction, as it was at its end.
	Plan *store.Plan
	// Pending names an attachment that counts as alive, since its veth is about to be made.
	Pending string
	// Mending says that a full diff is being applied.
	Mending bool

	lock     *store.Lock
	readOnly bool
	// awaited is a lease folder's lock that an earlier try found busy.
	awaited *store.Lock

	// The caches. Each is read once, and then follows this transaction's own changes.
	names    store.Listing
	records  *records
	leases   map[string]*store.Leases
	links    map[string]model.Link
	policies *policies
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

// Peek is Read without the lock. It holds nobody up, and may see a call halfway.
func (h *Host) Peek(f func(*Tx) error) error { return h.run(&Tx{readOnly: true}, f) }

func (h *Host) lockHost() (*store.Lock, error) {
	start := time.Now()
	lock, err := store.LockHost()
	h.queued += time.Since(start)
	return lock, err
}

// Clock returns the time, less what h has spent in the queue for the host's lock. In a
// crowd of calls, one turn there can take longer to come than a call waits for anything else.
func (h *Host) Clock() time.Time { return time.Now().Add(-h.queued) }

func (h *Host) transact(tx *Tx, f func(*Tx) error) (err error) {
	if tx.lock, err = h.lockHost(); err != nil {
		return err
	}
	defer tx.lock.Unlock()
	return h.run(tx, f)
}

// DeleteLinks deletes links from outside a transaction, under the host's lock. Each deletion
// keeps every other question about links waiting in the kernel for tens of milliseconds.
// If many calls queued there, the holder of the host's lock would stand behind them all.
func (h *Host) DeleteLinks(names ...string) error {
	lock, err := h.lockHost()
	if err != nil {
		return err
	}
	defer lock.Unlock()
	for _, name := range names {
		err = errors.Join(err, h.Links.Delete(name))
	}
	return err
}

// CurrentPlan returns the plan, for work outside the lock.
func (h *Host) CurrentPlan() (plan *store.Plan, err error) {
	err = h.Read(func(tx *Tx) (err error) {
		if plan = tx.Plan; tx.Stale() {
			_, err = tx.load() // which puts back the networks that it has lost
		}
		return err
	})
	return plan, err
}

func (h *Host) run(tx *Tx, f func(*Tx) error) (err error) {
	defer tx.close()
	if tx.Plan, err = store.LoadPlan(h.Links.Origin); err != nil {
		return err
	}
	if stamp := tx.Plan.Stamp; h.Resident && stamp.NewerThan(version.Version) {
		return fmt.Errorf("gangway %s has changed this host, and this process is still %s; restart it", stamp.Release, version.Version)
	}
	if tx.names, err = store.Names(); err != nil {
		return err
	}
	tx.Host, tx.leases, tx.links = h, map[string]*store.Leases{}, map[string]model.Link{}
	tx.openStamp()

	err = f(tx)
	// What matters was saved before it was acted on, so a DEL can bear a full /run.
	if err := tx.SavePlan(); err != nil {
		journal.Failure("%v", err)
	}
	return err
}

func (tx *Tx) close() {
	for _, leases := range tx.leases {
		leases.Close()
	}
}

// SavePlan writes the plan. Call it before a change that a kill must not hide.
func (tx *Tx) SavePlan() error {
	if tx.readOnly || !tx.Exclusive() {
		return nil
	}
	plan := *tx.Plan
	plan.Stamp = tx.closedStamp()
	return plan.Save()
}

// Exclusive reports whether the lock has kept everyone else out so far. Deleting
// its file lets others in, and this transaction's plan is then thrown away.
func (tx *Tx) Exclusive() bool { return tx.lock.Intact() }

// Purge deletes all of gangway's own state.
func (tx *Tx) Purge() error {
	tx.readOnly = true
	return store.Purge()
}
