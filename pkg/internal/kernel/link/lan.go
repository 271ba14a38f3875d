package link

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/store"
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
	return portAt(ports, slices.IndexFunc(ports, func(l netlink.Link) bool { return !store.IsName(l.Attrs().Name) })), err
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
			note(hop.LinkIndex, netip.PrefixFrom(via, via.BitLen()), true)
		}
	}
	return uses, nil
}

// RefuseGateway fails if n's gateway would take an address of the LAN. planned
// says whether an address on n's link is a gateway that gangway put there.
func RefuseGateway(n *store.Network, uses []Use, planned func(netip.Prefix) bool) error {
	for _, s := range n.Subnets {
		held := slices.ContainsFunc(uses, func(u Use) bool { return !u.Router && u.Link == n.HostLink() && u.Prefix.Addr() == s.Gateway })
		if !n.Link.Gateway || s.Retired || held {
			continue
		}
		remedy := fmt.Sprintf("set isGateway to false to send containers straight to %s", s.Gateway)
		var own netip.Prefix
		for _, u := range uses {
			if !u.Router && u.Link == n.HostLink() && s.Prefix.Contains(u.Prefix.Addr()) && !planned(u.Prefix) {
				own = u.Prefix
				remedy += fmt.Sprintf(", or set gateway to the host's own %s", own.Addr())
				break
			}
		}
		if slices.ContainsFunc(uses, func(u Use) bool { return u.Router && u.Link == n.HostLink() && u.Prefix.Addr() == s.Gateway }) {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"ipam gateway %s is the host's router, and isGateway would put that address on %s; %s", s.Gateway, n.HostLink(), remedy)
		}
		if n.LAN && own.IsValid() {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"ipam gateway %s is an address of the LAN, and isGateway would put it on %s beside %s; %s", s.Gateway, n.HostLink(), own, remedy)
		}
	}
	return nil
}

// RefuseOverlap fails if a route to one of n's subnets would take from the host
// an address, a router or a subnet that it has on another link. A subnet may lie
// inside a wider one, as a /80 does in a /64 with proxy NDP.
//
// With allowAround a subnet may lie around a narrower one, whose route still wins.
// Hosts work that way with the reference bridge.
func RefuseOverlap(n *store.Network, uses []Use, allowAround bool) error {
	if !n.Link.Gateway {
		return nil
	}
	for _, s := range n.Subnets {
		for _, u := range uses {
			addr := u.Prefix.Addr()
			if s.Retired || u.Link == n.HostLink() || !s.Prefix.Contains(addr) {
				continue
			}
			switch {
			case u.Router && !reachedMoreClosely(u, s.Prefix, uses):
				return cnierr.New(types.ErrInvalidNetworkConfig, "ipam subnet %s covers the host's router %s on link %s; pick another subnet", s.Prefix, addr, u.Link)
			case u.Router || allowAround && u.Prefix.Bits() > s.Prefix.Bits():
			case u.Prefix.IsSingleIP() && (addr == s.Prefix.Addr() || addr == s.Gateway):
				// No container gets either. Overlays and point-to-point links hold them.
			default:
				remedy := "pick another subnet"
				if u.Bridge && n.HostLink() == n.Bridge {
					remedy += fmt.Sprintf(", or set bridge to %q if that is this network's bridge", u.Link)
				}
				return cnierr.New(types.ErrInvalidNetworkConfig, "ipam subnet %s overlaps %s on the host's link %s; %s", s.Prefix, u.Prefix, u.Link, remedy)
			}
		}
	}
	return nil
}

// reachedMoreClosely reports whether a router's own subnet would win over a route to subnet.
func reachedMoreClosely(router Use, subnet netip.Prefix, uses []Use) bool {
	return slices.ContainsFunc(uses, func(u Use) bool {
		return !u.Router && u.Link == router.Link && u.Prefix.Bits() > subnet.Bits() && u.Prefix.Contains(router.Prefix.Addr())
	})
}
