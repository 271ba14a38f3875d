package attach

import (
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Inspect returns every fault that Repair would meet, but for those of an attachment
// whose ADD or DEL is running. It changes nothing, and the faults' Mend only says
// that there is one: do not call it.
func (h *Host) Inspect() ([]drift.Fault, error) {
	d := &diff{host: h.inv}
	var want model.Host
	var plan *store.Plan
	err := h.inv.Read(func(tx *inventory.Tx) error {
		if !d.compareState(tx) {
			return d.failure()
		}
		state, facts, err := tx.StateOfAll()
		if err != nil {
			return err
		}
		repair := func() error { return errors.New("only a repair can mend this") }
		_, gone := model.Prune(state, facts)
		if edited, _ := tx.PoliciesEdited(); edited { // WholeState has read them
			gone = append(gone, drift.Fault{Piece: drift.Policy, Text: "the files in " + files.Dir + " are not the policies in force"})
		}
		for _, f := range gone {
			f.Mend = repair
			d.found = append(d.found, f)
		}
		want, plan = model.Render(state, facts), tx.Plan
		d.compareHost(tx, want, state, facts)
		return nil
	})
	if err != nil {
		return nil, err
	}
	d.compareOutside(want, plan, nil, firewall.Thorough)
	return slices.DeleteFunc(d.found, func(f drift.Fault) bool { return f.Attachment != "" && store.Busy(f.Attachment) }), d.failure()
}

// Changes is the pieces of the host that events have named.
type Changes struct {
	// Links is the bridges, their addresses and routes, and the sysctls.
	Links bool
	// Rules is gangway's tables, less their elements.
	Rules bool
	// Firewalls is iptables and firewalld. An ADD may have stamped them after only a quick look.
	Firewalls bool
	// Attachments holds the names of those whose veth or elements changed.
	Attachments map[string]bool
}

// Drifted reports whether a repair is due, by the stamp and by what events have named.
// It reads nothing else, and changes nothing.
func (h *Host) Drifted(changes Changes) (bool, error) {
	d, due := &diff{host: h.inv}, store.Nothing
	err := h.inv.Read(func(tx *inventory.Tx) error {
		if due = store.Everything; tx.Stale() {
			return nil
		}
		now, err := tx.Now()
		if edited, _ := tx.PoliciesEdited(); edited || err != nil { // Now has read them
			return err
		}
		due = tx.Plan.Stamp.Due(now)
		if changes.Rules && due == store.Rules && rulesDiffer(tx) {
			due = store.Everything
		}
		return d.compareNamed(tx, changes)
	})
	if err != nil || due == store.Everything || d.differs() {
		return err == nil, err
	}
	if changes.Firewalls {
		want, plan, err := renderRules(h.inv)
		if err != nil {
			return false, err
		}
		d.compareOutside(want, plan, nil, firewall.Thorough)
	}
	return d.differs(), nil
}

// compareNamed compares the links and the attachments that events have named.
func (d *diff) compareNamed(tx *inventory.Tx, changes Changes) error {
	var records []*store.Record
	for name := range changes.Attachments {
		// One that cannot be read has had its DEL.
		if r, err := store.Load(name); err == nil && r.IsNetworked() && tx.Life(r) == Alive {
			records = append(records, r)
		}
	}
	state, facts, err := tx.State(records...)
	if err != nil {
		return err
	}
	for _, r := range records {
		part := model.RenderPart(state, facts, r)
		d.compareParts(tx, []model.Part{part})
		difference, err := tx.Tables.DiffPart(nil, part.Tables(state.Policies))
		if len(difference.Missing) > 0 {
			difference.Faults = append(difference.Faults, drift.Fault{Mend: difference.Mend})
		}
		d.take(difference.Faults, err)
	}
	for _, planned := range state.Networks {
		if n := model.Describe(planned, facts); changes.Links {
			d.compareBridges(tx, []*kernel.Network{n})
			d.take(link.VerifyRouting(n), nil)
			if slices.Contains(tx.Plan.Undo.Loopback, n.HostLink()) {
				d.take(link.VerifyLoopback(n, n.HostLink()), nil)
			}
		}
	}
	return nil
}
