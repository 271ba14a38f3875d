package link

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// HostRoute is a route in the host's main table.
type HostRoute struct {
	Dst netip.Prefix
	// Via is its next hop, if it has just one.
	Via netip.Addr
	// Index is that of its link, and 0 for a route that leads nowhere or many ways.
	Index  int
	Metric int
	// Discards says that it is a blackhole, or otherwise refuses traffic.
	Discards bool
}

// Routes returns the main table.
func (h *Host) Routes() ([]HostRoute, error) {
	all, err := nlquery.Whole(func() ([]netlink.Route, error) { return h.nl.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	var routes []HostRoute
	for _, r := range all {
		if r.Dst != nil && (r.Family == netlink.FAMILY_V4 || r.Family == netlink.FAMILY_V6) {
			routes = append(routes, HostRoute{ipconv.Prefix(*r.Dst), ipconv.Addr(r.Gw), r.LinkIndex, r.Priority, r.Type != unix.RTN_UNICAST})
		}
	}
	return routes, nil
}

// LinkToward returns the link by which the host would send to addr, or nil.
func (h *Host) LinkToward(addr netip.Addr) netlink.Link {
	_, link := h.routeTo(addr)
	return link
}
