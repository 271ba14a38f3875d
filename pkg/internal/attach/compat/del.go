package compat

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat/reference"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Del removes the parts of an attachment that the reference plugins made. r is its
// record, or nil. Its leases stay for the caller to free last.
//
// It reports true if the call was only about extra leases, and so is over.
func Del(h *inventory.Host, call inventory.Call, hints config.Hints, r *store.Record) (done bool, err error) {
	if r != nil && isExtra(call, r, hints.LeaseDir) {
		return releaseExtra(h, call.Key, hints.LeaseDir, r)
	}
	if r != nil && call.Role.Parts().Has(config.PartAddress) {
		if err := releaseLater(h, r); err != nil {
			return false, err
		}
	}
	parts := call.Role.Parts() & store.Networked
	if r != nil {
		parts &^= r.Parts
	}
	if parts == 0 || r == nil && h.Links.Exists(call.Key.Name()) {
		return false, nil
	}
	if parts.Has(config.PartLink) {
		parts = store.Networked // as with gangway's own, the link takes the rest with it
	}
	return false, detach(h, call, hints, parts)
}

// releaseExtra is DEL for extra leases that have no record. It reports false if the
// call is about r after all, whose network has been renamed.
func releaseExtra(h *inventory.Host, key kernel.Key, dir string, r *store.Record) (done bool, err error) {
	err = h.Update(func(tx *inventory.Tx) error {
		leased, err := inventory.LeasedTo(tx.Plan, key, dir)
		done = len(leased[dir]) > 0 || r.OwnsLink()
		return errors.Join(err, tx.Release(dir, key, leased[dir]))
	})
	return done, err
}

func detach(h *inventory.Host, call inventory.Call, hints config.Hints, parts config.Parts) error {
	plan, err := h.CurrentPlan()
	if err != nil {
		return err
	}
	if at := slices.IndexFunc(plan.Networks, func(n *store.Network) bool { return n.Name == hints.Network }); at >= 0 && hints.Bridge == "" {
		hints.Bridge = plan.Networks[at].Bridge
	}
	c, err := findContainer(h, plan, call, hints)
	if err != nil {
		return err
	}
	if parts.Has(config.PartLink) {
		if err := c.deleteLinks(h, hints.Network, call.Key); err != nil {
			return err
		}
	}
	if parts.Has(config.PartFirewall) {
		err = firewall.ReleaseAddresses(h.Ruleset, plan.Undo.Zoned, c.addresses)
	}
	return errors.Join(err, removeRules(h, parts, func(all []reference.Group, peers []link.Peer) []reference.Group {
		return c.rules(h, all, peers, call.Key, hints.Network)
	}))
}

// deleteLinks removes c's veth, and the bandwidth plugin's link, since that plugin
// is no longer in a migrated conflist.
func (c container) deleteLinks(h *inventory.Host, network string, key kernel.Key) error {
	if c.veth != nil {
		if err := h.DeleteLinks(c.veth.Attrs().Name); err != nil {
			return err
		}
	}
	if c.veth == nil && len(c.addresses) == 0 {
		return nil // the link has no interface in its name, and may be another attachment's
	}
	return h.DeleteLinks(reference.LimitLink(network, key.ContainerID))
}

// rules picks out c's own. Some name no container, and some no network, so those go
// by address: one of its own, or one that nobody has.
func (c container) rules(h *inventory.Host, all []reference.Group, peers []link.Peer, key kernel.Key, network string) []reference.Group {
	vacant := func(addr netip.Addr) bool {
		life, _ := lifeOf(h, reference.Group{Addr: addr}, peers, nil)
		return life == model.Dead
	}
	var own, accepts []reference.Group
	addresses := slices.Clone(c.addresses)
	for _, l := range all {
		switch {
		case l.Part == config.PartFirewall:
			accepts = append(accepts, l)
		case l.Link != "" && h.Links.Exists(l.Link):
		case l.Of(network, key), l.ContainerID == key.ContainerID && (slices.Contains(c.addresses, l.Addr) || vacant(l.Addr)):
			own = append(own, l)
			if l.Addr.IsValid() && vacant(l.Addr) {
				addresses = append(addresses, l.Addr)
			}
		}
	}
	return append(own, slices.DeleteFunc(accepts, func(l reference.Group) bool { return !slices.Contains(addresses, l.Addr) })...)
}

// GC removes the rules of a network's containers that hold no lease, as when
// another IPAM plugin served them. With no list it takes the dead.
func GC(h *inventory.Host, role config.Role, hints config.Hints) error {
	if !role.Parts().Has(store.Networked) {
		return nil
	}
	plan, err := h.CurrentPlan()
	if err != nil {
		return err
	}
	return removeRules(h, store.Networked, func(all []reference.Group, peers []link.Peer) []reference.Group {
		dead := func(l reference.Group) bool {
			life, _ := lifeOf(h, l, peers, plan.Networks)
			return life == model.Dead
		}
		var named, unnamed []reference.Group
		for _, l := range all {
			listed := slices.ContainsFunc(hints.Valid, func(v types.GCAttachment) bool {
				return l.ContainerID == v.ContainerID || l.Of(hints.Network, kernel.Key(v))
			})
			if l.Network == hints.Network && !listed && (hints.Valid != nil || dead(l)) {
				named = append(named, l)
			} else if l.Network == "" && !listed {
				unnamed = append(unnamed, l)
			}
		}
		return append(named, slices.DeleteFunc(unnamed, func(l reference.Group) bool {
			if l.Link != "" {
				return h.Links.Exists(l.Link)
			}
			return !slices.ContainsFunc(named, func(n reference.Group) bool { return n.Addr == l.Addr }) || !dead(l)
		})...)
	})
}
