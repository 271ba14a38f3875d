package model

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Restore returns networks with whatever live attachments need and they lack, as
// after /run was emptied. The newest record of a network has its settings.
func Restore(networks []*store.Network, live []*store.Record) []*store.Network {
	networks = clone(networks)
	for _, r := range slices.Backward(live) {
		settings := r.Network
		settings.Parts &= r.Parts // a plugin of the chain that failed, or had its DEL, needs nothing
		if !settings.Parts.Has(store.Networked) {
			continue
		}
		n := store.Find(networks, settings)
		planned := n != nil
		if !planned {
			n = &store.Network{Network: config.Network{Name: settings.Name, Bridge: settings.Bridge}, LeaseDir: r.LeaseDir}
			networks = append(networks, n)
		}
		n.Network = n.Merge(settings).Merge(n.Network)
		for _, s := range kernel.SubnetsOf(r.Addresses) {
			if !slices.ContainsFunc(n.Subnets, s.Is) {
				s.Retired = planned
				n.Subnets = append(n.Subnets, s)
			}
		}
	}
	return networks
}

func clone(networks []*store.Network) []*store.Network {
	clones := make([]*store.Network, len(networks))
	for i, n := range networks {
		clones[i] = n.Clone()
	}
	return clones
}

// Prune returns the networks of a whole state without what nothing needs any longer,
// and says what went. An idle network is needed, so that its next ADD is a usual one.
func Prune(s State, f Facts) (kept []*store.Network, gone []drift.Fault) {
	if len(s.Newer) > 0 {
		return s.Networks, nil
	}
	for _, n := range clone(s.Networks) {
		users := slices.DeleteFunc(f.Live(s.Records), func(r *store.Record) bool { return !r.On(n.Network) })
		if len(users) == 0 && obsolete(n, f) {
			gone = append(gone, drift.Fault{Piece: drift.Link, Minor: true, Text: fmt.Sprintf("network %s is no longer in use", n.Name), Done: "removed the unused network " + n.Name})
			continue
		}
		for _, old := range dropUnusedSubnets(n, users) {
			gone = append(gone, drift.Fault{
				Piece: drift.Address, Minor: true, Text: fmt.Sprintf("the old subnet %s of network %s is no longer in use", old.Prefix, n.Name),
				Done: fmt.Sprintf("removed the old subnet %s of network %s", old.Prefix, n.Name),
			})
		}
		// Once the containers from before a loss have gone, so have the plugins that have not come since.
		if !n.Lost.Has(config.PartLink) && !slices.ContainsFunc(users, func(r *store.Record) bool { return r.Network.Lost != 0 }) {
			n.Parts, n.Lost = n.Parts&^n.Lost, 0
			n.Network = config.Network{Name: n.Name, Bridge: n.Bridge}.Merge(n.Network)
		}
		if f.Links[n.Bridge].Type != "" {
			n.LAN = f.KindOf(n) == kernel.LANBridge
		}
		kept = append(kept, n)
	}
	return kept, gone
}

// obsolete reports whether a network goes with its last container.
func obsolete(n *store.Network, f Facts) bool {
	spent := len(n.Subnets) > 0 && !slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool { return !s.Retired })
	return n.Retired || spent || n.Bridge != "" && f.Links[n.Bridge].Type == ""
}

// dropUnusedSubnets takes out of n the retired subnets that none of live is in, and returns them.
func dropUnusedSubnets(n *store.Network, live []*store.Record) (dropped []kernel.Subnet) {
	n.Subnets = slices.DeleteFunc(n.Subnets, func(s kernel.Subnet) bool {
		unused := s.Retired && !slices.ContainsFunc(live, func(r *store.Record) bool { return r.InSubnet(n.Network, s) })
		if unused {
			dropped = append(dropped, s)
			delete(n.Unused, s.Prefix)
		}
		return unused
	})
	return dropped
}

// NeedsDiffToLeave reports whether r's going changes more than its own part.
func NeedsDiffToLeave(s State, f Facts, r *store.Record) bool {
	n := store.Find(s.Networks, r.Network)
	if n == nil {
		return false
	}
	old := slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool { return s.Retired && r.InSubnet(n.Network, s) })
	return old || n.Retired || n.Lost != 0 || s.Policies.Lost || f.Links[n.Bridge].Unfiltered != ""
}

// Describe returns n as the kernel's packages take it, less what its containers add.
func Describe(n *store.Network, f Facts) *kernel.Network {
	kind := f.KindOf(n)
	hasGateway := slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool {
		return slices.Contains(f.Links[n.HostLink()].Addresses, s.GatewayAddress())
	})
	var hosts []netip.Addr
	for _, own := range f.Links[n.HostLink()].Primary {
		if kind == kernel.LANBridge && slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool { return s.Prefix == own.Masked() }) {
			hosts = append(hosts, own.Addr())
		}
	}
	return &kernel.Network{
		Network: n.Network, Subnets: n.Subnets, Ranges: n.Ranges, Kind: kind,
		HostRoutes: n.Link.Gateway || hasGateway && n.OwnsLinks(),
		Unguarded:  n.OwnsLinks() && kind != kernel.LANBridge && f.Links[n.HostLink()].Unguarded,
		Spared:     n.Lost != 0 && f.Ruled[n.Name],
		Transit4:   f.Transit4, Transit6: f.Transit6, HostAddresses: hosts,
	}
}

// Digest changes whenever the inputs of the host's part do.
func Digest(s State, f Facts) string {
	inputs := []any{s.Policies.Digest}
	if m := s.Cluster.Member; m != nil {
		inputs = append(inputs, m.Ranges, m.Subnets, m.Addrs, m.DNS)
	}
	for _, n := range s.Networks {
		inputs = append(inputs, Describe(n, f), f.Links[n.Bridge].Unfiltered)
	}
	return store.Digest(inputs...)
}

// Unmanaged returns the links that network managers must leave alone: those that
// gangway has made or is about to, and the bridges that it took over from the reference.
//
// A bridge that is to hold no gateway is of use only with an uplink. So one that the
// conflist names is left to the manager, which may be about to set it up as the LAN.
func Unmanaged(networks []*store.Network, f Facts) (names []string) {
	for _, n := range networks {
		if !n.OwnsLinks() {
			continue
		}
		kind := f.KindOf(n)
		forContainers := n.Link.Gateway || isReferenceBridge(n.Bridge) || n.Bridge == config.DefaultBridge(n.Name)
		if kind == kernel.OwnBridge && forContainers || kind == kernel.ReferenceBridge && n.Link.Gateway {
			names = append(names, n.Bridge)
		}
		if vlan := f.Links[n.HostLink()]; n.HostLink() != n.Bridge && (vlan.Made || vlan.Type == "") {
			names = append(names, n.HostLink())
		}
	}
	return names
}
