package attach

import (
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Any plugin may call host-local, with the key of the attachment that it serves:
// a later one that wants an address of another network, or an IPAM plugin that
// gangway is itself waiting for. Such a guest's leases get a record of their own.

// guestName names the record of a key's leases in dir.
func guestName(key state.Key, dir string) string {
	return state.Key{ContainerID: key.ContainerID, IfName: key.IfName + "\x00" + dir}.Name()
}

// lock takes the lock of call's attachment, and settles which record call is about.
func (c *Call) lock(leaseDir string) (*state.Lock, error) {
	c.name = c.Key.Name()
	if c.Role != config.RoleHostLocal {
		return state.LockAttachment(c.name)
	}
	// Its caller may hold the key's lock. The host's covers all that it changes.
	guest := guestName(c.Key, leaseDir)
	lock, err := state.LockAttachment(guest)
	if _, loadErr := state.Load(guest); !state.Lost(loadErr) {
		c.name = guest
	}
	return lock, err
}

// isGuestOf reports whether a call about the leases in dir is not about r.
func (c Call) isGuestOf(r *state.Record, dir string) bool {
	return c.Role == config.RoleHostLocal && dir != "" && r.LeaseDir != dir
}

// keepApart gives a guest's ADD its own record, unless the key's is of an
// attachment that has ended.
func (a *addition) keepApart() {
	dir := a.request.IPAM.LeaseDir
	if a.call.Role != config.RoleHostLocal {
		return
	}
	if r, err := state.Load(a.call.name); err == nil && a.call.isGuestOf(r, dir) && (r.Delegate != nil || a.lifeOf(r) == Alive) {
		a.call.name = guestName(a.call.Key, dir)
	}
}

// cameAsGuest reports whether old has only leases, which the chain's result shows
// not to be the interface's. A guest that comes first cannot tell that it is one.
func (a *addition) cameAsGuest(old *state.Record) bool {
	if old.Parts != config.PartAddress || old.LeaseDir == "" {
		return false
	}
	result := state.Record{Addresses: ContainerAddresses(a.request.Prev, old.IfName)}
	return slices.ContainsFunc(old.Addresses, func(addr state.Address) bool { return !result.Holds(addr.Prefix.Addr()) })
}

// moveGuest gives r a guest's name. A kill halfway leaves leases with no record, which DEL finds.
func (h *Host) moveGuest(r *state.Record) error {
	guest := *r
	guest.Name = guestName(r.Key, r.LeaseDir)
	if err := h.dropParts(r, config.AllParts); err != nil {
		return err
	}
	return h.save(&guest)
}

// releaseGuest is DEL for a guest that has no record. It reports false if the
// call is about r after all, whose network has been renamed.
func (h *Host) releaseGuest(call Call, hints config.Hints, r *state.Record) (done bool, err error) {
	err = h.writing(func() error {
		leased, err := h.leasedTo(call.Key, hints)
		done = len(leased[hints.LeaseDir]) > 0 || r.Parts.Has(config.PartLink)
		return errors.Join(err, h.releaseIn(hints.LeaseDir, leased[hints.LeaseDir]))
	})
	return done, err
}
