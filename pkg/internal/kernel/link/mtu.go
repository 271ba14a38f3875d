package link

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

const (
	defaultMTU   = 1500
	leastIPv6MTU = 1280
	largestMTU   = 65535
)

// chooseMTU returns the MTU for a container.
//
// A bridge drops a frame that is too large for a port, and tells nobody. So all
// of its containers must agree, even if the way out has changed since the first.
// A smaller port would also shrink a bridge that is someone else's.
func (h *Host) chooseMTU(n *kernel.Network, bridge netlink.Link, settings config.Interface) (int, error) {
	if settings.MTU != 0 && !settings.BridgeMTUFirst {
		return settings.MTU, nil
	}
	attrs := bridge.Attrs()
	if !Own(bridge) || attrs.OperState == netlink.OperUp && attrs.RawFlags&unix.IFF_LOWER_UP != 0 {
		return attrs.MTU, nil
	}
	// With no carrier it may still have ports, which are down or very new.
	ports, err := h.Ports(bridge)
	if err != nil || len(ports) > 0 {
		return attrs.MTU, err
	}
	if settings.MTU != 0 {
		return settings.MTU, nil
	}
	return h.UplinkMTU(n), nil
}

// UplinkMTU returns the smallest MTU of the default routes in n's families, or
// 1500 if there is none. It is never less than IPv6 needs.
func (h *Host) UplinkMTU(n *kernel.Network) int {
	var mtus []int
	for _, ipv6 := range []bool{false, true} {
		if len(n.Subnets) > 0 && len(n.Prefixes(ipv6)) == 0 {
			continue
		}
		route, links := h.wayOut(ipv6)
		for _, l := range links {
			mtus = append(mtus, min(cmp.Or(route.MTU, largestMTU), l.Attrs().MTU, largestMTU))
		}
	}
	if len(mtus) == 0 {
		return defaultMTU
	}
	return max(slices.Min(mtus), leastIPv6MTU)
}

// wayOut returns the default route of a family, and the links of its next hops.
//
// It looks up a route to an address that is reserved and so has no other. That
// sends nothing, follows policy routing, and does not read a large table.
func (h *Host) wayOut(ipv6 bool) (netlink.Route, []netlink.Link) {
	nowhere := netip.AddrFrom4([4]byte{240, 0, 0, 1})
	if ipv6 {
		nowhere = netip.AddrFrom16([16]byte{0: 0x3f, 1: 0xfe, 15: 1})
	}
	routes, err := h.nl.RouteGetWithOptions(nowhere.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err != nil || len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST {
		return netlink.Route{}, nil
	}
	var links []netlink.Link
	for _, hop := range hopsOf(routes[0]) {
		if l, err := h.nl.LinkByIndex(hop.LinkIndex); err == nil {
			links = append(links, l)
		}
	}
	return routes[0], links
}

// spareIPv6 refuses an MTU that is too small for r's IPv6, or for the bridge's.
// A bridge takes its smallest port's MTU, and below 1280 loses its IPv6 addresses.
func (h *Host) spareIPv6(r *kernel.Attachment, bridge netlink.Link, mtu int) error {
	if mtu >= leastIPv6MTU {
		return nil
	}
	if _, ipv6 := r.Addr(true); ipv6 {
		return cnierr.New(types.ErrInvalidNetworkConfig, "mtu %d is below the 1280 that IPv6 needs; set mtu, or remove the IPv6 range", mtu)
	}
	have, err := h.Addresses(bridge.Attrs().Index)
	if slices.ContainsFunc(routable(have), netip.Addr.Is6) {
		return cnierr.New(types.ErrInvalidNetworkConfig,
			"mtu %d is below the 1280 that IPv6 on bridge %s needs; raise mtu, or pick another bridge", mtu, bridge.Attrs().Name)
	}
	return err
}

// followBridge gives gangway's link on a VLAN the bridge's MTU. The kernel only ever lowers it.
func (h *Host) followBridge(vlan netlink.Link, bridge string) error {
	parent, err := h.Link(bridge)
	if parent == nil || !ownVLAN(vlan) || vlan.Attrs().MTU >= parent.Attrs().MTU {
		return err
	}
	if err := h.nl.LinkSetMTU(vlan, parent.Attrs().MTU); err != nil {
		return fmt.Errorf("set the MTU of %s: %w", vlan.Attrs().Name, err)
	}
	return nil
}
