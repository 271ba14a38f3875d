package ports

import (
	"errors"
	"maps"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Withdraw deletes the elements of some parts of r, and then their flows.
func Withdraw(h *inventory.Host, r *store.Record, parts config.Parts) error {
	want := elementsOf(r, parts)
	if parts.Has(config.PartLink) {
		// The plan would say whether the bridge is shared, but reading it takes the lock.
		members, err := h.Tables.Holders(nat.MemberElements(r))
		if err != nil {
			return err
		}
		want = slices.AppendSeq(want, maps.Values(members))
	}
	if len(want) == 0 {
		return nil
	}
	if h.Life(r) == inventory.Alive {
		// A repair would put them back for as long as the record has them.
		return h.Update(func(tx *inventory.Tx) error {
			if err := WithdrawIn(tx, r, parts); err != nil {
				return err
			}
			return tx.Drop(r, config.PartPorts)
		})
	}
	if err := h.Update(func(tx *inventory.Tx) error { return deleteOwn(tx, r, want) }); err != nil {
		return err
	}
	return endFlows(h, r, want) // which walks the conntrack table, so the lock is let go first
}

// WithdrawIn is Withdraw within a transaction.
func WithdrawIn(tx *inventory.Tx, r *store.Record, parts config.Parts) error {
	want := plannedElements(tx.Plan, r, parts)
	if err := deleteOwn(tx, r, want); err != nil {
		return err
	}
	return endFlows(tx.Host, r, want)
}

// deleteOwn leaves the elements that a successor has by now.
func deleteOwn(tx *inventory.Tx, r *store.Record, want []nat.Element) (err error) {
	if len(want) > 0 && slices.Contains(tx.Plan.Sharing, r.Name) {
		_ = tx.MarkDirty() // the repair hands them to the container's other network
	}
	const tries = 3 // a flush or a reload may come between the look and the change
	for range tries {
		var held map[nat.Slot]nat.Element
		if held, err = tx.Tables.Holders(want); err != nil {
			return err
		}
		own := slices.DeleteFunc(slices.Clone(want), func(e nat.Element) bool { return held[e.Slot].Owner != r.Name })
		if err = tx.Tables.Change(own, nil, tx.Plan.Networks...); !errors.Is(err, nat.ErrChanged) {
			break
		}
	}
	return err
}

func endFlows(h *inventory.Host, r *store.Record, withdrawn []nat.Element) error {
	if r.Origin != h.Links.Origin {
		return nil
	}
	return h.Tables.Forget(withdrawn)
}
