package attach

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
)

// diff collects how the host differs from what it should be. CHECK and doctor report
// that. A repair mends each fault as it is found.
type diff struct {
	host *inventory.Host
	mend bool
	// expected says that the inputs have changed, so that what is mended from here on is no damage.
	expected bool
	// applied says which inputs have been taken into force.
	applied []string

	// found holds the faults reported or the damage mended, and left those with no mend.
	found, left []drift.Fault
	// wrote says that anything was mended.
	wrote    bool
	failures []failure
}

// failure is a comparison or a mend that failed.
type failure struct {
	err error
	// network is empty where it concerns them all.
	network string
	// blocks says that going on would open something that should be closed.
	blocks bool
}

// take takes what a comparison returned.
func (d *diff) take(faults []drift.Fault, err error) { d.takeAll(faults, err, false) }

// require is take for what must be right before any container may start. It
// reports whether all of that is.
func (d *diff) require(faults []drift.Fault, err error) bool {
	before := len(d.failures)
	d.takeAll(faults, err, true)
	return !slices.ContainsFunc(d.failures[before:], func(f failure) bool { return f.blocks })
}

func (d *diff) takeAll(faults []drift.Fault, err error, blocks bool) {
	if err != nil {
		d.failures = append(d.failures, failure{err, "", blocks})
		return
	}
	for _, f := range faults {
		switch {
		case !d.mend:
			d.found = append(d.found, f)
		case f.Mend != nil:
			d.mendOne(f, blocks)
		case blocks && !f.Minor:
			d.failures = append(d.failures, failure{errors.New(f.Text), f.Network, true})
		default:
			d.left = append(d.left, f)
		}
	}
}

func (d *diff) mendOne(f drift.Fault, blocks bool) {
	if err := f.Mend(); err != nil {
		d.failures = append(d.failures, failure{fmt.Errorf("%s: %w", f.Text, err), f.Network, blocks && !f.Minor})
		return
	}
	if d.wrote = true; !d.expected {
		d.found = append(d.found, f)
	}
}

// next returns the diff of another round, which keeps what d has mended.
func (d *diff) next() *diff {
	return &diff{host: d.host, mend: true, applied: d.applied, found: d.found}
}

// add takes in the outcome of another diff.
func (d *diff) add(other *diff) {
	d.applied, d.found = append(d.applied, other.applied...), append(d.found, other.found...)
	d.left, d.failures = append(d.left, other.left...), append(d.failures, other.failures...)
}

// join makes one error of the failures that keep picks. A mend that several faults share fails once.
func (d *diff) join(keep func(failure) bool) error {
	var errs []error
	var last error
	for _, f := range d.failures {
		if keep(f) && (last == nil || !errors.Is(f.err, last)) {
			errs, last = append(errs, f.err), errors.Unwrap(f.err)
		}
	}
	return errors.Join(errs...)
}

// failure returns every failure.
func (d *diff) failure() error { return d.join(func(failure) bool { return true }) }

// blocking returns the failures that keep a network's containers from starting.
func (d *diff) blocking(network string) error {
	return d.join(func(f failure) bool { return f.blocks && (f.network == "" || f.network == network) })
}

// differs reports whether anything was found that has a mend, or could not be compared.
func (d *diff) differs() bool {
	return len(d.failures) > 0 || slices.ContainsFunc(d.found, func(f drift.Fault) bool { return f.Mend != nil })
}

// unmended returns an error that names whatever a repair left wrong.
func (d *diff) unmended() error {
	_, left := drift.Mend(d.left)
	return errors.Join(d.failure(), left)
}

// count is log for a caller that reports the repair itself.
func (d *diff) count() {
	if len(d.found) > 0 {
		d.host.CountRepair()
	}
	if d.unmended() != nil {
		journal.FailedRepair.Count()
	}
}

// log tells syslog of a repair, and counts it.
func (d *diff) log() {
	d.count()
	for _, text := range d.applied {
		journal.Notice("applied %s", text)
	}
	drift.Log(d.found)
	if err := d.unmended(); err != nil {
		journal.Failure("repair: %v", err)
	}
}

// finish logs a repair that an ADD has made on its way, and returns what keeps that ADD's network closed.
func (d *diff) finish(network string) error {
	d.log()
	return d.blocking(network)
}
