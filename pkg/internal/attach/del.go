package attach

import (
	"errors"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Del removes an attachment, or the role's part of it. It needs only the key:
// hints help where the record is lost, or another program attached the container.
func (h *Host) Del(call Call, hints config.Hints) error {
	name, lock, err := compat.Lock(h.inv, call, hints.LeaseDir)
	if err != nil {
		return err
	}
	defer lock.Unlock()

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
	return detach(h.inv, r, call.Role.Parts(), giveBack)
}

// standIn returns a record for one that is lost or never was. It rebuilds a live
// attachment's. Of a dead one it frees what can be found by the key alone.
func standIn(tx *inventory.Tx, call Call, name string, hints config.Hints) (*store.Record, error) {
	r, err := tx.Find(name)
	if err != nil || r != nil && tx.Life(r) == Alive {
		return r, err
	}
	if r != nil {
		_ = tx.AskForDiff() // its elements have no owner now
	}
	r = store.Blank(name)
	r.Parts = call.Role.Parts()
	if !r.Parts.Has(config.PartAddress) {
		return r, nil
	}
	return r, tx.ReleaseByKey(call.Key, hints.LeaseDir)
}

// detach removes some parts of a record, whose lock the caller holds.
func detach(h *inventory.Host, r *store.Record, parts config.Parts, free release) error {
	return remove(h, r, parts, free, func(tx *inventory.Tx) error {
		if !takesAll(parts) {
			return tx.Drop(r, parts)
		}
		// Were the lock let go between these two, an audit would give the dead record its leases back.
		if err := tx.Release(r.LeaseDir, r.Key, r.Addresses); err != nil {
			return err
		}
		return tx.Drop(r, config.AllParts)
	})
}

// takesAll reports whether all of an attachment goes with some parts. Without its address or its link, the rest is no use.
func takesAll(parts config.Parts) bool { return parts.Has(config.PartAddress | config.PartLink) }

// remove takes away what is the attachment's alone, and then has forget change the state.
// It bears an attachment that was never finished, since a kill can come anywhere.
//
// The veth goes first: the kernel's slow work on it overlaps the rest, and an attachment
// that is killed halfway is a dead one, which others reclaim. The address goes only
// when nothing is left that leads to it.
func remove(h *inventory.Host, r *store.Record, parts config.Parts, free release, forget func(*inventory.Tx) error) error {
	if takesAll(parts) {
		parts = config.AllParts
		// The dhcp plugin tells its server over the link. Any other frees an address only once no link has it.
		if isDHCP(r.Delegate) {
			_, _ = ipam.CallWithin(unaskedWait, r.Delegate, "DEL", r.Key, mountedAt(h, r)) // it is asked again below, which reports a failure
		}
		if err := h.DeleteLinks(r.Name, link.IFBName(r.Name)); err != nil {
			return err
		}
	}
	var left leaving
	if (r.Parts & parts).Has(store.Networked) {
		if err := h.Update(func(tx *inventory.Tx) (err error) { left, err = leave(tx, r, parts); return err }); err != nil {
			return err
		}
	}
	// These take a walk of the conntrack table, another program, and a look at every record.
	if err := h.Tables.Forget(left.ports); err != nil {
		return err
	}
	if takesAll(parts) {
		if err := free(h, r); err != nil {
			return err
		}
	}
	left.needsDiff = left.needsDiff || len(left.ports) > 0 && store.Siblings(r) // its ports may pass to the container's other network

	return update(h, func(tx *inventory.Tx) error {
		// host-local does not take the key's lock, and may have served the key again.
		if now, err := store.Load(r.Name); err == nil && !now.Created.Equal(r.Created) && !now.IsNetworked() && tx.Life(now) == Alive {
			return nil
		}
		if left.needsDiff {
			_ = tx.AskForDiff() // a DEL goes on with a full /run
		}
		if left.opened {
			tx.AskForFirewalls()
		}
		return forget(tx)
	})
}

// leaving is what is left to do once an attachment is out of the tables.
type leaving struct {
	// ports are the elements that published it.
	ports []nat.Element
	// needsDiff says that more than its own part goes with it.
	needsDiff bool
	// opened says that the host's firewalls have an opening for it.
	opened bool
}

func leave(tx *inventory.Tx, r *store.Record, parts config.Parts) (left leaving, err error) {
	state, facts, err := tx.State(r)
	if err != nil {
		return left, err
	}
	left.needsDiff, left.opened = model.NeedsDiffToLeave(state, facts, r), len(model.RenderPart(state, facts, r).Opened) > 0
	if left.ports, err = withdraw(tx, r, parts); err != nil || tx.Life(r) != Alive {
		return left, err
	}
	// A repair would put the elements back for as long as the record has them.
	rest := *r
	return left, tx.Drop(&rest, parts&store.Networked)
}

// withdraw takes some parts of r out of the tables, and returns the elements of the
// ports among them. Where others have some of its keys, it asks for a full diff.
func withdraw(tx *inventory.Tx, r *store.Record, parts config.Parts) ([]nat.Element, error) {
	if here := r.Origin == tx.Links.Origin || tx.Life(r) == Alive; !here || !r.IsNetworked() {
		return nil, nil
	}
	state, facts, err := tx.State(r)
	if err != nil {
		return nil, err
	}
	part := model.RenderPart(state, facts, r)
	if !parts.Has(config.PartPorts) {
		part.Ports = nil
	}
	tables := part.PortTables()
	if !(r.Parts &^ parts).Has(store.Networked) {
		tables = part.Tables(state.Policies)
	}
	if err = tx.Tables.Remove(tables); errors.Is(err, nat.ErrChanged) {
		_ = tx.AskForDiff() // a DEL goes on with a full /run
		return part.Ports, nil
	}
	return part.Ports, err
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
	err = detach(h, r, role.Parts(), giveBackOrLog)
	return err == nil, err
}
