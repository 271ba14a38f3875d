package attach

import (
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// A repair has two halves. repairInside mends gangway's own links, tables and state,
// in the transaction of whichever call finds the plan dirty. That leaves the host's
// firewalls due, and repairOutside mends those once the host's lock is let go.

// mostRounds bounds how often a half starts over because others wrote meanwhile.
const mostRounds = 3

// Repair mends the host for every live attachment, and removes what has no
// owner. It returns what it mended, and an error that names what it could not.
func (h *Host) Repair() (mended []drift.Fault, err error) {
	w := h.repair()
	w.log()
	return w.found, w.unmended()
}

// RepairUnlogged is Repair for a caller whose own output goes to the system's log.
func (h *Host) RepairUnlogged() (mended []drift.Fault, err error) {
	w := h.repair()
	w.count()
	return w.found, w.unmended()
}

func (h *Host) repair() *walk {
	w := &walk{ended: true}
	err := h.inv.Update(func(tx *inventory.Tx) error {
		w = repairInside(tx).after(w.found)
		return w.join(failure.isBusy) // so that Update waits for a lease folder, and comes again
	})
	if !store.IsBusy(err) {
		w.fail(step{}, "", err)
	}
	if !w.ended {
		w.add(catchUp(h.inv))
	}
	return w
}

// update is Update for a change that may leave the plan dirty, or the firewalls due.
// It ends with the repair.
func update(h *inventory.Host, f func(*inventory.Tx) error) error {
	repaired, ownWork, closes := false, false, false
	err := h.Update(func(tx *inventory.Tx) error {
		due := tx.Plan.FirewallsDue
		err := f(tx)
		closes = tx.Plan.FirewallsDue != due
		if err == nil && tx.Dirty() {
			w := repairInside(tx)
			w.log()
			repaired, ownWork = !w.ended, w.ownWork
		}
		return err
	})
	if repaired || closes {
		w := catchUp(h)
		w.ownWork = ownWork
		if !repaired {
			w.found = nil // f's own work, and no damage
		}
		w.log()
	}
	return err
}

func repairInside(tx *inventory.Tx) *walk {
	ownWork := tx.MadeDirty()
	_ = tx.MarkDirty() // with a full /run, mending is still better than not
	var mended []drift.Fault
	for round := 1; ; round++ {
		mark, markErr := tx.MarkRules()
		table := tx.Plan.TableHandle
		w := &walk{steps: steps(), mend: true, host: tx.Host, ownWork: ownWork}
		w.inside(tx)
		// A flush in the middle undoes the steps before it, and only some of the later ones notice.
		raced := markErr == nil && tx.ChangedSince(mark) && (!w.quiet() || table != tx.Plan.TableHandle)
		mended = w.after(mended).found
		if raced && round < mostRounds {
			continue
		}
		if markErr == nil && !w.ended {
			tx.TrustRules(mark)
		}
		// A lease folder that is busy has its own stamp, and holds up no other network.
		if !raced && w.join(func(f failure) bool { return !f.isBusy() }) == nil {
			tx.MarkClean()
		}
		return w
	}
}

// catchUp waits for the firewalls' lock, and does the outside half.
func catchUp(h *inventory.Host) *walk {
	lock, err := store.LockFirewalls()
	if err != nil {
		return &walk{failures: []failure{{err: err}}}
	}
	defer lock.Unlock()
	return repairOutside(h, "")
}

// repairOutside runs under the firewalls' lock. It tries again while what it has
// written may be out of date, or something fails that network depends on.
func repairOutside(h *inventory.Host, network string) *walk {
	var mended []drift.Fault
	for round, start := 1, time.Now(); ; round++ {
		w, again := &walk{steps: steps(), mend: true, host: h}, false
		plan, err := h.CurrentPlan()
		if err == nil {
			w.outside(h, plan)
			err = h.Update(func(tx *inventory.Tx) error {
				again = noteFirewalls(tx, plan, w)
				return nil
			})
		}
		w.fail(step{guards: true}, "", err)
		mended = w.after(mended).found
		again = again || err == nil && w.blocking(network) != nil && time.Since(start) < conflictWait
		if !again || round == mostRounds {
			return w
		}
	}
}

// noteFirewalls records what w made of an earlier plan, and reports whether the
// networks changed or the ruleset was flushed while it wrote.
func noteFirewalls(tx *inventory.Tx, earlier *store.Plan, w *walk) bool {
	tx.Plan.Zoned = earlier.Zoned
	if w.quiet() {
		tx.TrustFirewalls(earlier)
		return false
	}
	outdated := tx.Plan.FirewallsDue != earlier.FirewallsDue
	if flushed, _ := rulesDrifted(tx, nil); flushed {
		w.add(repairInside(tx))
		return true
	}
	return outdated
}

// Inspect returns every fault that Repair would meet, but for those of an attachment
// whose ADD or DEL is running. It changes nothing, and the faults' Mend only says
// that there is one: do not call it.
func (h *Host) Inspect() ([]drift.Fault, error) {
	w := &walk{steps: steps(), spareBusy: true}
	err := look(h.inv, w, func(*inventory.Tx) error { return nil })
	return w.found, err
}

// look takes both halves of a walk that changes nothing, after begin has readied it.
func look(h *inventory.Host, w *walk, begin func(*inventory.Tx) error) error {
	var plan *store.Plan
	err := h.Read(func(tx *inventory.Tx) error {
		if err := begin(tx); err != nil {
			return err
		}
		plan = tx.Plan
		w.inside(tx)
		return nil
	})
	if err != nil {
		return err
	}
	w.outside(h, plan)
	return w.failure()
}

// Changes is the pieces of the host that events have named.
type Changes struct {
	// Links is the bridges, their addresses and routes, and the sysctls.
	Links bool
	// Rules is gangway's tables, less their elements, and the host's firewalls.
	Rules bool
	// Attachments holds the names of those whose veth or elements changed.
	Attachments map[string]bool
}

// Drifted reports whether the changes call for a repair. It reads nothing else,
// and changes nothing.
func (h *Host) Drifted(changes Changes) (drifted bool, err error) {
	named := map[scope]bool{ofAttachment: true, ofNetwork: changes.Links, ofHost: changes.Rules}
	w := &walk{steps: slices.DeleteFunc(stepsOf(config.AllParts), func(s step) bool { return !named[s.scope] }), records: []*store.Record{}}
	err = look(h.inv, w, func(tx *inventory.Tx) error {
		for name := range changes.Attachments {
			// One that cannot be read has had its DEL.
			if r, err := store.Load(name); err == nil && tx.Life(r) == Alive {
				w.records = append(w.records, r)
			}
		}
		drifted = tx.Dirty()
		if changes.Rules && !drifted {
			handle, err := tx.NewTable()
			drifted = handle != 0 || err != nil
		}
		w.ended = drifted
		return nil
	})
	return drifted || len(w.found) > 0, err
}
