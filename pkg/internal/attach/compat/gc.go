package compat

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// FreesUnlisted reports whether a GC with no list removes r, which is not known to be
// dead. host-local takes no list for an empty one, as CRI-O means it. gangway spares
// what is provably alive: its own veth, or a link that has one of the addresses.
func FreesUnlisted(h *inventory.Host, role config.Role, r *store.Record, peers func() ([]link.Peer, error)) bool {
	if role != config.RoleHostLocal || r.OwnsLink() || h.Life(r) != model.Alive {
		return false
	}
	addrs := kernel.Addrs(r.Addresses)
	all, err := peers()
	if err != nil || slices.ContainsFunc(all, func(p link.Peer) bool { return slices.ContainsFunc(addrs, p.Holds) }) {
		return false
	}
	// A macvlan has no end on the host.
	sandbox, err := link.OpenSandbox(r.Sandbox.Path)
	if err != nil {
		return true
	}
	defer sandbox.Close()
	inside, err := sandbox.Addresses(0)
	return err == nil && !slices.ContainsFunc(inside, func(a link.Address) bool { return r.Holds(a.Prefix.Addr()) })
}
