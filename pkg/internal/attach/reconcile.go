package attach

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// A full diff has two halves. reconcile mends gangway's own state, links and tables,
// in the transaction of whichever call finds the stamp stale. That leaves the host's
// firewalls due, and diffOutside mends those once the host's lock is let go.

// mostRounds bounds how often a half starts over because others wrote meanwhile.
const mostRounds = 3

// Repaired is what a repair did.
type Repaired struct {
	// Mended is the damage that it put right.
	Mended []drift.Fault
	// Applied names the changed inputs that it took into force, which are no damage.
	Applied []string
}

// Repair mends the host for every live attachment, and removes what has no
// owner. Its error names what it could not mend.
func (h *Host) Repair() (Repaired, error) {
	d := h.repair()
	d.log()
	return Repaired{d.found, d.applied}, d.unmended()
}

// RepairUnlogged is Repair for the watcher, whose own output goes to the system's
// log. It writes nothing once a later release has.
func (h *Host) RepairUnlogged() (Repaired, error) {
	h.inv.Resident = true
	d := h.repair()
	d.count()
	return Repaired{d.found, d.applied}, d.unmended()
}

func (h *Host) repair() *diff {
	readInputs(h.inv)
	d := &diff{host: h.inv}
	err := h.inv.Update(func(tx *inventory.Tx) error {
		d = d.next()
		d.add(reconcile(tx))
		return d.join(func(f failure) bool { return store.IsBusy(f.err) }) // so that Update waits for a lease folder, and comes again
	})
	if !store.IsBusy(err) {
		d.require(nil, err)
	}
	if d.blocking("") == nil {
		d.add(diffOutside(h.inv, "", firewall.Thorough))
	}
	return d
}

// reconcile is the inside half of a full diff.
func reconcile(tx *inventory.Tx) *diff {
	tx.Plan.Stamp.Stale, tx.Plan.Stamp.Policies, tx.Mending = true, 0, true
	defer func() { tx.Mending = false }()
	_ = tx.SavePlan() // with a full /run, mending is still better than not

	d := &diff{host: tx.Host, mend: true}
	for round := 1; ; round++ {
		d.reconcileOnce(tx)
		// A flush in the middle undoes what was written before it.
		raced := tx.Disturbed() && (d.wrote || errors.Is(d.failure(), nat.ErrChanged))
		if raced && round < mostRounds {
			d = d.next()
			continue
		}
		// A lease folder that is busy has its own digest, and holds up no other network.
		tx.Plan.Stamp.Stale = raced || d.join(func(f failure) bool { return !store.IsBusy(f.err) }) != nil
		return d
	}
}

func (d *diff) reconcileOnce(tx *inventory.Tx) {
	if !d.compareState(tx) {
		return
	}
	d.take(nil, tx.TidyFolders())
	d.take(nil, tx.RecallLoopback())
	edited, err := tx.TakePolicyFiles()
	if edited {
		d.applied = append(d.applied, policyInputs(tx))
	}
	now, nowErr := tx.Now()
	state, facts, stateErr := tx.StateOfAll()
	if !d.require(nil, cmp.Or(err, nowErr, stateErr)) {
		return
	}
	d.expected = tx.Plan.Stamp.Expects(now)

	var gone []drift.Fault
	if state.Networks, gone = model.Prune(state, facts); !d.expected {
		d.found = append(d.found, gone...)
	}
	tx.Plan.Networks, now.Inputs = state.Networks, model.Digest(state, facts)
	tx.Stamp(now)

	want := model.Render(state, facts)
	noteGateways(tx, want, facts)
	if len(state.Newer) == 0 {
		d.take(nil, errors.Join(stopForwarding(want), closeLoopback(tx, want), removeOldGateways(tx, want)))
	}
	d.compareHost(tx, want, state, facts)
	if d.wrote {
		tx.ForgetLinks()
	}
}

func policyInputs(tx *inventory.Tx) string {
	if tx.Member() != nil {
		return "the policies of the cluster and of " + files.Dir
	}
	return "the policy files in " + files.Dir
}

// refresh has an ADD's transaction start from a host that is right, as far as the
// stamp and the network's own bridge show. It fails if n's containers may not start.
func refresh(tx *inventory.Tx, n config.Network) error {
	now, err := tx.Now()
	if err != nil {
		return err
	}
	networked, due := n.Parts.Has(store.Networked), tx.Plan.Stamp.Due(now)
	if edited, _ := tx.PoliciesEdited(); edited || bridgeDiffers(tx, n) { // Now has read the files
		due = store.Everything
	}
	switch {
	case due < store.Rules, due == store.Rules && !networked:
		return nil
	case due == store.Rules && !rulesDiffer(tx):
		tx.Stamp(now)
		return nil
	}
	if err := reconcile(tx).finish(n.Name); networked {
		return err
	}
	return nil
}

func bridgeDiffers(tx *inventory.Tx, settings config.Network) bool {
	n := store.Find(tx.Plan.Networks, settings)
	if n == nil || !settings.OwnsLinks() || tx.Stale() {
		return false
	}
	state, facts, err := tx.State()
	if err != nil {
		return true
	}
	faults, err := tx.Links.VerifyBridge(model.Describe(n, facts))
	if err == nil && state.Policies.Active() && facts.Links[n.Bridge].Unfiltered == "" {
		var more []drift.Fault
		more, err = tx.Links.VerifyNetfilter(n.Bridge, facts.KindOf(n) == kernel.LANBridge)
		faults = append(faults, more...)
	}
	return err != nil || slices.ContainsFunc(faults, func(f drift.Fault) bool { return !f.Minor || f.Mend != nil })
}

// update is Update for a change that may ask for a diff. It ends with that diff.
func update(h *inventory.Host, f func(*inventory.Tx) error) error {
	due := false
	err := h.Update(func(tx *inventory.Tx) error {
		before := tx.Plan.Stamp.FirewallsDue
		err := f(tx)
		due = tx.Plan.Stamp.FirewallsDue != before
		if err == nil && tx.Stale() {
			d := reconcile(tx)
			d.log()
			due = d.blocking("") == nil
		}
		return err
	})
	if due {
		diffOutside(h, "", firewall.Quick).log()
	}
	return err
}
