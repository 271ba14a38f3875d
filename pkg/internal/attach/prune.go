package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// uses reports whether r is on n. A lease that was adopted names no bridge.
func uses(r *state.Record, n *state.Network) bool {
	return r.Network.Name == n.Name && (r.Network.Bridge == n.Bridge || !r.Parts.Has(networked))
}

func usesPrefix(r *state.Record, n *state.Network, prefix netip.Prefix) bool {
	return uses(r, n) && slices.ContainsFunc(r.Addresses, func(a state.Address) bool { return prefix.Contains(a.Prefix.Addr()) })
}

// usesSubnet tells one gateway from another where r's record says which it has.
func usesSubnet(r *state.Record, n *state.Network, s state.Subnet) bool {
	if !r.Parts.Has(networked) {
		return usesPrefix(r, n, s.Prefix)
	}
	return uses(r, n) && slices.ContainsFunc(subnetsOfAddresses(r.Addresses), s.Is)
}

// replan puts back into the plan whatever a live attachment needs and it lacks,
// as after /run was emptied. The newest record of a network has its settings.
func (h *Host) replan(live []*state.Record) {
	for _, r := range slices.Backward(live) {
		if !r.Network.Parts.Has(networked) || !r.Parts.Has(networked) {
			continue
		}
		n := h.plan.Find(r.Network)
		newest := n == nil
		if newest {
			n = &state.Network{Network: r.Network, LeaseDir: r.LeaseDir}
			h.plan.Put(n)
		}
		n.Network = r.Network.Merge(n.Network)
		n.SpoofCheck, n.Loopback = n.SpoofCheck || r.SpoofCheck, n.Loopback || needsLoopback(r, n)
		for _, s := range subnetsOfAddresses(r.Addresses) {
			if !slices.ContainsFunc(n.Subnets, s.Is) {
				s.Retired = !newest
				n.Subnets = append(n.Subnets, s)
			}
		}
		if bridge, _ := h.links.Link(n.Bridge); newest && n.Bridge != "" && bridge != nil && !link.Own(bridge) {
			uplink, _ := h.uplinkOf(bridge)
			n.LAN = uplink != nil
			for i := range n.Subnets {
				n.Subnets[i].Borrowed = true // when unsure, never remove
			}
		}
	}
}

// verifyWanted finds the networks, subnets and bridges that nothing needs. An
// idle network is needed, so that its next ADD is a usual one.
func (h *Host) verifyWanted(live []*state.Record) ([]drift.Fault, error) {
	var faults []drift.Fault
	unwanted := func(piece drift.Piece, text string, mend func() error) {
		faults = append(faults, drift.Fault{Piece: piece, Minor: true, Text: text, Mend: mend})
	}
	for _, n := range h.plan.Networks {
		idle := len(h.census.newer) == 0 && !slices.ContainsFunc(live, func(r *state.Record) bool { return uses(r, n) })
		spent := len(n.Subnets) > 0 && !slices.ContainsFunc(n.Subnets, func(s state.Subnet) bool { return !s.Retired })
		if idle && (n.Retired || spent || n.Bridge != "" && !h.links.Exists(n.Bridge)) {
			unwanted(drift.Link, fmt.Sprintf("network %s is no longer in use", n.Name), func() error { return h.removeNetwork(n) })
			continue
		}
		for _, s := range n.Subnets {
			if s.Retired && len(h.census.newer) == 0 && !slices.ContainsFunc(live, func(r *state.Record) bool { return usesSubnet(r, n, s) }) {
				unwanted(drift.Address, fmt.Sprintf("the old subnet %s of network %s is no longer in use", s.Prefix, n.Name),
					func() error { return h.removeSubnet(n, s) })
			}
		}
	}
	links, err := h.links.Links()
	for _, bridge := range links {
		name, index := bridge.Attrs().Name, bridge.Attrs().Index
		if !link.Own(bridge) || slices.ContainsFunc(h.plan.Networks, func(n *state.Network) bool { return n.Bridge == name }) {
			continue
		}
		if !slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().MasterIndex == index }) {
			unwanted(drift.Link, fmt.Sprintf("bridge %s has no owner", name), func() error { return h.links.Delete(name) })
		}
	}
	return faults, err
}

// plansGateway reports whether any network has that address on a bridge.
func (h *Host) plansGateway(bridge string, gateway netip.Prefix) bool {
	return slices.ContainsFunc(h.plan.Networks, func(n *state.Network) bool {
		return n.Bridge == bridge && n.Link.Gateway &&
			slices.ContainsFunc(n.Subnets, func(s state.Subnet) bool { return s.GatewayAddress() == gateway })
	})
}

func (h *Host) removeSubnet(n *state.Network, s state.Subnet) error {
	before := n.Subnets
	n.Subnets = slices.DeleteFunc(slices.Clone(before), s.Is)
	if !n.Parts.Has(config.PartLink) || !n.Link.Gateway || s.Borrowed || !s.Gateway.IsValid() || h.plansGateway(n.Bridge, s.GatewayAddress()) {
		return nil
	}
	bridge, err := h.links.Link(n.Bridge)
	if bridge != nil && !h.othersUse(n.Bridge, s.Prefix) {
		err = h.links.RemoveAddress(bridge, s.GatewayAddress())
	}
	if err != nil {
		n.Subnets = before
	}
	return err
}

// othersUse reports whether another plugin's container on a bridge may have an
// address in subnet, as after a node went back to the reference plugins.
func (h *Host) othersUse(bridge string, subnet netip.Prefix) bool {
	held, err := h.foreignAddresses(bridge)
	return err != nil || slices.ContainsFunc(held, subnet.Contains)
}

// removeNetwork takes n out of the plan, and so its rules, after what they guard.
func (h *Host) removeNetwork(n *state.Network) error {
	shared := slices.ContainsFunc(h.plan.Networks, func(other *state.Network) bool { return other != n && other.Bridge == n.Bridge })
	err := h.closeLoopback(n)
	for _, s := range n.Subnets {
		err = errors.Join(err, h.removeSubnet(n, s))
	}
	if err != nil {
		return err
	}
	if n.Bridge != "" && !shared {
		if err := h.removeBridge(n.Bridge); err != nil {
			return err
		}
	}
	h.plan.Networks = slices.DeleteFunc(slices.Clone(h.plan.Networks), func(other *state.Network) bool { return other == n })
	return nil
}

// removeBridge deletes a bridge if gangway made it and nothing is on it.
func (h *Host) removeBridge(name string) error {
	bridge, err := h.links.Link(name)
	if bridge == nil || !link.Own(bridge) {
		return err
	}
	if ports, err := h.links.Ports(bridge); err != nil || len(ports) > 0 {
		return err
	}
	return h.links.Delete(name)
}

// closeLoopback turns route_localnet off, unless someone else on the bridge may need it.
func (h *Host) closeLoopback(n *state.Network) error {
	if !n.Loopback {
		return nil
	}
	n.Loopback = false
	if n.Bridge == "" || slices.ContainsFunc(h.plan.Networks, func(other *state.Network) bool { return other.Bridge == n.Bridge && other.Loopback }) {
		return nil
	}
	foreign, err := h.foreignPorts(n.Bridge)
	if err != nil || len(foreign) > 0 && (!n.LAN && n.Parts.Has(config.PartLink) || len(h.leftovers(config.PartPorts)) > 0) {
		return err
	}
	return link.CloseLoopback(n.Bridge)
}

// dropExtras stops paying for what no live attachment asks for any longer.
func (h *Host) dropExtras(live []*state.Record) error {
	var err error
	for _, n := range h.plan.Networks {
		n.SpoofCheck = slices.ContainsFunc(live, func(r *state.Record) bool { return uses(r, n) && r.SpoofCheck })
		if !slices.ContainsFunc(live, func(r *state.Record) bool { return uses(r, n) && needsLoopback(r, n) }) {
			err = errors.Join(err, h.closeLoopback(n))
		}
	}
	return err
}
