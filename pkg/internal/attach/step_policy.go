package attach

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/policies"
	"github.com/gangway-cni/gangway/pkg/internal/attach/ports"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// policyDrifted settles which reading of the files the hearing goes by. An invalid
// file is the claim's to refuse.
func policyDrifted(tx *inventory.Tx, d *draft) (bool, error) {
	d.policyFiles = d.policyFiles.Current(tx.Plan)
	return !d.policyFiles.InForce(tx.Plan) && d.policyFiles.Valid() || tx.Plan.Policy.Unfiltered, nil
}

func claimPolicy(tx *inventory.Tx, d *draft) ([]inventory.Conflict, error) {
	err := d.policyFiles.Claim(tx, d.record, d.change.Network)
	if d.parts.Has(config.PartLink) && tx.Plan.Policy.Active {
		d.change.Network.SpoofCheck = true
	}
	return nil, err
}

func applyPolicy(tx *inventory.Tx, d *draft) error {
	// A later plugin of a chain finds that an earlier one has done this.
	done := !d.parts.Has(config.PartLink) && d.previous != nil && d.previous.IsNetworked() && tx.Life(d.previous) == Alive
	if done || !d.record.IsNetworked() {
		return nil
	}
	n := d.change.Network.Clone()
	used := !d.addresses.Fresh || slices.ContainsFunc(d.record.Addresses, func(a store.Address) bool { return !n.Use(a.Prefix.Addr()) })
	return d.policyFiles.Apply(tx, d.record, d.previous, used)
}

func leavePolicy(tx *inventory.Tx, m removal) error {
	policies.Remove(tx, m.record, m.parts)
	if !tx.Plan.Policy.Active {
		return nil
	}
	// The record does not say that it had ipspoofchk, so withdrawPorts has left that.
	return ports.WithdrawIn(tx, m.record, m.parts&m.record.Parts&config.PartLink)
}

func ensureNetfilter(tx *inventory.Tx, d *draft) error {
	return policies.EnsureNetfilter(tx, d.change.Network)
}

func verifyNetfilter(tx *inventory.Tx, s subject) ([]drift.Fault, error) {
	return policies.VerifyNetfilter(tx, s.network)
}

// Policies returns what the policies in force make of attachments, by their
// names. It is empty on a host with no policy.
func (h *Host) Policies(attachments ...Attachment) (statuses map[string]policies.Status, err error) {
	var records []*store.Record
	for _, a := range attachments {
		records = append(records, a.Record)
	}
	err = h.inv.Read(func(tx *inventory.Tx) (err error) {
		statuses, err = policies.Statuses(tx, records)
		return err
	})
	return statuses, err
}
