package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

type route struct {
	dst netip.Prefix
	via netip.Addr
}

// allRoutes lists every table, since a later plugin such as sbr or vrf may have moved a route.
func (n namespace) allRoutes() ([]netlink.Route, error) {
	return n.routesWhere(func(r netlink.Route) bool { return r.Type == unix.RTN_UNICAST })
}

// destinations returns where routes lead by any link, and what the main table
// discards on purpose, as with a blackhole.
func (n namespace) destinations() ([]netip.Prefix, error) {
	routes, err := n.routesWhere(func(r netlink.Route) bool { return r.Type == unix.RTN_UNICAST || r.Table == unix.RT_TABLE_MAIN })
	var all []netip.Prefix
	for _, r := range routes {
		all = append(all, ipconv.Prefix(*r.Dst))
	}
	return all, err
}

func (n namespace) routesWhere(picks func(netlink.Route) bool) ([]netlink.Route, error) {
	all, err := nlquery.Whole(func() ([]netlink.Route, error) {
		return n.nl.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	return slices.DeleteFunc(all, func(r netlink.Route) bool { return r.Dst == nil || !picks(r) }), nil
}

// routes returns those of the link with an index.
func (n namespace) routes(index int) ([]route, error) {
	all, err := n.allRoutes()
	var routes []route
	for _, r := range all {
		for _, hop := range hopsOf(r) {
			if hop.LinkIndex == index {
				routes = append(routes, route{ipconv.Prefix(*r.Dst), ipconv.Addr(hop.Gw)})
			}
		}
	}
	return routes, err
}

// hopsOf returns r's next hops, be they one or many.
func hopsOf(r netlink.Route) []*netlink.NexthopInfo {
	if len(r.MultiPath) > 0 {
		return r.MultiPath
	}
	return []*netlink.NexthopInfo{{LinkIndex: r.LinkIndex, Gw: r.Gw}}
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

// routesSubnet reports whether a link has the route to gateway's subnet. A lookup
// usually shows it. Listing has the kernel walk every route, and is for one that a
// rule or a narrower route hides.
func (n namespace) routesSubnet(index int, gateway netip.Prefix) (bool, error) {
	match, err := n.Match(Query{Dst: netip.AddrPortFrom(gateway.Addr().Next(), 0), Out: index})
	if err == nil && match.Index == index && match.Dst == gateway.Masked() && !match.Local && !match.Discards {
		return true, nil
	}
	routed, err := n.raw.Destinations(nlquery.RouteFilter{Type: unix.RTN_UNICAST, Link: index})
	return slices.Contains(routed, gateway.Masked()), err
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

// isLocal reports whether the kernel has begun to answer for addr. For IPv6 that
// comes a moment after the address is added, even with no duplicate detection.
func (n namespace) isLocal(addr netip.Addr) bool {
	routes, err := n.nl.RouteGet(addr.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}
