package link

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// Uplink returns a port by which someone else's bridge may be the LAN, or nil.
// A veth is one only under the host's default route, as where the host is itself
// a container.
func (h *Host) Uplink(bridge netlink.Link) (netlink.Link, error) {
	if Own(bridge) {
		return nil, nil
	}
	ports, err := h.Ports(bridge)
	if at := slices.IndexFunc(ports, func(l netlink.Link) bool { return l.Type() != "veth" }); at >= 0 || err != nil {
		return portAt(ports, at), err
	}
	_, out4 := h.wayOut(false)
	_, out6 := h.wayOut(true)
	if !slices.ContainsFunc(append(out4, out6...), func(l netlink.Link) bool { return l.Attrs().Index == bridge.Attrs().Index }) {
		return nil, nil
	}
	return h.otherPort(bridge)
}

// otherPort returns a port that gangway did not put on a bridge, or nil.
func (h *Host) otherPort(bridge netlink.Link) (netlink.Link, error) {
	ports, err := h.Ports(bridge)
	return portAt(ports, slices.IndexFunc(ports, func(l netlink.Link) bool { return !kernel.IsName(l.Attrs().Name) })), err
}

func portAt(ports []netlink.Link, at int) netlink.Link {
	if at < 0 {
		return nil
	}
	return ports[at]
}

// Use is an address that the host depends on: its own, or a router's.
type Use struct {
	// Prefix is the address with its prefix length. A router's is a single address.
	Prefix netip.Prefix
	// Link is the name of the link that it is on, and Bridge says whether that is a bridge.
	Link   string
	Bridge bool
	Router bool
}

// Uses returns the host's addresses, and the next hops of its routes in every table.
func (h *Host) Uses() ([]Use, error) {
	links, err := h.Links()
	if err != nil {
		return nil, err
	}
	on := map[int]Use{}
	for _, l := range links {
		on[l.Attrs().Index] = Use{Link: l.Attrs().Name, Bridge: l.Type() == "bridge"}
	}
	var uses []Use
	seen := map[Use]bool{}
	note := func(index int, prefix netip.Prefix, router bool) {
		use := on[index]
		use.Prefix, use.Router = prefix, router
		if prefix.IsValid() && !seen[use] {
			seen[use] = true
			uses = append(uses, use)
		}
	}
	addresses, err := h.Addresses(0)
	if err != nil {
		return nil, err
	}
	for _, a := range addresses {
		note(a.Index, a.Prefix, false)
	}
	routes, err := h.allRoutes()
	if err != nil {
		return nil, err
	}
	for _, r := range routes {
		for _, hop := range hopsOf(r) {
			via := ipconv.Addr(hop.Gw)
			note(hop.LinkIndex, ipconv.Single(via), true)
		}
	}
	return uses, nil
}
