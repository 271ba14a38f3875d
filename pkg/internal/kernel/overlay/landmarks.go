package overlay

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// A landmark is an address that shows a subnet to be in other use than for a
// node's pods. A route to that subnet would cut the host off from its LAN, from
// another node, or from its own pods of an earlier pod CIDR.
type landmark struct {
	addr netip.Addr
	what string
}

// landmarks are sorted by address.
type landmarks []landmark

func sorted(all []landmark) landmarks {
	slices.SortStableFunc(all, func(a, b landmark) int { return a.addr.Compare(b.addr) })
	return all
}

func (all landmarks) within(subnet netip.Prefix) (landmark, bool) {
	at, _ := slices.BinarySearchFunc(all, subnet.Addr(), func(l landmark, first netip.Addr) int { return l.addr.Compare(first) })
	if at == len(all) || !subnet.Contains(all[at].addr) {
		return landmark{}, false
	}
	return all[at], true
}

func (c Cluster) nodeLandmarks() landmarks {
	var all []landmark
	for _, n := range append([]Node{c.Self}, c.Peers...) {
		for _, addr := range n.Addrs {
			all = append(all, landmark{addr, "the address of node " + n.Name})
		}
	}
	return sorted(all)
}

// landmarks returns the nodes' addresses, the host's own, and its default routers.
func (h *host) landmarks(c Cluster, own []netlink.Addr) (landmarks, error) {
	all := c.nodeLandmarks()
	for _, a := range own {
		// An address with no subnet, as on a tunnel, stays the host's whatever the routes.
		if ones, bits := a.Mask.Size(); ones < bits {
			all = append(all, landmark{ipconv.Addr(a.IP), "an address of this host"})
		}
	}
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		defaults, err := nlquery.Whole(func() ([]netlink.Route, error) {
			return h.nl.RouteListFiltered(family, &netlink.Route{}, netlink.RT_FILTER_DST)
		})
		if err != nil {
			return nil, fmt.Errorf("list routes: %w", err)
		}
		for _, r := range defaults {
			for _, next := range append(r.MultiPath, &netlink.NexthopInfo{Gw: r.Gw}) {
				all = append(all, landmark{ipconv.Addr(next.Gw), "this host's router"})
			}
		}
	}
	return sorted(all), nil
}
