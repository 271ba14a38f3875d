package address

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// A network's leases know nothing of some addresses on its bridge.

// unleased is those addresses, as far as they lie in the network's ranges.
type unleased struct {
	// gateways are the old ones that live containers still use.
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

func (p *picker) findUnleased(all []*store.Record) (u unleased, err error) {
	n := p.Network
	if n == nil {
		return u, nil
	}
	for _, s := range n.Subnets {
		inUse := func(r *store.Record) bool { return r.InSubnet(n, s) && p.tx.Life(r) == inventory.Alive }
		if s.Retired && slices.ContainsFunc(all, inUse) {
			u.gateways = append(u.gateways, s.Gateway)
		}
	}
	if !p.tx.LeasesTrusted(p.Record.LeaseDir) {
		if u.others, err = p.tx.OthersAddresses(n.Bridge); err != nil {
			return u, err
		}
		u.others = slices.DeleteFunc(u.others, func(addr netip.Addr) bool { return p.leases.Taken(addr) || !n.InRanges(addr) })
	}
	if u.lan, err = p.lanAddresses(); err != nil || p.Request.Role != config.RoleGangway {
		return u, err
	}
	for _, holder := range neighbours(p.tx, p.Record, all) {
		for _, a := range holder.Addresses {
			if !n.InRanges(a.Prefix.Addr()) {
				continue
			}
			u.anyNeighbour = true
			if p.tx.Life(holder) == inventory.Alive {
				u.neighbours = append(u.neighbours, a.Prefix.Addr())
			}
		}
	}
	return u, nil
}

func (p *picker) lanAddresses() (addresses []netip.Addr, err error) {
	n := p.Network
	if bridge, err := p.tx.Links.Link(n.Bridge); bridge == nil || link.Own(bridge) {
		return nil, err
	}
	uses, err := p.tx.Links.Uses()
	for _, use := range uses {
		// A router that has a lease is a container, such as a VPN server.
		addr := use.Prefix.Addr()
		isContainer := use.Router && (!n.LAN || p.leases.Taken(addr))
		if use.Link == n.HostLink() && n.InRanges(addr) && !n.HasGateway(addr) && !isContainer {
			addresses = append(addresses, addr)
		}
	}
	return addresses, err
}

// neighbours returns the attachments on r's bridge that have another source of
// addresses: another network's, those from before dataDir or ipam.type changed or,
// under an IPAM plugin, all of them.
func neighbours(tx *inventory.Tx, r *store.Record, all []*store.Record) []*store.Record {
	return slices.DeleteFunc(slices.Clone(all), func(other *store.Record) bool {
		return other.Name == r.Name || !other.OwnsLink() || other.Network.Bridge != r.Network.Bridge ||
			r.LeaseDir != "" && other.LeaseDir == r.LeaseDir || tx.Life(other) == inventory.Elsewhere
	})
}

// claimFromNeighbours returns a conflict for each that has one of the addresses.
// Even a dead one must go, or its ports would lead to this container.
func claimFromNeighbours(tx *inventory.Tx, r *store.Record, addresses []store.Address) (conflicts []inventory.Conflict, err error) {
	all, err := tx.All()
	for _, holder := range neighbours(tx, r, all) {
		if at := slices.IndexFunc(addresses, func(a store.Address) bool { return holder.Holds(a.Prefix.Addr()) }); at >= 0 {
			conflicts = append(conflicts, heldBy(tx, holder, addresses[at].Prefix.Addr()))
		}
	}
	return conflicts, err
}

// distrustOtherLeases keeps the bridge's other networks from going by their leases
// alone, if r takes an address out of their ranges.
func distrustOtherLeases(tx *inventory.Tx, r *store.Record) {
	for _, n := range tx.Plan.Networks {
		takes := func(own store.Address) bool { return n.InRanges(own.Prefix.Addr()) }
		if n.Bridge == r.Network.Bridge && n.LeaseDir != r.LeaseDir && slices.ContainsFunc(r.Addresses, takes) {
			tx.DistrustLeases(n.LeaseDir)
		}
	}
}
