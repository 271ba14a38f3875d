package attach

import (
	"cmp"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/ports"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

const (
	// The kernel usually removes a veth tens of milliseconds after its namespace
	// goes. One lingering socket can delay that by minutes, which is too long to wait.
	conflictWait = 3 * time.Second
	conflictPoll = 10 * time.Millisecond
	// evictFor bounds how long an ADD goes on evicting while others take what it frees.
	evictFor = 30 * time.Second
)

// settle hears every claim, and only then evicts, waits or refuses. It ends when a
// hearing finds nothing in the way, and has applied the steps.
func (a addition) settle(some []step) (*draft, error) {
	var waitingSince time.Time
	for start := time.Now(); ; {
		d, conflicts, err := a.attempt(some)
		if err != nil || len(conflicts) == 0 {
			return d, err
		}
		wait := conflictWait
		for i, c := range conflicts {
			if c.Standing != inventory.Ended {
				conflicts[i] = a.nomad.Meet(d.record, c)
			}
			wait = max(wait, conflicts[i].Wait)
		}
		standing, refusal := weigh(conflicts)
		if standing == inventory.Firm || time.Since(start) > evictFor {
			return d, refusal
		}
		if standing == inventory.Ended {
			cleared, err := evictAll(a.host, conflicts)
			if err != nil {
				return d, err
			}
			if cleared {
				continue
			}
		}
		if waitingSince.IsZero() {
			waitingSince = time.Now()
		} else if time.Since(waitingSince) > wait {
			return d, refusal
		}
		time.Sleep(conflictPoll)
	}
}

// weigh returns the firmest standing among some conflicts, and the refusal of the
// first that does not give way.
func weigh(conflicts []inventory.Conflict) (inventory.Standing, error) {
	firmest := slices.MaxFunc(conflicts, func(x, y inventory.Conflict) int { return cmp.Compare(x.Standing, y.Standing) })
	first := slices.IndexFunc(conflicts, func(c inventory.Conflict) bool { return c.Standing != inventory.Ended })
	return firmest.Standing, conflicts[max(first, 0)].Refusal
}

// evictAll reports false if a holder's own ADD or DEL came in between.
func evictAll(h *inventory.Host, conflicts []inventory.Conflict) (cleared bool, err error) {
	for _, c := range conflicts {
		switch {
		case c.Evict != nil:
			err = c.Evict()
		case c.Replaced:
			_, err = evict(h, c.Holder, Alive, "whose tasks have ended, for its replacement")
		default:
			_, err = reclaim(h, c.Holder)
		}
		if store.IsBusy(err) {
			return false, nil
		} else if err != nil {
			return false, err
		}
	}
	return true, nil
}

// attempt is one transaction: it mends the host if need be, hears the claims, and
// applies the steps if there is no conflict.
func (a addition) attempt(some []step) (d *draft, conflicts []inventory.Conflict, err error) {
	var applyErr error
	err = a.host.Update(func(tx *inventory.Tx) (err error) {
		d = a.newDraft(tx)
		if err := recoverHost(tx, d, some); err != nil {
			return err
		}
		if conflicts, err = hear(tx, d, some); err != nil || len(conflicts) > 0 {
			return err
		}
		// After a flush, the claims would have found every port free.
		if a.parts.Has(store.Networked) && tx.Disturbed() && tablesDrifted(tx) {
			return nat.ErrChanged
		}
		applyErr = apply(tx, d, some) // Update may run this function again, so it does not hear of that
		return nil
	})
	return d, conflicts, cmp.Or(err, applyErr)
}

// recoverHost repairs the host if a cheap look shows any need.
func recoverHost(tx *inventory.Tx, d *draft, some []step) error {
	drifted := tx.Dirty()
	for _, s := range some {
		if s.drifted == nil {
			continue
		}
		found, err := s.drifted(tx, d)
		if err != nil {
			return err
		}
		drifted = drifted || found
	}
	if drifted {
		w := repairInside(tx)
		w.log()
		if err := w.blocking(d.record.Network.Name); err != nil && d.parts.Has(store.Networked) {
			return err
		}
	}
	if d.record.Name == "" {
		return nil
	}
	return address.Prepare(tx, d.request, d.record)
}

// hear returns what is in the way of any claim. A claim that fails ends the hearing,
// as a conflict that is firm.
func hear(tx *inventory.Tx, d *draft, some []step) (all []inventory.Conflict, err error) {
	for _, s := range some {
		if s.claim == nil {
			continue
		}
		conflicts, err := s.claim(tx, d)
		all = append(all, conflicts...)
		if store.IsBusy(err) {
			return nil, err
		} else if err != nil {
			return append(all, inventory.Conflict{Standing: inventory.Firm, Refusal: err}), nil
		}
	}
	return all, nil
}

// apply takes the steps. If they have changed what is shared, a repair brings the
// other containers into line, and removes what is no longer used.
func apply(tx *inventory.Tx, d *draft, some []step) error {
	d.applied = true
	for _, s := range some {
		var err error
		if s.apply != nil {
			err = s.apply(tx, d)
		} else if s.verify != nil && s.scope != ofAttachment && tx.Dirty() {
			err = drift.Ensure(s.verify(tx, subject{network: d.change.Network}))
		}
		if err != nil {
			return err
		}
	}
	if !tx.Exclusive() {
		return store.ErrChanged
	}
	if tx.Extending() {
		if err := ports.ResumeFlows(tx); err != nil {
			return err
		}
		tx.EndExtension()
	}
	if tx.Dirty() {
		repairInside(tx).log()
	}
	return nil
}
