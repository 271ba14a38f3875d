package attach

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/network"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func claimNetwork(tx *inventory.Tx, d *draft) (conflicts []inventory.Conflict, err error) {
	d.change, conflicts, err = network.Claim(tx, network.Want{
		Request: d.request, Record: d.record, Granted: d.grant.Addresses, AwaitsGrant: d.awaitsGrant(), IsolationChain: d.compat.IsolationChain,
	})
	return conflicts, err
}

func planNetwork(tx *inventory.Tx, d *draft) error { return d.change.Apply(tx) }

// leaveNetwork leaves the network set up, unless a failed ADD has changed it.
func leaveNetwork(tx *inventory.Tx, m removal) error {
	network.Leave(tx, m.record)
	m.change.Revert(tx)
	return nil
}

func bridgeDrifted(tx *inventory.Tx, d *draft) (bool, error) {
	n := tx.Plan.Find(d.request.Network)
	if n == nil {
		return false, nil
	}
	faults, err := tx.Links.VerifyBridge(n)
	return err != nil || slices.ContainsFunc(faults, func(f drift.Fault) bool { return !f.Minor || f.Mend != nil }), nil
}

func makeBridge(tx *inventory.Tx, d *draft) error {
	if !tx.Dirty() {
		return nil
	}
	// A network manager must hear of a bridge before it sees it.
	if err := drift.Ensure(network.VerifyManagers(tx)); err != nil {
		warn("%v", err)
	}
	if err := network.TakeOverBridge(tx, d.change.Network); err != nil {
		return err
	}
	if err := drift.Ensure(tx.Links.VerifyBridge(d.change.Network)); err != nil || !link.ReadOnly() {
		return err
	}
	return errors.Join(noteUnguarded(tx), ensureOrWarn(tx.Links.VerifyBridge(d.change.Network)))
}

// noteUnguarded has a rule stand in for each accept_ra that could not be turned off.
func noteUnguarded(tx *inventory.Tx) error {
	for _, n := range tx.Plan.Networks {
		n.Unguarded = link.Unguarded(n)
	}
	return nil
}

// ensureOrWarn is drift.Ensure that also names the minor faults that have no mend.
func ensureOrWarn(faults []drift.Fault, err error) error {
	for _, f := range faults {
		if f.Minor && f.Mend == nil {
			warn("%s", f.Text)
		}
	}
	return drift.Ensure(faults, err)
}

// warn tells of something that an ADD goes on without. Some runtimes discard stderr.
func warn(format string, args ...any) {
	journal.Notice(format, args...)
	fmt.Fprintln(os.Stderr, "gangway:", journal.OneLine(fmt.Sprintf(format, args...)))
}

func verifyBridge(tx *inventory.Tx, s subject) ([]drift.Fault, error) {
	return network.VerifyBridge(tx, s.network)
}

// openLoopback comes after the tables, since route_localnet must wait for its guard.
func openLoopback(tx *inventory.Tx, d *draft) error {
	n := d.change.Network
	if d.record.NeedsLoopback(n) {
		network.WantLoopback(tx.Plan, n)
	}
	return ensureOrWarn(append(network.VerifyLoopback(n), network.VerifyOwnLoopback(tx, d.record, n)...), nil)
}

func verifyLoopback(_ *inventory.Tx, s subject) ([]drift.Fault, error) {
	return network.VerifyLoopback(s.network), nil
}

func verifyOwnLoopback(tx *inventory.Tx, s subject) ([]drift.Fault, error) {
	return network.VerifyOwnLoopback(tx, s.record, s.network), nil
}

func startForwarding(h *inventory.Host, d *draft) error {
	return drift.Ensure(verifyForwarding(h, d.plan, subject{network: d.change.Network}))
}

func verifyForwarding(_ *inventory.Host, _ *store.Plan, s subject) ([]drift.Fault, error) {
	n := s.network.Clone()
	n.Loopback = false // which is set under the lock
	return link.VerifyRouting(n), nil
}
