package attach

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// walk is one pass over the host that reports faults, or mends them as it goes.
type walk struct {
	mend bool
	// found holds the faults reported or mended, and left those with no mend.
	found, left []drift.Fault
	errs        []error
}

func (w *walk) failed(err error) bool {
	if err != nil {
		w.errs = append(w.errs, err)
	}
	return err != nil
}

// handle takes what a verify returned, and reports whether all is now well.
func (w *walk) handle(faults []drift.Fault, err error) bool {
	if w.failed(err) {
		return false
	}
	if !w.mend {
		w.found = append(w.found, faults...)
		return true
	}
	var mendable []drift.Fault
	for _, f := range faults {
		if f.Mend == nil {
			w.left = append(w.left, f)
		} else {
			mendable = append(mendable, f)
		}
	}
	mended, err := drift.Mend(mendable)
	w.found = append(w.found, mended...)
	return !w.failed(err)
}

func (w *walk) failure() error { return errors.Join(w.errs...) }

// Inspect returns every fault that Repair would meet. It changes nothing, and
// the faults' Mend only says that there is one: do not call it.
func (h *Host) Inspect() ([]drift.Fault, error) {
	run := &walk{}
	err := h.reading(func() error { h.walkHost(run); return run.failure() })
	return run.found, err
}

// Repair mends the host for every live attachment, and removes what has no
// owner. It returns what it mended, and an error that names what it could not.
func (h *Host) Repair() (mended []drift.Fault, err error) {
	lockErr := h.writing(func() error { mended, err = h.repair(); return nil })
	if err = errors.Join(lockErr, err); err != nil {
		journal.Failure("repair: %v", err)
	}
	return mended, err
}

func (h *Host) repair() ([]drift.Fault, error) {
	run := &walk{mend: true}
	_ = h.unsettle() // with a full /run, mending is still better than not
	h.walkHost(run)
	h.plan.Settled = run.failure() == nil
	logMended(run.found)
	_, unmendable := drift.Mend(run.left)
	return run.found, errors.Join(run.failure(), unmendable)
}

// repairQuietly repairs on behalf of a request that does not depend on the outcome.
func (h *Host) repairQuietly() bool {
	_, err := h.repair()
	if err != nil {
		journal.Failure("repair: %v", err)
	}
	return err == nil
}

func logMended(mended []drift.Fault) {
	const shown = 5
	var texts []string
	for _, f := range mended[:min(shown, len(mended))] {
		texts = append(texts, f.Text)
	}
	if len(mended) > shown {
		texts = append(texts, fmt.Sprintf("and %d more", len(mended)-shown))
	}
	if len(mended) > 0 {
		journal.Notice("repaired: %s", strings.Join(texts, "; "))
	}
}

// walkHost goes through the steps of every live attachment in ADD's order, and
// through those that a network shares only once.
func (h *Host) walkHost(run *walk) {
	live, ok := h.walkState(run)
	if !ok {
		return
	}
	planned := func(visit func(*state.Record, *state.Network) ([]drift.Fault, error), parts config.Parts) {
		for _, r := range live {
			if n := h.plan.Find(r.Network); n != nil && r.Parts.Has(parts) {
				run.handle(visit(r, n))
			}
		}
	}
	for _, n := range h.plan.Networks {
		if n.Parts.Has(config.PartLink) {
			run.handle(h.verifyBridge(nil, n))
		}
	}
	planned(h.verifyVeth, config.PartLink)
	if _, err := h.reader.Generation(); err != nil && len(h.plan.Networks) == 0 {
		return // host-local alone needs no nf_tables
	}
	guarded := run.handle(h.verifyTables(nil, nil))
	run.handle(h.verifyFirewalls(nil, nil))
	if !guarded {
		return
	}
	run.handle(h.verifyOwners())
	if len(h.plan.Networks) > 0 {
		run.handle(h.verifyLeftovers(live...))
	}
	h.plan.Sharing = nil
	planned(h.verifyElements, config.PartLink|config.PartPorts)
	if run.mend {
		run.failed(ensure(h.verifyFlows()))
	}
	for _, n := range h.plan.Networks {
		run.handle(link.VerifyRouting(n), nil)
	}
	planned(h.verifyLoopback, config.PartPorts)
}

// walkState brings the records, the leases and the plan into agreement, and
// returns the live attachments.
func (h *Host) walkState(run *walk) ([]*state.Record, bool) {
	c, err := h.takeCensus()
	if run.failed(err) {
		return nil, false
	}
	for _, r := range c.rebuilt {
		if c.records[r.Name] == r {
			run.handle([]drift.Fault{{Piece: drift.Record, Network: r.Network.Name, Minor: true, Text: "the record of " + r.String() + " is lost", Mend: r.Save}}, nil)
		}
	}
	if run.mend {
		c.rebuilt = nil
	}
	for _, name := range c.newer {
		_, err := state.Load(name)
		run.handle([]drift.Fault{{Piece: drift.Record, Text: fmt.Sprint(err)}}, nil)
	}

	dirs := maps.Clone(h.plan.LeaseDirs)
	for _, r := range c.records {
		if r.LeaseDir != "" && h.lifeOf(r) == Alive {
			dirs[r.LeaseDir] = r.Network.Name
		}
	}
	for _, dir := range slices.Sorted(maps.Keys(dirs)) {
		h.auditLeases(run, dir, dirs[dir])
	}

	live, err := h.alive()
	if run.failed(err) {
		return nil, false
	}
	h.replan(live)
	run.handle(h.verifyWanted(live))
	if run.mend && len(c.newer) == 0 {
		run.failed(h.dropExtras(live))
	}
	return live, true
}

// recoverHost repairs the host if a quick look shows any need, and reports
// whether the bridge and rules of the planned networks are now known to be right.
func (h *Host) recoverHost(network config.Network) (bool, error) {
	suspect := !h.plan.Settled
	if network.Parts.Has(networked) {
		generation, err := h.reader.Generation()
		if err != nil {
			return false, err
		}
		suspect = suspect || h.bridgeDrifted(network) || h.rulesDrifted(generation)
	}
	return !suspect || h.repairQuietly(), nil
}

func (h *Host) bridgeDrifted(network config.Network) bool {
	n := h.plan.Find(network)
	if n == nil || !network.Parts.Has(config.PartLink) {
		return false
	}
	faults, err := h.links.VerifyBridge(n)
	return err != nil || len(faults) > 0
}

// rulesDrifted reads the rules only if someone else has changed nftables, or
// the legacy tables, since they were last found right.
func (h *Host) rulesDrifted(generation uint32) bool {
	legacy := firewall.LegacyShape()
	if generation == h.plan.Generation && legacy == h.plan.Legacy && h.plan.Writer == version.Version {
		return false
	}
	run := &walk{}
	h.walkRules(run)
	if len(run.found)+len(run.errs) > 0 {
		return true
	}
	h.plan.Generation, h.plan.Legacy, h.plan.Writer, h.commits = generation, legacy, version.Version, h.tables.Commits
	return false
}

// walkRules covers the rules that the networks share.
func (h *Host) walkRules(run *walk) {
	run.handle(h.verifyTables(nil, nil))
	run.handle(h.verifyFlows())
	run.handle(h.verifyFirewalls(nil, nil))
}
