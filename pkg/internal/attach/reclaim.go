package attach

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Dead records are kept for a while, so that an ID that returns gets its address back.
const (
	// sweepEvery is how many ADDs pass between two looks for dead records.
	sweepEvery = 32
	// keepDead is how many are kept, the newest.
	keepDead = 32
	// After a reboot all are dead at once, and return in any order. Up to
	// keepReturning of them are kept for returnWindow.
	keepReturning = 4096
	returnWindow  = time.Hour
)

// reclaim removes r if it is dead, and reports whether it did.
func reclaim(h *inventory.Host, r *store.Record) (bool, error) {
	return evict(h, r, Dead, "whose network namespace is gone")
}

// evict removes an attachment unasked, if it is still r and its life is as expected
// or over. It fails with a store.BusyError while r's own ADD or DEL is running.
func evict(h *inventory.Host, r *store.Record, expected Life, why string) (bool, error) {
	lock, err := store.TryLockAttachment(r.Name)
	if err != nil {
		return false, err
	}
	defer lock.Unlock()
	now, err := reread(h, r)
	if now == nil || h.Life(now) != expected && h.Life(now) != Dead {
		return false, err
	}
	if err := detach(h, now, config.AllParts, giveBackOrLog); err != nil {
		return false, fmt.Errorf("reclaim %s: %w", r, err)
	}
	journal.Reclaim.Count()
	journal.Notice("reclaimed %s, %s", r, why)
	return true, nil
}

// reclaimAll returns those of records that it reclaimed.
func reclaimAll(h *inventory.Host, records []*store.Record) (reclaimed []*store.Record, errs error) {
	for _, r := range records {
		done, err := reclaim(h, r)
		if done {
			reclaimed = append(reclaimed, r)
		}
		if !store.IsBusy(err) {
			errs = errors.Join(errs, err)
		}
	}
	return reclaimed, errs
}

// sweep keeps dead records from piling up where nobody wants what they hold. It
// follows an ADD on network, and reads only the records that have no veth.
func sweep(h *inventory.Host, plan *store.Plan, network string) {
	if plan.Adds%sweepEvery != 1 {
		return
	}
	names, err := store.Names()
	var dead []*store.Record
	for name := range names {
		if h.Links.Exists(name) {
			continue
		}
		if r, err := store.Load(name); errors.Is(err, store.ErrTorn) {
			dead = append(dead, store.Blank(name))
		} else if err == nil && h.Life(r) == Dead && !r.InDocker() {
			dead = append(dead, r)
		}
	}
	// Another network's slow IPAM plugin or held lease lock is no concern of this ADD's.
	for _, r := range surplus(dead, plan.Epoch, time.Now()) {
		if r.Network.Name == network || r.Delegate == nil && !leasesBusy(h, r) {
			_, reclaimErr := reclaimAll(h, []*store.Record{r})
			err = errors.Join(err, reclaimErr)
		}
	}
	if err != nil {
		journal.Failure("sweep dead records: %v", err)
	}
}

// leasesBusy reports whether another program holds the lock of r's leases.
func leasesBusy(h *inventory.Host, r *store.Record) bool {
	return r.LeaseDir != "" && store.IsBusy(h.Read(func(tx *inventory.Tx) error {
		_, err := tx.Leases(r.LeaseDir)
		return err
	}))
}

// surplus returns the dead records that are not worth keeping, under the plan of an epoch.
func surplus(dead []*store.Record, epoch int64, now time.Time) (old []*store.Record) {
	recent, returning := keepDead, keepReturning
	if now.Sub(time.Unix(0, epoch)) > returnWindow {
		returning = 0
	}
	for _, r := range slices.Backward(store.OldestFirst(slices.Values(dead))) {
		switch {
		case r.Epoch != epoch && returning > 0:
			returning--
		case recent > 0:
			recent--
		default:
			old = append(old, r)
		}
	}
	return old
}

// Reclaim removes the dead attachments of a network, or of all if network is
// empty, and returns them. With dryRun it only returns them. One that is waiting
// counts only if Docker no longer has it.
func (h *Host) Reclaim(network string, dryRun bool) (dead []*store.Record, err error) {
	if !dryRun {
		if err := update(h.inv, func(*inventory.Tx) error { return nil }); err != nil {
			return nil, err
		}
	}
	view, err := h.View()
	var waiting []*store.Record
	for _, a := range view.Attachments {
		switch {
		case a.Busy || network != "" && a.Network.Name != network:
		case a.Life == Dead:
			dead = append(dead, a.Record)
		case a.Life == Waiting:
			waiting = append(waiting, a.Record)
		}
	}
	dead = append(dead, nomad.GC(h.inv, waiting)...)
	if err != nil || dryRun {
		return dead, err
	}
	return reclaimAll(h.inv, dead)
}
