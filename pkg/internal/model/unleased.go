package model

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// unleased is the addresses on a network's bridge that its leases know nothing of,
// as far as they lie in its ranges or are asked for.
type unleased struct {
	// gateways are the old ones that containers may still use.
	gateways []netip.Addr
	// others belong to other plugins' containers that have lost their leases.
	// Nothing says whose they are, so they cannot be leased again.
	others []netip.Addr
	// lan are the host's own, and its routers', on a bridge that gangway did not make.
	lan []netip.Addr
	// neighbours belong to live attachments that got them from another source.
	neighbours []netip.Addr
	// anyNeighbour counts dead ones too.
	anyNeighbour bool
}

// none reports whether the usual ADD would miss nothing. It knows of gateways.
func (u unleased) none() bool { return len(u.others)+len(u.lan) == 0 && !u.anyNeighbour }

func (a *admission) findUnleased() (u unleased) {
	n, leases := a.Network, a.facts.Leases
	if n == nil {
		return u
	}
	wanted := func(addr netip.Addr) bool { return n.InRanges(addr) || slices.Contains(a.request.IPAM.Fixed, addr) }
	for _, s := range n.Subnets {
		if s.Retired {
			u.gateways = append(u.gateways, s.Gateway)
		}
	}
	u.others = slices.DeleteFunc(slices.Clone(a.facts.Others[n.Bridge]), func(addr netip.Addr) bool { return leases.taken(addr) || !wanted(addr) })

	kind := a.facts.KindOf(n)
	for _, use := range a.facts.Uses {
		addr := use.Prefix.Addr()
		if kind == kernel.OwnBridge || use.Link != n.HostLink() || !wanted(addr) || n.HasGateway(addr) {
			continue
		}
		// A router that has a lease is a container, such as a VPN server.
		if isContainer := use.Router && (kind != kernel.LANBridge || leases.taken(addr)); !isContainer {
			u.lan = append(u.lan, addr)
		}
	}

	if !a.request.strict() {
		return u
	}
	for _, holder := range a.neighbours() {
		held := slices.DeleteFunc(kernel.Addrs(holder.Addresses), func(addr netip.Addr) bool { return !wanted(addr) })
		u.anyNeighbour = u.anyNeighbour || len(held) > 0
		if a.facts.alive(holder) {
			u.neighbours = append(u.neighbours, held...)
		}
	}
	return u
}

// neighbours returns the attachments on the bridge that have another source of
// addresses: another network's, those from before dataDir or ipam.type changed or,
// under an IPAM plugin, all of them.
func (a *admission) neighbours() []*store.Record {
	r := a.Record
	return slices.DeleteFunc(slices.Clone(a.state.Records), func(other *store.Record) bool {
		sameSource := r.LeaseDir != "" && other.LeaseDir == r.LeaseDir
		onBridge := other.OwnsLink() && other.Network.Bridge == r.Network.Bridge && a.facts.Presence[other.Name].Life != Elsewhere
		return other.Name == r.Name || sameSource || !onBridge
	})
}
