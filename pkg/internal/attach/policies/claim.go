package policies

import (
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func invalid(fault error) error {
	return cnierr.New(types.ErrInvalidNetworkConfig, "invalid policy file: %w", fault)
}

// Claim refuses r while a file is invalid, or if its policies could not be
// enforced. n is its network as the ADD would leave it, or nil.
func (reading Reading) Claim(tx *inventory.Tx, r *store.Record, n *store.Network) error {
	obstacle, err := netfilterObstacle(tx, n)
	if err != nil || reading.InForce(tx.Plan) && obstacle == "" && uncovered(r) == "" {
		return err
	}
	set, err := reading.parse()
	switch {
	case err != nil:
		return invalid(err)
	case !reading.InForce(tx.Plan):
		return fmt.Errorf("a policy file is being changed: %w", store.ErrChanged)
	case obstacle != "" && len(limiting(set, r)) > 0:
		return cnierr.New(types.ErrPluginNotAvailable, "%s is under a policy, and %s", r, obstacle)
	}
	return requireCoverage(set, r)
}

func requireCoverage(set *files.Set, r *store.Record) error {
	names, reason := limiting(set, r), uncovered(r)
	if len(names) == 0 || reason == "" {
		return nil
	}
	return cnierr.New(types.ErrInvalidNetworkConfig,
		"policy %q selects %s, and cannot be enforced because %s; narrow the policy's select, or use a network with a plain bridge of gangway's",
		names[0], r, reason)
}

// EnsureNetfilter has the traffic within n's bridge meet the policies, where gangway may.
func EnsureNetfilter(tx *inventory.Tx, n *store.Network) error {
	faults, err := netfilterFaults(tx, n)
	return drift.Ensure(slices.DeleteFunc(faults, func(f drift.Fault) bool { return f.Mend == nil }), err)
}

// Apply puts r under its policies, in place of previous, which may be nil. used
// says that one of its addresses may have had another owner.
func (reading Reading) Apply(tx *inventory.Tx, r, previous *store.Record, used bool) error {
	set, err := reading.parse()
	if err != nil {
		return invalid(err)
	}
	if len(set.Policies) == 0 {
		return nil
	}
	w := workload(set, r)
	var before []policy.Workload
	if previous != nil {
		before = append(before, workload(set, previous))
	}
	if err := enforcer(tx).Update(reading.program(), before, []policy.Workload{w}); err != nil {
		_ = tx.MarkDirty() // the repair that ends the rollback lets the next try succeed
		return fmt.Errorf("put %s under policy: %w", r, err)
	}
	// Policy judges only new flows.
	if used {
		return tx.Tables.ForgetAddresses(w.Addrs)
	}
	// Even an address that nobody has had may have some, laid there so that what
	// its first owner sends will pass for replies, whatever the policies of either end.
	return tx.Tables.ForgetFlowsTo(w.Addrs)
}

// Remove takes r out of the rules, if it is nothing to them without some parts.
// It never fails a DEL: what it cannot do is left to the repair that follows.
func Remove(tx *inventory.Tx, r *store.Record, parts config.Parts) {
	if !tx.Plan.Policy.Active || tx.Dirty() || !r.IsNetworked() || (r.Parts &^ parts).Has(store.Networked) {
		return
	}
	set := InForce(tx)
	if set == nil || tx.Plan.Policy.Unfiltered {
		_ = tx.MarkDirty()
		return
	}
	if err := enforcer(tx).Update(policy.Compile(model(set)), []policy.Workload{workload(set, r)}, nil); err != nil {
		journal.Notice("take %s out of policy: %v; repairing", r, err)
		_ = tx.MarkDirty()
	}
}
