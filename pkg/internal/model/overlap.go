package model

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// refuseGateway fails if n's gateway would take an address of the LAN. planned
// says whether an address on n's link is a gateway that gangway put there.
func refuseGateway(n *kernel.Network, uses []link.Use, planned func(netip.Prefix) bool) error {
	for _, s := range n.Subnets {
		held := slices.ContainsFunc(uses, func(u link.Use) bool { return !u.Router && u.Link == n.HostLink() && u.Prefix.Addr() == s.Gateway })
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
		if slices.ContainsFunc(uses, func(u link.Use) bool { return u.Router && u.Link == n.HostLink() && u.Prefix.Addr() == s.Gateway }) {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"ipam gateway %s is the host's router, and isGateway would put that address on %s; %s", s.Gateway, n.HostLink(), remedy)
		}
		if n.LAN() && own.IsValid() {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"ipam gateway %s is an address of the LAN, and isGateway would put it on %s beside %s; %s", s.Gateway, n.HostLink(), own, remedy)
		}
	}
	return nil
}

// refuseOverlap fails if a route to one of n's subnets would take from the host
// an address, a router or a subnet that it has on another link. A subnet may lie
// inside a wider one, as a /80 does in a /64 with proxy NDP.
//
// With allowAround a subnet may lie around a narrower one, whose route still wins.
// Hosts work that way with the reference bridge.
func refuseOverlap(n *kernel.Network, uses []link.Use, allowAround bool) error {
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

// Overlaps reports whether the host now has an address for which n would be refused.
func Overlaps(n *store.Network, f Facts) bool {
	return refuseOverlap(Describe(n, f), f.Uses, false) != nil
}

// reachedMoreClosely reports whether a router's own subnet would win over a route to subnet.
func reachedMoreClosely(router link.Use, subnet netip.Prefix, uses []link.Use) bool {
	return slices.ContainsFunc(uses, func(u link.Use) bool {
		return !u.Router && u.Link == router.Link && u.Prefix.Bits() > subnet.Bits() && u.Prefix.Contains(router.Prefix.Addr())
	})
}
