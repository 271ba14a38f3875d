package attach

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/state"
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

// reclaim removes r if it is dead and no ADD or DEL of it is running, and
// reports whether it did. The caller holds the host's lock.
func (h *Host) reclaim(r *state.Record) (bool, error) {
	if h.lifeOf(r) != Dead {
		return false, nil
	}
	return h.discard(r, "whose network namespace is gone")
}

// discard is reclaim for a record that is known to be of no more use.
func (h *Host) discard(r *state.Record, why string) (bool, error) {
	lock, err := state.TryLockAttachment(r.Name)
	if lock == nil {
		return false, err
	}
	defer lock.Unlock()
	if err := h.remove(new(*r), config.AllParts); err != nil {
		return false, fmt.Errorf("reclaim %s: %w", r, err)
	}
	journal.Notice("reclaimed %s, %s", r, why)
	return true, nil
}

// evict makes holder give way if it is dead, or this ADD replaces it. If not,
// its error reads "<what> <holder>; <remedy>".
func (a *addition) evict(holder *state.Record, what, remedy string) error {
	done, err := a.reclaim(holder)
	if !done && err == nil && a.succeeds(holder) {
		if a.mayYetRun(holder) {
			return passing{a.heldBy(holder, what, remedy)}
		}
		done, err = a.discard(holder, "whose tasks have ended, for its replacement")
	}
	if done || err != nil {
		return cmp.Or(err, errAgain)
	}
	err = a.heldBy(holder, what, remedy)
	if _, known := errors.AsType[passing](err); !known && a.mayBeGoing(holder) {
		return passing{err}
	}
	return err
}

// heldBy explains a conflict with holder, which gangway will not remove unasked.
func (h *Host) heldBy(holder *state.Record, what, remedy string) error {
	detach := fmt.Sprintf("or run `gangway detach %s` if it has ended", cmp.Or(holder.ShortID(), holder.Name))
	switch {
	case !holder.Parts.Has(config.PartLink):
		return fmt.Errorf("%s %s; %s, %s", what, holder, remedy, detach)
	case holder.Sandbox.Path == "": // its record was rebuilt
		return passing{fmt.Errorf("%s %s; %s, %s", what, holder, remedy, detach)}
	case !sandboxMounted(holder):
		return passing{fmt.Errorf("%s %s, whose network namespace lingers; %s, %s", what, holder, remedy, detach)}
	default:
		return fmt.Errorf("%s %s; %s", what, holder, remedy)
	}
}

// mayBeGoing reports whether r's namespace is on its way out, or its ADD or DEL
// is running and may yet remove it.
func (h *Host) mayBeGoing(r *state.Record) bool {
	if r.Parts.Has(config.PartLink) && r.Origin == h.links.Origin && !sandboxMounted(r) {
		return true
	}
	lock, _ := state.TryLockAttachment(r.Name)
	if lock != nil {
		lock.Unlock()
	}
	return lock == nil
}

// sweep keeps dead records from piling up where nobody wants what they hold.
// It reads only the records that have no veth.
func (h *Host) sweep() {
	if h.plan.Adds++; h.plan.Adds%sweepEvery != 1 {
		return
	}
	names, err := state.Names()
	dead := &census{records: map[string]*state.Record{}}
	for _, name := range names {
		if h.links.Exists(name) {
			continue
		}
		if r, err := state.Load(name); errors.Is(err, state.ErrTorn) {
			dead.records[name] = blank(name)
		} else if err == nil && h.lifeOf(r) == Dead {
			dead.records[name] = r
		}
	}
	recent, returning := keepDead, keepReturning
	if time.Since(time.Unix(0, h.plan.Epoch)) > returnWindow {
		returning = 0
	}
	for _, r := range slices.Backward(dead.sorted()) {
		switch {
		case r.Epoch != h.plan.Epoch && returning > 0:
			returning--
		case recent > 0:
			recent--
		default:
			_, reclaimErr := h.reclaim(r)
			err = errors.Join(err, reclaimErr)
		}
	}
	if err != nil {
		journal.Failure("sweep dead records: %v", err)
	}
}

// Reclaim removes the dead attachments of a network, or of all if network is
// empty, and returns them. With dryRun it only returns them.
func (h *Host) Reclaim(network string, dryRun bool) ([]*state.Record, error) {
	var dead []*state.Record
	err := h.withLock(dryRun, func() error {
		if !dryRun && !h.plan.Settled {
			h.repairQuietly()
		}
		c, err := h.takeCensus()
		if err != nil {
			return err
		}
		for _, r := range c.sorted() {
			if network != "" && r.Network.Name != network {
				continue
			}
			done := h.lifeOf(r) == Dead
			if !dryRun {
				var reclaimErr error
				done, reclaimErr = h.reclaim(r)
				err = errors.Join(err, reclaimErr)
			}
			if done {
				dead = append(dead, r)
			}
		}
		return err
	})
	return dead, err
}

// GC removes the attachments of one network that are not in hints.Valid, or
// with no list, the dead ones.
func (h *Host) GC(call Call, hints config.Hints) error {
	var errs []error
	if hints.LeaseDir != "" {
		errs = append(errs, h.NoteLeases(hints.Network, hints.LeaseDir))
	}
	if hints.Valid == nil {
		_, err := h.Reclaim(hints.Network, false)
		errs = append(errs, err)
	}
	view, err := h.View()
	if err != nil {
		return errors.Join(append(errs, err)...)
	}
	kept := slices.Clone(hints.Valid)
	for _, a := range view.Attachments {
		listed := slices.ContainsFunc(hints.Valid, func(v types.GCAttachment) bool {
			return state.Key(v) == a.Key || state.Key(v).Name() == a.Name || v.ContainerID == a.ContainerID && a.IfName == ""
		})
		switch {
		case a.Network.Name != hints.Network || listed:
		case hints.Valid == nil || a.Life == Elsewhere && state.HasPlan(a.Origin):
			kept = append(kept, types.GCAttachment{ContainerID: a.ContainerID, IfName: a.IfName})
		case a.Parts.Has(call.Role.Parts()):
			err := h.removeUnchanged(a.Record, call.Role, hints.Bridge)
			if errs = append(errs, err); err == nil {
				journal.Notice("reclaimed %s, which the runtime no longer lists", a.Record)
			}
		}
	}
	errs = append(errs, h.collectLeftovers(call.Role, hints))
	if d := call.delegate(hints.Delegate); d != nil {
		errs = append(errs, delegateGC(d, kept))
	}
	return errors.Join(errs...)
}

// delegateGC always sends a list, since a plugin that gets none frees everything.
func delegateGC(d *state.Delegate, keep []types.GCAttachment) error {
	d, err := ipam.With(d, append([]types.GCAttachment{}, keep...), "cni.dev/valid-attachments", "cni.dev/attachments")
	if err == nil {
		_, err = ipam.Call(d, "GC", state.Key{}, "")
	}
	return err
}
