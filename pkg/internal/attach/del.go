package attach

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Del removes an attachment, or the role's part of it. It needs only the key:
// hints help where the record is lost, or another program attached the container.
func (h *Host) Del(call Call, hints config.Hints) error {
	lock, err := call.lock(hints.LeaseDir)
	if err != nil {
		return err
	}
	defer lock.Unlock()

	// The usual DEL starts on the veth without waiting for the host's lock.
	r, err := state.Load(call.name)
	if err == nil && call.isGuestOf(r, hints.LeaseDir) {
		if done, err := h.releaseGuest(call, hints, r); done || err != nil {
			return err
		}
	}
	if err == nil || state.Lost(err) {
		if err := h.removeForeign(call, hints, r); err != nil {
			return err
		}
	}
	if state.Lost(err) {
		err = h.writing(func() (err error) { r, err = h.recall(call, hints); return err })
	}
	if err != nil {
		return err
	}
	if r.Delegate == nil && r.LeaseDir == "" {
		r.Delegate = call.delegate(hints.Delegate)
	}
	if r.Delegate != nil && call.Path != "" {
		r.Delegate.Path = call.Path + ":" + r.Delegate.Path
	}
	return h.remove(r, call.Role.Parts())
}

// recall stands in for a record that is lost or never was. It rebuilds a live
// attachment's. Of a dead one it frees what can be found by the key alone.
func (h *Host) recall(call Call, hints config.Hints) (*state.Record, error) {
	r, err := h.find(call.name)
	if err != nil {
		return nil, err
	}
	if r != nil && h.lifeOf(r) == Alive {
		r.Key = call.Key
		return r, nil
	}
	if r != nil {
		h.plan.Settled = false // its elements are orphans now, which repair removes
	}
	r = blank(call.name)
	r.Key, r.Parts = call.Key, call.Role.Parts()
	if !r.Parts.Has(config.PartAddress) {
		return r, nil
	}
	leased, err := h.leasedTo(call.Key, hints)
	for dir, addresses := range leased {
		err = errors.Join(err, h.releaseIn(dir, addresses))
	}
	return r, err
}

// releaseIn frees addresses that leasedTo found.
func (h *Host) releaseIn(dir string, addresses []netip.Addr) (err error) {
	for _, addr := range addresses {
		err = errors.Join(err, h.leases[dir].Remove(addr))
	}
	return err
}

// remove undoes parts of r, and then forgets them. Without its address or its
// link the rest of an attachment is no use, so either takes all of it.
// The caller holds r's lock.
func (h *Host) remove(r *state.Record, parts config.Parts) error {
	if parts.Has(config.PartAddress | config.PartLink) {
		parts = config.AllParts
	}
	removal := func() error {
		if err := h.undo(r, parts); err != nil {
			return err
		}
		return h.writing(func() error { return h.forget(r, parts) })
	}
	if (parts & r.Parts).Has(config.PartLink) {
		return removal()
	}
	// This record looks alive until it is rewritten, so repair must not come between.
	return h.writing(removal)
}

// forget drops parts from the record, last of all, and tidies up after them.
func (h *Host) forget(r *state.Record, parts config.Parts) error {
	// Were the lock dropped after this, an audit would give the dead record its leases back.
	if parts.Has(config.PartAddress) && r.Delegate == nil {
		if err := h.releaseAddresses(r); err != nil {
			return err
		}
	}
	n := h.plan.Find(r.Network)
	leavesWork := r.SpoofCheck || slices.Contains(h.plan.Sharing, r.Name) ||
		n != nil && (n.Retired || slices.ContainsFunc(n.Subnets, func(s state.Subnet) bool { return s.Retired && usesSubnet(r, n, s) }))
	if leavesWork {
		_ = h.unsettle() // a DEL goes on with a full /run
	}
	// The rest of the chain will remove a record that a full disk keeps from shrinking.
	if err := h.dropParts(r, parts); err != nil && !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT) {
		return err
	}
	if !h.plan.Settled {
		h.repairQuietly()
	}
	return nil
}

// Detach removes the attachments of a container, alive or not, and returns
// them. id may be a prefix that fits one container, or an attachment's name.
func (h *Host) Detach(id string) ([]*state.Record, error) {
	view, err := h.View()
	if err != nil {
		return nil, err
	}
	matching := func(match func(*state.Record) bool) []Attachment {
		return slices.DeleteFunc(slices.Clone(view.Attachments), func(a Attachment) bool { return id == "" || !match(a.Record) })
	}
	found := matching(func(r *state.Record) bool { return r.ContainerID == id || r.Name == id })
	if len(found) == 0 {
		found = matching(func(r *state.Record) bool { return strings.HasPrefix(r.ContainerID, id) })
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("no attachment has the container ID %q; see `gangway ls`", id)
	}
	for _, a := range found {
		if a.ContainerID != found[0].ContainerID {
			return nil, fmt.Errorf("%q begins both %s and %s; give more of the ID", id, found[0].ContainerID, a.ContainerID)
		}
		if a.Life == Elsewhere && state.HasPlan(a.Origin) {
			return nil, errElsewhere(a.Record)
		}
	}
	var removed []*state.Record
	for _, a := range found {
		if err := h.removeUnchanged(a.Record, config.RoleGangway, ""); err != nil {
			return removed, err
		}
		removed = append(removed, a.Record)
	}
	return removed, nil
}

func errElsewhere(r *state.Record) error {
	return fmt.Errorf("%s was attached from another network namespace than this one; run gangway there", r)
}

// removeUnchanged removes a role's parts of a record that was read without its
// lock, unless an ADD has replaced it since. bridge is the network's, if known.
func (h *Host) removeUnchanged(r *state.Record, role config.Role, bridge string) error {
	lock, err := state.LockAttachment(r.Name)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	now, err := state.Load(r.Name)
	switch {
	case state.Lost(err):
		now = new(*r)
	case err != nil:
		return err
	case !now.Created.Equal(r.Created):
		return nil
	}
	if now.Adopted {
		if err := h.removeAdopted(now, role, bridge); err != nil {
			return err
		}
	}
	return h.remove(now, role.Parts())
}

// Purge removes the rules, bridges and state that gangway made. It refuses
// while a container that gangway attached is alive.
func (h *Host) Purge() error {
	return h.writing(func() error {
		live, err := h.alive()
		if err != nil {
			return err
		}
		attached := slices.DeleteFunc(slices.Clone(live), func(r *state.Record) bool { return r.Adopted && !r.Parts.Has(networked) })
		if len(attached) > 0 {
			return fmt.Errorf("%d still attached, such as %s; stop them first, or see `gangway ls`", len(attached), attached[0])
		}
		dirs := maps.Clone(h.plan.LeaseDirs)
		for _, r := range h.census.sorted() {
			if h.lifeOf(r) == Elsewhere && state.HasPlan(r.Origin) {
				return errElsewhere(r)
			}
			if r.LeaseDir != "" {
				dirs[r.LeaseDir] = r.Network.Name
			}
			if _, err := h.reclaim(r); err != nil {
				return err
			}
		}
		// Another plugin's containers keep their leases, and the gateway that they use.
		for _, n := range h.plan.Networks {
			for i, s := range n.Subnets {
				n.Subnets[i].Borrowed = s.Borrowed || slices.ContainsFunc(live, func(r *state.Record) bool { return usesSubnet(r, n, s) })
			}
			if err := h.removeNetwork(n); err != nil {
				return err
			}
		}
		if _, err := h.repair(); err != nil {
			return err
		}
		for dir := range dirs {
			leases, err := h.leasesIn(dir, false)
			if err == nil {
				err = leases.RemoveIfEmpty()
			}
			if err != nil {
				return err
			}
		}
		h.readOnly = true
		return state.Purge()
	})
}
