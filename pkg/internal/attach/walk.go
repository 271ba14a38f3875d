package attach

import (
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// walk is one pass over some steps that reports faults, or mends them as it goes.
// It has two halves: inside the host's lock, and then outside it.
type walk struct {
	steps []step
	mend  bool
	// records are the attachments to visit. If it is nil, they are all the live ones.
	records []*store.Record
	// one says that the walk is about records[0] alone, and its network.
	one bool
	// spareBusy leaves out an attachment whose ADD or DEL is running.
	spareBusy bool
	// host counts what a walk has mended.
	host *inventory.Host
	// ownWork says that the walk completes a change by this call, and so is not counted as a repair.
	ownWork bool

	// found holds the faults reported or mended, and left those with no mend.
	found, left []drift.Fault
	failures    []failure
	// ended says that a step that guards every network has failed.
	ended bool
}

// failure is a verify or a mend that failed.
type failure struct {
	err error
	// network is empty where it concerns them all.
	network string
	guards  bool
}

func (f failure) isBusy() bool { return store.IsBusy(f.err) }

func (w *walk) inside(tx *inventory.Tx) {
	if w.records == nil && slices.ContainsFunc(w.steps, func(s step) bool { return s.scope == ofAttachment }) {
		if _, err := tx.All(); err != nil { // which also completes the plan
			w.fail(step{guards: true}, "", err)
		}
	}
	for _, s := range w.steps {
		if s.verify != nil {
			for _, about := range w.subjects(s, tx.Plan, tx.Live) {
				faults, err := s.verify(tx, about)
				w.handle(s, about, faults, err)
			}
		}
		if s.tidy != nil && w.mend && !w.ended {
			w.fail(s, "", s.tidy(tx))
		}
	}
}

func (w *walk) outside(h *inventory.Host, plan *store.Plan) {
	for _, s := range w.steps {
		if s.verifyOutside != nil {
			for _, about := range w.subjects(s, plan, nil) {
				faults, err := s.verifyOutside(h, plan, about)
				w.handle(s, about, faults, err)
			}
		}
	}
}

// subjects returns what a step is to verify, less the networks whose guard has failed.
func (w *walk) subjects(s step, plan *store.Plan, live func() ([]*store.Record, error)) (all []subject) {
	switch {
	case w.ended:
	case w.one:
		all = append(all, subject{plan.Find(w.records[0].Network), w.records[0]})
	case s.scope == ofHost:
		return []subject{{}}
	case s.scope == ofNetwork:
		for _, n := range plan.Networks {
			if n.Parts.Has(s.parts) {
				all = append(all, subject{network: n})
			}
		}
	default:
		records := w.records
		if records == nil {
			records, _ = live() // inside has read them
		}
		for _, r := range records {
			if r.Parts.Has(s.parts) {
				all = append(all, subject{plan.Find(r.Network), r})
			}
		}
	}
	return slices.DeleteFunc(all, func(about subject) bool {
		if about.network == nil {
			return s.parts != config.PartAddress
		}
		return w.blocking(about.network.Name) != nil
	})
}

// handle takes what a verify returned.
func (w *walk) handle(s step, about subject, faults []drift.Fault, err error) {
	if s.scope == ofAttachment {
		for i := range faults {
			faults[i].Attachment = about.record.Name
		}
	}
	switch {
	case err == nil && len(faults) == 0:
	case errors.Is(err, errNoRules):
		w.ended = true
	case w.spareBusy && about.record != nil && store.Busy(about.record.Name):
	case err != nil && about.network != nil && s.scope != ofHost:
		w.fail(s, about.network.Name, err)
	case err != nil:
		w.fail(s, "", err)
	case w.mend:
		w.mendEach(s, faults)
	default:
		w.found = append(w.found, faults...)
	}
}

func (w *walk) mendEach(s step, faults []drift.Fault) {
	for _, f := range faults {
		switch {
		case f.Mend != nil:
			if err := f.Mend(); err != nil {
				w.fail(step{guards: s.guards && !f.Minor}, f.Network, &mendError{f.Text, err})
			} else {
				w.found = append(w.found, f)
			}
		case s.guards && !f.Minor:
			w.fail(s, f.Network, errors.New(f.Text))
		default:
			w.left = append(w.left, f)
		}
	}
}

// mendError is the failure of a mend, which several faults may share.
type mendError struct {
	text  string
	cause error
}

func (e *mendError) Error() string { return e.text + ": " + e.cause.Error() }
func (e *mendError) Unwrap() error { return e.cause }

func (w *walk) fail(s step, network string, err error) {
	if err != nil {
		w.failures = append(w.failures, failure{err, network, s.guards})
		w.ended = w.ended || s.guards && network == ""
	}
}

// after returns w, with what an earlier round mended put first.
func (w *walk) after(mended []drift.Fault) *walk {
	w.found = append(mended, w.found...)
	return w
}

// add takes in the outcome of another walk.
func (w *walk) add(other *walk) {
	w.found, w.left, w.failures = append(w.found, other.found...), append(w.left, other.left...), append(w.failures, other.failures...)
}

// join makes one error of the failures that keep picks. A shared mend fails once.
func (w *walk) join(keep func(failure) bool) error {
	var errs []error
	var last error
	for _, f := range w.failures {
		if keep(f) && (last == nil || !errors.Is(f.err, last)) {
			errs, last = append(errs, f.err), errors.Unwrap(f.err)
		}
	}
	return errors.Join(errs...)
}

// failure returns every failure.
func (w *walk) failure() error { return w.join(func(failure) bool { return true }) }

// blocking returns the failures of the steps that guard a network.
func (w *walk) blocking(network string) error {
	return w.join(func(f failure) bool { return f.guards && (f.network == "" || f.network == network) })
}

// concerns reports whether anything that was found is about a network.
func (w *walk) concerns(network string) bool {
	return w.blocking(network) != nil || slices.ContainsFunc(w.found, func(f drift.Fault) bool { return f.Network == "" || f.Network == network })
}

// quiet reports whether the walk found nothing to mend, and nothing failed.
func (w *walk) quiet() bool { return len(w.found)+len(w.failures) == 0 }

// unmended returns an error that names whatever a repair left wrong.
func (w *walk) unmended() error {
	_, left := drift.Mend(w.left)
	return errors.Join(w.failure(), left)
}

// count is log for a caller that reports the repair itself.
func (w *walk) count() {
	if len(w.found) > 0 && !w.ownWork {
		w.host.CountRepair()
	}
	if w.unmended() != nil {
		journal.FailedRepair.Count()
	}
}

// log tells syslog of a repair, and counts it.
func (w *walk) log() {
	w.count()
	drift.Log(w.found)
	if err := w.unmended(); err != nil {
		journal.Failure("repair: %v", err)
	}
}
