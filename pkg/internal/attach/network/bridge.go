package network

import (
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// inspectBridge learns what an existing bridge already is.
func (c *Change) inspectBridge(tx *inventory.Tx) error {
	n := c.Network
	if err := c.refuseAbsentSNAT(tx); err != nil {
		return err
	}
	bridge, err := tx.Links.Link(n.Bridge)
	if c.before == nil { // verifyShared sees to a network that may have containers
		n.Shared = bridge != nil && !link.Own(bridge)
	}
	if bridge == nil {
		n.LAN = false
		for i, s := range n.Subnets {
			if c.before == nil {
				n.Subnets[i].Unused = s.Prefix.Addr()
			}
		}
		return err
	}
	if bridge.Type() != "bridge" {
		return cnierr.New(types.ErrInvalidNetworkConfig, "bridge %q: the host has a link of that name, of type %s; pick another name", n.Bridge, bridge.Type())
	}
	uplink, err := tx.Uplink(bridge)
	n.LAN = uplink != nil
	if n.LAN && !n.Link.Deliberate {
		return cnierr.New(types.ErrInvalidNetworkConfig, "bridge %q has the port %s, so it may be the LAN; write out isGateway, ipMasq and ingressPolicy, or pick another bridge",
			n.Bridge, uplink.Attrs().Name)
	}
	if err != nil {
		return err
	}
	routed, err := tx.Links.Link(n.HostLink())
	if routed == nil || link.Made(routed) {
		return err
	}
	have, err := tx.Links.Addresses(routed.Attrs().Index)
	for i, s := range n.Subnets {
		if c.before == nil || !slices.ContainsFunc(c.before.Subnets, s.Is) {
			n.Subnets[i].Borrowed = slices.ContainsFunc(have, func(h link.Address) bool { return h.Prefix == s.GatewayAddress() })
		}
	}
	return err
}

// VerifyBridge checks n's bridge, its gateways and their routes.
func VerifyBridge(tx *inventory.Tx, n *store.Network) ([]drift.Fault, error) {
	faults, err := tx.Links.VerifyBridge(n)
	if err != nil {
		return nil, err
	}
	shared, err := verifyShared(tx, n)
	if err != nil {
		return nil, err
	}
	routes, err := tx.Links.VerifySubnetRoutes(n)
	return slices.Concat(faults, shared, routes), err
}

// TakeOverBridge readies a bridge that another program made, such as the
// reference plugin's cni0, unless it is the LAN.
func TakeOverBridge(tx *inventory.Tx, n *store.Network) error {
	bridge, err := tx.Links.Link(n.Bridge)
	if bridge == nil || n.LAN || !n.Link.Gateway {
		return err
	}
	if !link.Own(bridge) {
		if err := tx.Links.PinMAC(bridge); err != nil {
			return err
		}
	}
	routed, err := tx.Links.Link(n.HostLink())
	if routed == nil || !n.Link.ForceAddress {
		return err
	}
	have, err := tx.Links.Addresses(routed.Attrs().Index)
	if err != nil {
		return err
	}
	live, err := tx.Live()
	if err != nil {
		return err
	}
	for _, addr := range have {
		used := slices.ContainsFunc(live, func(r *store.Record) bool {
			return slices.ContainsFunc(r.Addresses, func(held store.Address) bool { return addr.Prefix.Contains(held.Prefix.Addr()) })
		})
		if !used && addr.Prefix.Addr().IsGlobalUnicast() && !plansGateway(tx.Plan, n.HostLink(), addr.Prefix) {
			if err := tx.Links.RemoveAddress(routed, addr.Prefix); err != nil {
				return err
			}
		}
	}
	return nil
}

// plansGateway reports whether any network has that address on a link.
func plansGateway(plan *store.Plan, hostLink string, gateway netip.Prefix) bool {
	return slices.ContainsFunc(plan.Networks, func(n *store.Network) bool {
		return n.HostLink() == hostLink && n.Link.Gateway &&
			slices.ContainsFunc(n.Subnets, func(s store.Subnet) bool { return s.GatewayAddress() == gateway })
	})
}

// removeBridge deletes a bridge if gangway made it and nothing is on it.
func removeBridge(tx *inventory.Tx, name string) error {
	bridge, err := tx.Links.Link(name)
	if bridge == nil || !link.Own(bridge) {
		return err
	}
	if ports, err := tx.Links.Ports(bridge); err != nil || len(ports) > 0 {
		return err
	}
	return tx.Links.Delete(name)
}
