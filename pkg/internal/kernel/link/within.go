package link

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// RoutesWithin returns the routes, of any table and of other protocols than own, that
// lead to all or part of one of ranges and no further. It keeps none of the rest in memory.
func (h *Host) RoutesWithin(ranges []netip.Prefix, own netlink.RouteProtocol) ([]Route, error) {
	routes, err := nlquery.Whole(func() (found []Route, err error) {
		err = h.nl.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
			if r.Dst == nil || r.Type != unix.RTN_UNICAST || r.Protocol == own {
				return true
			}
			dst := ipconv.Prefix(*r.Dst)
			if slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Bits() <= dst.Bits() && p.Contains(dst.Addr()) }) {
				found = append(found, Route{Dst: dst, Index: hopsOf(r)[0].LinkIndex, Table: r.Table})
			}
			return true
		})
		return found, err
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	return routes, nil
}
