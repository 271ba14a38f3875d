package overlay

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// The MTU of Ethernet, and the most that a veth takes.
const ethernetMTU, maxMTU = 1500, 65535

// facts are what a plan needs to know of the host.
type facts struct {
	own []netlink.Addr
	// locals has the node's addresses that the host has, in their order. A cloud may
	// translate another to one of these.
	locals   []local
	reserved reservations
	// likelyMTU stands in for the routes to other nodes while there are none.
	likelyMTU int
}

// local is one of the node's addresses on its link.
type local struct {
	prefix     netip.Prefix
	index, mtu int
	// resolves says that the link has neighbours, and so can hand one a packet for
	// any address. WireGuard and its like go by the packet's own destination.
	resolves bool
}

func (f facts) local(ipv6 bool) local {
	at := slices.IndexFunc(f.locals, func(l local) bool { return l.prefix.Addr().Is6() == ipv6 })
	if at < 0 {
		return local{}
	}
	return f.locals[at]
}

func (f facts) addrs() []netip.Addr {
	var addrs []netip.Addr
	for _, l := range f.locals {
		addrs = append(addrs, l.prefix.Addr())
	}
	return addrs
}

// gateways returns those gateways of subnets that the host has. One that the
// plugin has refused to put on the bridge may be the LAN's router.
func (f facts) gateways(subnets []netip.Prefix) []netip.Addr {
	var gateways []netip.Addr
	for _, subnet := range subnets {
		if holds(f.own, Gateway(subnet)) {
			gateways = append(gateways, Gateway(subnet))
		}
	}
	return gateways
}

func holds(addrs []netlink.Addr, addr netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return ipconv.Addr(a.IP) == addr })
}

func (h *host) facts(c Cluster) (f facts, err error) {
	if f.own, err = nlquery.Whole(func() ([]netlink.Addr, error) { return h.nl.AddrList(nil, netlink.FAMILY_ALL) }); err != nil {
		return f, fmt.Errorf("list addresses: %w", err)
	}
	for _, addr := range c.Self.Addrs {
		at := slices.IndexFunc(f.own, func(a netlink.Addr) bool { return ipconv.Addr(a.IP) == addr })
		if at < 0 {
			continue
		}
		link, err := h.link(f.own[at].LinkIndex)
		if err != nil {
			return f, err
		}
		resolves := link.RawFlags&(unix.IFF_NOARP|unix.IFF_LOOPBACK|unix.IFF_POINTOPOINT) == 0
		f.locals = append(f.locals, local{ipconv.Prefix(*f.own[at].IPNet), link.Index, link.MTU, resolves})
	}
	underlay := f.local(c.tunnelsOver6())
	if underlay.index == 0 {
		return f, fmt.Errorf("node %s has the addresses %v, and no link here has the one to use; check the link, or choose the address with %s",
			c.Self.Name, c.Self.Addrs, c.AddressSetting)
	}
	defaults, err := h.defaultRoutes()
	if err != nil {
		return f, err
	}
	f.reserved = reserve(c, f.own, defaults)
	if f.likelyMTU = underlay.mtu; !underlay.resolves {
		// The link may be lo, whose MTU says nothing of the network.
		links := map[string]int{}
		for _, r := range defaults {
			err = cmp.Or(err, h.noteLinks(links, r))
		}
		widest := 0
		for _, mtu := range links {
			widest = max(widest, mtu)
		}
		f.likelyMTU = min(underlay.mtu, cmp.Or(widest, ethernetMTU))
	}
	return f, err
}

func (h *host) link(index int) (*netlink.LinkAttrs, error) {
	if h.links[index] == nil {
		link, err := h.nl.LinkByIndex(index)
		if err != nil {
			return nil, fmt.Errorf("look up link %d: %w", index, err)
		}
		h.links[index] = link.Attrs()
	}
	return h.links[index], nil
}

func (h *host) defaultRoutes() (all []netlink.Route, err error) {
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		routes, err := nlquery.Whole(func() ([]netlink.Route, error) {
			return h.nl.RouteListFiltered(family, &netlink.Route{}, netlink.RT_FILTER_DST)
		})
		if err != nil {
			return nil, fmt.Errorf("list routes: %w", err)
		}
		all = append(all, routes...)
	}
	return all, nil
}

func nextHops(r netlink.Route) []*netlink.NexthopInfo {
	return append(r.MultiPath, &netlink.NexthopInfo{LinkIndex: r.LinkIndex, Gw: r.Gw})
}

// noteLinks adds the links that r leaves by to links, which has the least MTU for each.
func (h *host) noteLinks(links map[string]int, r netlink.Route) error {
	for _, next := range nextHops(r) {
		if r.Type != unix.RTN_UNICAST || next.LinkIndex == 0 {
			continue
		}
		link, err := h.link(next.LinkIndex)
		if err != nil {
			return err
		}
		links[link.Name] = min(link.MTU, cmp.Or(r.MTU, maxMTU), cmp.Or(links[link.Name], maxMTU))
	}
	return nil
}

// noRoute is how the kernel answers for no route, and for one of the types
// unreachable, prohibit and blackhole.
var noRoute = []unix.Errno{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES, unix.EINVAL}

// linksTo returns the links that lead to the routes' nodes, with the MTU by each.
// It asks the kernel, since a VPN's routes are in a table of its own.
func (h *host) linksTo(routes []Route, u Uplink) (map[string]int, error) {
	links, asked := map[string]int{}, map[netip.Addr]bool{}
	for _, r := range routes {
		if asked[r.Via] {
			continue
		}
		asked[r.Via] = true
		// FIBMatch leaves out a path MTU that the kernel has learnt, and will forget.
		found, err := h.nl.RouteGetWithOptions(r.Via.AsSlice(), &netlink.RouteGetOptions{SrcAddr: u.Addr(r.Via.Is6()).AsSlice(), FIBMatch: true})
		if errno, _ := errors.AsType[unix.Errno](err); slices.Contains(noRoute, errno) {
			continue
		}
		for _, route := range found {
			err = cmp.Or(err, h.noteLinks(links, route))
		}
		if err != nil {
			return nil, fmt.Errorf("look up the route to node %s at %s: %w", r.Node, r.Via, err)
		}
	}
	return links, nil
}
