package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Protocol marks the routes that this package owns, as in "ip route show proto 103".
const Protocol = 103

// host is one visit to the kernel.
type host struct {
	nl *netlink.Handle
	// links has those that were looked up, by index.
	links map[int]*netlink.LinkAttrs
	// changes counts the routes that were written or removed.
	changes int
}

func open() (*host, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	if err := handle.SetSocketTimeout(nlquery.Timeout); err != nil {
		handle.Close()
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	return &host{nl: handle, links: map[int]*netlink.LinkAttrs{}}, nil
}

// Apply gives the host the plan's routes and tunnel, and leaves alone what is right.
// It returns how many routes it wrote or removed. One that fails holds up no other.
func (p *Plan) Apply() (changes int, err error) {
	h, err := open()
	if err != nil {
		return 0, err
	}
	defer h.nl.Close()
	tunnel, stale, tunnelErr := h.syncTunnel(p)
	want := map[netip.Prefix]hop{}
	for _, r := range p.Routes {
		if !r.Tunnel {
			// The other node admits this one by its node address, which may not be the link's first.
			own := p.facts.local(r.Via.Is6())
			want[r.Subnet] = hop{own.index, r.Via, own.prefix.Addr()}
		} else if tunnel != 0 {
			want[r.Subnet] = hop{index: tunnel, gateway: r.nextHop()}
		}
	}
	// A neighbour goes only once no route leads to it.
	err = errors.Join(tunnelErr, h.syncRoutes(want, tunnel), h.deleteEntries(stale), atomicfile.WriteJSON(routesFile, slices.Concat(p.Routes, p.Obstructed)))
	return h.changes, err
}

// Present reports whether the agent has run on this host. If not, any route with
// Protocol is another program's.
func Present(reader ruleset.Reader) bool {
	_, synced, err := Wanted()
	guard, _ := reader.Table(GuardTable) // a kernel with no nf_tables has no tables
	return synced || err != nil || guard.Exists
}

// Remove deletes the routes, the tunnel and the agent's tables.
func Remove(reader ruleset.Reader) error {
	h, err := open()
	if err != nil {
		return err
	}
	defer h.nl.Close()
	if err := errors.Join(h.syncRoutes(nil, 0), h.removeTunnel()); err != nil {
		return err
	}
	return removeTables(reader)
}

// hop is where a route leads.
type hop struct {
	index           int
	gateway, source netip.Addr
}

func hopOf(r netlink.Route) hop {
	return hop{r.LinkIndex, ipconv.Addr(r.Gw), ipconv.Addr(r.Src)}
}

func (h *host) syncRoutes(want map[netip.Prefix]hop, tunnel int) error {
	have, err := nlquery.Whole(func() ([]netlink.Route, error) {
		return h.nl.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: Protocol}, netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return fmt.Errorf("list routes: %w", err)
	}
	var errs []error
	right := map[netip.Prefix]bool{}
	for _, r := range have {
		subnet := ipconv.Prefix(*r.Dst)
		if to, wanted := want[subnet]; wanted {
			right[subnet] = to == hopOf(r)
			continue
		}
		h.changes++
		if err := h.nl.RouteDel(&netlink.Route{Dst: r.Dst, Protocol: Protocol}); err != nil && !errors.Is(err, unix.ESRCH) {
			errs = append(errs, fmt.Errorf("delete the route to %s: %w", subnet, err))
		}
	}
	for subnet, to := range want {
		if right[subnet] {
			continue
		}
		r := &netlink.Route{Dst: ipconv.IPNet(subnet), LinkIndex: to.index, Gw: to.gateway.AsSlice(), Src: to.source.AsSlice(), Protocol: Protocol}
		if to.index == tunnel && to.gateway.Is4() {
			r.SetFlag(netlink.FLAG_ONLINK)
		}
		h.changes++
		err := h.nl.RouteReplace(r)
		if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
			// The uplink has no route to its own prefix. Some kernels refuse this flag where two links have one.
			r.SetFlag(netlink.FLAG_ONLINK)
			err = h.nl.RouteReplace(r)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("route %s via %s: %w", subnet, to.gateway, err))
		}
	}
	return errors.Join(errs...)
}
