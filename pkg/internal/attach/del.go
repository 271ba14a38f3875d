package attach

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/network"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// removal is some parts of an attachment that are to go.
type removal struct {
	record *store.Record
	parts  config.Parts
	// change is what a failed ADD made of its network. It is zero for a DEL.
	change network.Change
	// resumed is the record that a failed resumption leaves, with its leases.
	resumed *store.Record
}

// Del removes an attachment, or the role's part of it. It needs only the key:
// hints help where the record is lost, or another program attached the container.
func (h *Host) Del(call Call, hints config.Hints) error {
	name, lock, err := compat.Lock(h.inv, call, hints.LeaseDir)
	if err != nil {
		return err
	}
	defer lock.Unlock()

	// The usual DEL starts on the veth without waiting for the host's lock.
	r, err := store.Load(name)
	if err != nil && !store.Lost(err) {
		return err
	}
	if done, err := compat.Del(h.inv, call, hints, r); done || err != nil {
		return err
	}
	if r == nil {
		if err := h.inv.Update(func(tx *inventory.Tx) (err error) { r, err = standIn(tx, call, name, hints); return err }); err != nil {
			return err
		}
	}
	r.Key = call.Key // a rebuilt record may lack it
	// A rebuilt record has no sandbox, and its folder of leases may be a guess.
	if r.Delegate == nil && (r.LeaseDir == "" || r.Sandbox.Path == "") {
		r.Delegate = call.Delegate(hints.Delegate)
	}
	if r.Delegate != nil && call.Path != "" {
		r.Delegate.Path = call.Path + ":" + r.Delegate.Path
	}
	return remove(h.inv, removal{record: r, parts: call.Role.Parts()})
}

// standIn returns a record for one that is lost or never was. It rebuilds a live
// attachment's. Of a dead one it frees what can be found by the key alone.
func standIn(tx *inventory.Tx, call Call, name string, hints config.Hints) (*store.Record, error) {
	r, err := tx.Find(name)
	if err != nil || r != nil && tx.Life(r) == Alive {
		return r, err
	}
	if r != nil {
		_ = tx.MarkDirty() // its elements have no owner now, and repair removes them
	}
	r = inventory.Blank(name)
	r.Parts = call.Role.Parts()
	if !r.Parts.Has(config.PartAddress) {
		return r, nil
	}
	return r, address.ReleaseByKey(tx, call.Key, hints.LeaseDir)
}

// remove undoes some parts of a record, whose lock the caller holds.
func remove(h *inventory.Host, m removal) error { return undo(h, m, steps()) }

// undo walks some steps backwards, twice. Without its address or its link the rest of
// an attachment is no use, so either takes all of it.
func undo(h *inventory.Host, m removal, some []step) error {
	if m.parts.Has(config.PartAddress | config.PartLink) {
		m.parts = config.AllParts
	}
	some = slices.DeleteFunc(slices.Clone(some), func(s step) bool { return !m.parts.Has(s.parts) })
	for _, s := range slices.Backward(some) {
		if s.undo != nil {
			if err := s.undo(h, m); err != nil {
				return err
			}
		}
	}
	return update(h, func(tx *inventory.Tx) error {
		// host-local does not take the key's lock, and may have served the key again.
		if now, err := store.Load(m.record.Name); err == nil && !now.Created.Equal(m.record.Created) && !now.IsNetworked() && tx.Life(now) == Alive {
			return nil
		}
		for _, s := range slices.Backward(some) {
			if s.forget != nil {
				if err := s.forget(tx, m); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// reread returns a record that was read without its lock, which the caller now holds.
// It returns nil if the attachment has gone since, or an ADD has replaced it.
func reread(h *inventory.Host, r *store.Record) (*store.Record, error) {
	now, err := store.Load(r.Name)
	if store.Lost(err) {
		err = h.Read(func(tx *inventory.Tx) (err error) { now, err = tx.Search(r.Name); return err })
	} else if err == nil && !now.Created.Equal(r.Created) {
		return nil, nil
	}
	return now, err
}

// removeListed removes a role's parts of a record that was read without its lock, and
// reports whether it was still there to remove. bridge is the network's, if known.
func removeListed(h *inventory.Host, r *store.Record, role config.Role, bridge string) (bool, error) {
	lock, err := store.LockAttachment(r.Name)
	if err != nil {
		return false, err
	}
	defer lock.Unlock()
	if r, err = reread(h, r); r == nil {
		return false, err
	}
	if r.Adopted {
		if _, err := compat.Del(h, Call{Role: role, Key: r.Key}, config.Hints{Network: r.Network.Name, Bridge: bridge, LeaseDir: r.LeaseDir}, r); err != nil {
			return false, err
		}
	}
	err = remove(h, removal{record: r, parts: role.Parts()})
	return err == nil, err
}
