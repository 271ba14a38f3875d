package overlay

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// A reservation is an address that shows a subnet to be in other use than for a
// node's pods. A route to that subnet would cut the host off from its LAN, from
// another node, or from its own pods of an earlier subnet.
type reservation struct {
	addr netip.Addr
	what string
}

// reservations are sorted by address.
type reservations []reservation

func sorted(all []reservation) reservations {
	slices.SortStableFunc(all, func(a, b reservation) int { return a.addr.Compare(b.addr) })
	return all
}

func (all reservations) within(subnet netip.Prefix) (reservation, bool) {
	at, _ := slices.BinarySearchFunc(all, subnet.Addr(), func(r reservation, first netip.Addr) int { return r.addr.Compare(first) })
	if at == len(all) || !subnet.Contains(all[at].addr) {
		return reservation{}, false
	}
	return all[at], true
}

func (c Cluster) reservedByNodes() reservations {
	var all []reservation
	for _, n := range append([]Node{c.Self}, c.Peers...) {
		for _, addr := range n.Addrs {
			all = append(all, reservation{addr, "the address of node " + n.Name})
		}
	}
	return sorted(all)
}

// reserve returns the nodes' addresses, the host's own, and its default routers.
func reserve(c Cluster, own []netlink.Addr, defaults []netlink.Route) reservations {
	all := c.reservedByNodes()
	for _, a := range own {
		// An address with no subnet, as on a tunnel, stays the host's whatever the routes.
		if ones, bits := a.Mask.Size(); ones < bits {
			all = append(all, reservation{ipconv.Addr(a.IP), "an address of this host"})
		}
	}
	for _, r := range defaults {
		for _, next := range nextHops(r) {
			all = append(all, reservation{ipconv.Addr(next.Gw), "this host's router"})
		}
	}
	return sorted(all)
}
