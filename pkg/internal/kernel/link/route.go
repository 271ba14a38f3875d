package link

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

const (
	defaultMTU = 1500
	largestMTU = 65535
)

type route struct {
	dst netip.Prefix
	via netip.Addr
}

// routes returns a link's routes in every table, where a later plugin such as
// sbr or vrf may have moved them. With no link it returns the main table.
func (n namespace) routes(link netlink.Link) ([]route, error) {
	var mask uint64
	if link != nil {
		mask = netlink.RT_FILTER_TABLE
	}
	all, err := nlquery.Whole(func() ([]netlink.Route, error) {
		return n.nl.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, mask)
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	var routes []route
	for _, r := range all {
		for _, hop := range append(r.MultiPath, &netlink.NexthopInfo{LinkIndex: r.LinkIndex, Gw: r.Gw}) {
			if r.Dst != nil && r.Type == unix.RTN_UNICAST && (link == nil || hop.LinkIndex == link.Attrs().Index) {
				routes = append(routes, route{ipconv.Prefix(*r.Dst), ipconv.Addr(hop.Gw)})
			}
		}
	}
	return routes, nil
}

// nextHop returns r's gateway as the kernel holds it: 0.0.0.0 and :: mean none.
func nextHop(r config.Route) netip.Addr {
	if r.Via.IsUnspecified() {
		return netip.Addr{}
	}
	return r.Via
}

// addRoute adds r beside any route that another interface has to the same place.
// For IPv4 the later one wins, as with the reference.
func (n namespace) addRoute(link netlink.Link, r config.Route) error {
	route := &netlink.Route{
		LinkIndex: link.Attrs().Index, Dst: ipconv.IPNet(r.Dst), Gw: nextHop(r).AsSlice(), MTU: r.MTU, AdvMSS: r.AdvMSS, Priority: r.Priority,
	}
	if r.Table != nil {
		route.Table = *r.Table
	}
	if r.Scope != nil {
		route.Scope = netlink.Scope(*r.Scope)
	}
	if err := n.nl.RouteAddEcmp(route); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// routeTo returns the route that the host would take to addr, and its link,
// which is nil if there is none.
func (h *Host) routeTo(addr netip.Addr) (netlink.Route, netlink.Link) {
	routes, err := h.nl.RouteGet(addr.AsSlice())
	if err != nil || len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST {
		return netlink.Route{}, nil
	}
	link, _ := h.nl.LinkByIndex(routes[0].LinkIndex)
	return routes[0], link
}

// LinkTo returns the link on which addr is the host's neighbour, or nil.
func (h *Host) LinkTo(addr netip.Addr) netlink.Link {
	if route, link := h.routeTo(addr); route.Gw == nil {
		return link
	}
	return nil
}

// UplinkMTU returns the MTU of the default route, or 1500 if there is none.
//
// It looks up a route to an address that is reserved and so has no other. That
// sends nothing, follows policy routing, and does not read a large table.
func (h *Host) UplinkMTU() int {
	for _, nowhere := range []netip.Addr{netip.AddrFrom4([4]byte{240, 0, 0, 1}), netip.AddrFrom16([16]byte{0: 0x3f, 1: 0xfe, 15: 1})} {
		if route, link := h.routeTo(nowhere); link != nil {
			return min(cmp.Or(route.MTU, largestMTU), link.Attrs().MTU, largestMTU)
		}
	}
	return defaultMTU
}

// isLocal reports whether the kernel has begun to answer for addr. For IPv6 that
// comes a moment after the address is added, even with no duplicate detection.
func (n namespace) isLocal(addr netip.Addr) bool {
	routes, err := n.nl.RouteGet(addr.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}
