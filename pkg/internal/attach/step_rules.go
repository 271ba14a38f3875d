package attach

import (
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/network"
	"github.com/gangway-cni/gangway/pkg/internal/attach/ports"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// errNoRules ends a walk, with no fault, on a host that serves only host-local.
var errNoRules = errors.New("no nf_tables, and no need of it")

func verifyTables(tx *inventory.Tx, _ subject) ([]drift.Fault, error) {
	if len(tx.Plan.Networks) == 0 && !tx.HasNftables() {
		return nil, errNoRules
	}
	return tx.Tables.Verify(tx.Plan.Networks)
}

// rulesDrifted reads the tables only if someone else has changed nftables, or the
// legacy tables, since they were last found right.
func rulesDrifted(tx *inventory.Tx, _ *draft) (bool, error) {
	now, err := tx.MarkRules()
	if err != nil || tx.Dirty() || tx.RulesTrusted(now) {
		return false, err
	}
	if tablesDrifted(tx) {
		return true, nil
	}
	tx.TrustRules(now)
	return false, nil
}

// tablesDrifted reads the rules that all networks share.
func tablesDrifted(tx *inventory.Tx) bool {
	w := &walk{steps: in(stepsOf(store.Networked), ofHost)}
	w.inside(tx)
	handle, err := tx.NewTable()
	return !w.quiet() || handle != 0 || err != nil
}

func claimPorts(tx *inventory.Tx, d *draft) (conflicts []inventory.Conflict, err error) {
	d.ports, conflicts, err = ports.Claim(tx, d.request, d.record)
	return conflicts, err
}

func publishPorts(tx *inventory.Tx, d *draft) error { return d.ports.Publish(tx, d.record, d.parts) }

func withdrawPorts(h *inventory.Host, m removal) error { return ports.Withdraw(h, m.record, m.parts) }

func claimFromReference(tx *inventory.Tx, d *draft) ([]inventory.Conflict, error) {
	return d.compat.Claim(tx, d.record, d.change.Network)
}

func verifyReference(h *inventory.Host, plan *store.Plan, s subject) ([]drift.Fault, error) {
	return compat.Verify(h, plan, s.record)
}

func openAddresses(tx *inventory.Tx, d *draft) (err error) {
	d.opens, err = network.Open(tx, d.change.Network, d.record)
	return err
}

func closeAddresses(tx *inventory.Tx, m removal) error {
	network.Close(tx, m.record, m.parts)
	return nil
}

func verifyFirewalls(h *inventory.Host, plan *store.Plan, _ subject) ([]drift.Fault, error) {
	return firewall.Verify(h.Ruleset, plan, firewall.Thorough)
}

// finishRepair does what a repair, a changed network or a changed ruleset has left
// to do outside the lock. The ADD fails only for what keeps its own network closed.
func finishRepair(h *inventory.Host, d *draft) error {
	if d.plan.FirewallsDue == 0 {
		return nil
	}
	name := d.record.Network.Name
	lock, err := store.TryLockFirewalls()
	if store.IsBusy(err) { // its holder may be waiting for a slow program, on another network's behalf
		look := &walk{steps: slices.DeleteFunc(stepsOf(d.parts), func(s step) bool { return !s.guards })}
		look.outside(h, d.plan)
		if !look.concerns(name) {
			return nil
		}
		lock, err = store.LockFirewalls()
	}
	if err != nil {
		return err
	}
	defer lock.Unlock()
	w := repairOutside(h, name)
	if err := w.blocking(name); err != nil && d.parts.Has(firewallOrPorts) {
		drift.Log(w.found)
		return err
	}
	w.found = slices.DeleteFunc(w.found, func(f drift.Fault) bool {
		if f.Network == name || f.Network == "" {
			return d.change.Differs || d.opens
		}
		// Another network's ADD may be waiting for the lock, to do the same work.
		return slices.ContainsFunc(d.plan.Networks, func(n *store.Network) bool { return n.Name == f.Network && store.Busy(n.LastAdd) })
	})
	w.log()
	return nil
}
