package attach

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// claimNetwork works out the network as this request leaves it. If that is
// news, it checks that the host has room for it.
func (a *addition) claimNetwork() error {
	a.before, a.network = nil, &state.Network{Network: a.record.Network}
	if planned := a.plan.Find(a.record.Network); planned != nil {
		a.before, a.network = planned.Clone(), planned.Clone()
		a.network.Network = planned.Merge(a.request.Network)
	}
	n := a.network
	n.Retired, n.SpoofCheck = false, n.SpoofCheck || a.request.Interface.SpoofCheck
	if a.parts.Has(config.PartLink) {
		n.LeaseDir, n.Ranges = a.request.IPAM.LeaseDir, slices.Concat(a.request.IPAM.Ranges...)
		setSubnets(n, append(subnetsOf(a.request.IPAM.Ranges), subnetsOfAddresses(a.delegatedAddresses())...))
	} else if !n.Parts.Has(config.PartLink) {
		setSubnets(n, subnetsOfAddresses(a.record.Addresses))
	}
	if a.before != nil && sameJSON(n, a.before) {
		a.network = a.plan.Find(n.Network)
		return nil
	}
	a.changed = true
	if err := a.noteIsolation(); err != nil {
		return err
	}
	if err := firewall.Require(n); err != nil || !a.parts.Has(config.PartLink) {
		return err
	}
	if err := a.inspectBridge(); err != nil {
		return err
	}
	if err := a.refuseHeldGateway(); err != nil {
		return err
	}
	if err := a.displaceNetworks(); err != nil || a.call.Role != config.RoleGangway {
		return err
	}
	return a.refuseOverlap()
}

func sameJSON(a, b *state.Network) bool {
	x, _ := json.Marshal(a)
	y, _ := json.Marshal(b)
	return bytes.Equal(x, y)
}

func subnetsOf(sets []config.RangeSet) []state.Subnet {
	var subnets []state.Subnet
	for _, r := range slices.Concat(sets...) {
		subnets = append(subnets, state.Subnet{Prefix: r.Subnet, Gateway: r.Gateway})
	}
	return subnets
}

func subnetsOfAddresses(addresses []state.Address) []state.Subnet {
	var subnets []state.Subnet
	for _, a := range addresses {
		subnets = append(subnets, a.Subnet())
	}
	return subnets
}

// setSubnets makes current n's subnets, and retires the others. A subnet of one
// address is its container's alone, so it is retired from the start.
func setSubnets(n *state.Network, current []state.Subnet) {
	for _, s := range current {
		if !slices.ContainsFunc(n.Subnets, s.Is) {
			n.Subnets = append(n.Subnets, s)
		}
	}
	for i, s := range n.Subnets {
		n.Subnets[i].Retired = !slices.ContainsFunc(current, s.Is) || s.Prefix.IsSingleIP()
	}
}

// foreignPorts returns the links on a bridge that gangway did not put there.
func (h *Host) foreignPorts(name string) ([]netlink.Link, error) {
	bridge, err := h.links.Link(name)
	if bridge == nil {
		return nil, err
	}
	ports, err := h.links.Ports(bridge)
	return slices.DeleteFunc(ports, func(l netlink.Link) bool { return state.IsName(l.Attrs().Name) }), err
}

// uplinkOf returns a port by which a bridge may be the LAN, or nil.
func (h *Host) uplinkOf(bridge netlink.Link) (netlink.Link, error) {
	if link.Own(bridge) {
		return nil, nil
	}
	ports, err := h.links.Ports(bridge)
	if at := slices.IndexFunc(ports, func(l netlink.Link) bool { return l.Type() != "veth" }); at >= 0 {
		return ports[at], nil
	}
	return nil, err
}

// inspectBridge learns what an existing bridge already is.
func (a *addition) inspectBridge() error {
	n := a.network
	bridge, err := a.links.Link(n.Bridge)
	if bridge == nil {
		n.LAN = false
		for i, s := range n.Subnets {
			if a.before == nil {
				n.Subnets[i].Unused = s.Prefix.Addr()
			}
		}
		return err
	}
	if bridge.Type() != "bridge" {
		return cnierr.New(types.ErrInvalidNetworkConfig, "bridge %q: the host has a link of that name, of type %s; pick another name", n.Bridge, bridge.Type())
	}
	uplink, err := a.uplinkOf(bridge)
	if n.LAN = uplink != nil; n.LAN && !n.Link.Deliberate {
		return cnierr.New(types.ErrInvalidNetworkConfig, "bridge %q has the port %s, so it may be the LAN; write out isGateway, ipMasq and ingressPolicy, or pick another bridge",
			n.Bridge, uplink.Attrs().Name)
	}
	if err != nil || link.Own(bridge) {
		return err
	}
	have, err := a.links.Addresses(bridge.Attrs().Index)
	for i, s := range n.Subnets {
		if a.before == nil || !slices.ContainsFunc(a.before.Subnets, s.Is) {
			n.Subnets[i].Borrowed = slices.ContainsFunc(have, func(h link.Address) bool { return h.Prefix == s.GatewayAddress() })
		}
	}
	return err
}

// clash returns a subnet of other that n cannot have beside it. Networks may
// share a subnet only on one bridge, with ranges that keep apart.
func clash(n, other *state.Network) (netip.Prefix, bool) {
	if !other.Parts.Has(config.PartLink) {
		return netip.Prefix{}, false
	}
	for _, theirs := range other.Subnets {
		for _, ours := range n.Subnets {
			if ours.Retired || !ours.Prefix.Overlaps(theirs.Prefix) {
				continue
			}
			sameRange := slices.ContainsFunc(n.Ranges, func(r config.Range) bool {
				return n.LeaseDir != other.LeaseDir && (theirs.Retired || slices.ContainsFunc(other.Ranges, r.Overlaps))
			})
			if n.Bridge == other.Bridge && sameRange || n.Bridge != other.Bridge && n.Link.Gateway && other.Link.Gateway {
				return theirs.Prefix, true
			}
		}
	}
	return netip.Prefix{}, false
}

// displaceNetworks takes a subnet over from a network that no longer uses it,
// as when the network or its bridge was renamed.
func (a *addition) displaceNetworks() error {
	n := a.network
	for _, other := range a.plan.Networks {
		subnet, clashes := clash(n, other)
		if !clashes || other.Name == n.Name && other.Bridge == n.Bridge {
			continue
		}
		live, err := a.alive()
		if err != nil {
			return err
		}
		users := slices.DeleteFunc(live, func(r *state.Record) bool { return !usesPrefix(r, other, subnet) })
		if len(users) > 0 {
			err := cnierr.New(types.ErrInvalidNetworkConfig,
				"subnet %s belongs to network %s on bridge %s, which still has %d attached, such as %s; stop those, or pick another subnet",
				subnet, other.Name, other.Bridge, len(users), users[0])
			if !slices.ContainsFunc(users, func(r *state.Record) bool { return !a.mayBeGoing(r) }) {
				return passing{err}
			}
			return err
		}
		other.Retired = true
		for i, s := range other.Subnets {
			other.Subnets[i].Retired = s.Retired || s.Prefix == subnet
		}
		if _, err := a.repair(); slices.Contains(a.plan.Networks, other) && slices.Contains(other.Prefixes(subnet.Addr().Is6()), subnet) {
			return fmt.Errorf("take subnet %s over from network %s: %w", subnet, other.Name, err)
		}
		return errAgain
	}
	return nil
}

// refuseHeldGateway fails if the bridge would take a live container's address.
func (a *addition) refuseHeldGateway() error {
	if a.before == nil || !a.network.Link.Gateway {
		return nil
	}
	live, err := a.alive()
	for _, s := range a.network.Subnets {
		for _, r := range live {
			if !s.Retired && uses(r, a.network) && r.Holds(s.Gateway) {
				return cnierr.New(types.ErrInvalidNetworkConfig, "ipam gateway %s is the address of %s; stop it, or pick another gateway", s.Gateway, r)
			}
		}
	}
	return err
}

// refuseOverlap fails if the host already reaches one of the subnets by another link.
func (a *addition) refuseOverlap() error {
	n := a.network
	if !n.Link.Gateway {
		return nil
	}
	addresses, err := a.links.Addresses(0)
	if err != nil {
		return err
	}
	for _, s := range n.Subnets {
		for _, have := range addresses {
			if s.Retired || have.Prefix.IsSingleIP() || !have.Prefix.Overlaps(s.Prefix) {
				continue
			}
			if name := a.links.Name(have.Index); name != n.Bridge {
				remedy := "pick another subnet"
				if other, _ := a.links.Link(name); other != nil && other.Type() == "bridge" {
					remedy += fmt.Sprintf(", or set bridge to %q if that is this network's bridge", name)
				}
				return cnierr.New(types.ErrInvalidNetworkConfig, "ipam subnet %s overlaps %s on the host's link %s; %s", s.Prefix, have.Prefix, name, remedy)
			}
		}
	}
	return nil
}

// planNetwork writes the network down before anything is made for it.
func (a *addition) planNetwork() error {
	if a.plan.Find(a.network.Network) == a.network {
		return nil
	}
	a.plan.Put(a.network)
	a.network, a.planned = a.plan.Find(a.network.Network), true
	return a.unsettle()
}

// unplanNetwork puts the network back as it was. What is new in it is retired,
// and so goes unless another container has come to use it.
func (a *addition) unplanNetwork() error {
	n := a.plan.Find(a.network.Network)
	if n == nil {
		return nil
	}
	if a.before == nil {
		n.Retired = true
	} else {
		added := slices.DeleteFunc(n.Subnets, func(s state.Subnet) bool { return slices.ContainsFunc(a.before.Subnets, s.Is) })
		*n = *a.before.Clone()
		for _, s := range added {
			s.Retired = true
			n.Subnets = append(n.Subnets, s)
		}
	}
	return a.unsettle()
}

// takeOverBridge readies a bridge that another program made, such as the
// reference plugin's cni0, unless it is the LAN.
func (a *addition) takeOverBridge() error {
	n := a.network
	bridge, err := a.links.Link(n.Bridge)
	if bridge == nil || n.LAN || !n.Link.Gateway {
		return err
	}
	if !link.Own(bridge) {
		if err := a.links.PinMAC(bridge); err != nil {
			return err
		}
	}
	if !n.Link.ForceAddress {
		return nil
	}
	have, err := a.links.Addresses(bridge.Attrs().Index)
	if err != nil {
		return err
	}
	live, err := a.alive()
	if err != nil {
		return err
	}
	for _, addr := range have {
		used := slices.ContainsFunc(live, func(r *state.Record) bool {
			return slices.ContainsFunc(r.Addresses, func(held state.Address) bool { return addr.Prefix.Contains(held.Prefix.Addr()) })
		})
		if !used && addr.Prefix.Addr().IsGlobalUnicast() && !a.plansGateway(n.Bridge, addr.Prefix) {
			if err := a.links.RemoveAddress(bridge, addr.Prefix); err != nil {
				return err
			}
		}
	}
	return nil
}
