package attach

import (
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/ports"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// claimRecord completes the draft's record, and meets any that the key already has.
func claimRecord(tx *inventory.Tx, d *draft) (conflicts []inventory.Conflict, err error) {
	if d.reservation == nil {
		if d.previous, err = tx.Find(d.record.Name); err != nil {
			return nil, err
		}
	}
	var live *store.Record
	if d.previous != nil {
		if err := tx.RefuseElsewhere(d.previous); err != nil {
			return nil, err
		}
		if tx.Life(d.previous) == Alive {
			live = d.previous
		}
	}
	switch old := d.previous; {
	case !d.parts.Has(config.PartAddress):
		d.record, conflicts = d.compat.Follow(d.record, live)
	case live != nil && live.OwnsLink():
		conflicts, err = claimFromLiveVeth(tx, live)
	case old != nil && (old.Delegate != nil || old.LeaseDir != "" && old.LeaseDir != d.record.LeaseDir):
		// Its addresses came from elsewhere, and go back before the record is replaced.
		c := inventory.Unyielding(old, "the container's ID is held by", "DEL it first")
		c.Standing, c.Evict = inventory.Ended, func() error { return remove(tx.Host, removal{record: old, parts: config.AllParts}) }
		conflicts = append(conflicts, c)
	}
	d.record.Parts |= d.parts
	if d.parts.Has(config.PartPorts) {
		d.record.Ports = store.FoldPorts(d.request.Ports)
	}
	return conflicts, err
}

// claimFromLiveVeth refuses a second ADD, unless the first was killed.
func claimFromLiveVeth(tx *inventory.Tx, live *store.Record) ([]inventory.Conflict, error) {
	c := inventory.Unyielding(live, fmt.Sprintf("interface %s is already attached for", live.IfName), "DEL it first")
	c.Holder = live
	veth, err := tx.Links.Link(live.Name)
	if veth == nil || link.Unfinished(veth) {
		c.Standing, c.Evict = inventory.Ended, func() error { return tx.Links.Delete(live.Name) }
	}
	return []inventory.Conflict{c}, err
}

// writeRecord replaces the previous record, after what only that one describes.
func writeRecord(tx *inventory.Tx, d *draft) error {
	if old := d.previous; old != nil {
		stale, unused := config.AllParts, []store.Address(nil)
		if d.parts.Has(config.PartAddress) {
			unused = slices.DeleteFunc(slices.Clone(old.Addresses), func(a store.Address) bool { return d.record.Holds(a.Prefix.Addr()) })
		} else if tx.Life(old) == Alive {
			stale = d.parts // the record lives on, with another part
		}
		if err := ports.WithdrawIn(tx, old, stale); err != nil {
			return err
		}
		if err := address.Release(tx, old.LeaseDir, old.Key, unused); err != nil {
			return err
		}
	}
	if !d.awaitsGrant() {
		tx.Plan.Adds++
	}
	return tx.Save(d.record)
}

func dropRecord(tx *inventory.Tx, m removal) error {
	if m.resumed != nil {
		return tx.Save(m.resumed)
	}
	return tx.Drop(m.record, m.parts)
}
