package attach

import (
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// claimInterface decides what the container will see.
func (a *addition) claimInterface() error {
	r, settings := a.record, a.request.Interface
	if a.sandbox.Exists(r.IfName) {
		return cnierr.New(types.ErrInvalidEnvironmentVariables,
			"CNI_IFNAME %q: the container already has a link of that name; pick another, or DEL the attachment that made it", r.IfName)
	}
	r.MAC, r.SpoofCheck, r.LeaveDown = link.NewMAC(settings).String(), settings.SpoofCheck, settings.LeaveDown

	var taken []netip.Prefix
	if settings.DefaultRoute == config.DefaultRouteIfNone {
		var err error
		if taken, err = a.sandbox.DefaultRoutes(); err != nil {
			return err
		}
	}
	routes := a.request.IPAM.Routes
	if r.Delegate != nil {
		routes = a.grant.Routes
		if settings.DefaultRoute == config.DefaultRouteIfNone && len(routes) > 0 {
			settings.DefaultRoute = config.DefaultRouteNever
		}
	}
	a.routes, r.Routes = chooseRoutes(r, routes, settings.DefaultRoute != config.DefaultRouteNever, taken)
	return nil
}

// chooseRoutes returns the routes to report, and the same with each gateway
// filled in. A route of a family that the container lacks is left out.
func chooseRoutes(r *state.Record, given []config.Route, wantDefault bool, taken []netip.Prefix) (reported, installed []config.Route) {
	given = slices.Clone(given)
	for _, own := range r.Addresses {
		addr, _ := r.Addr(own.Prefix.Addr().Is6())
		everywhere := netip.PrefixFrom(addr.Gateway, 0).Masked()
		if !wantDefault || !addr.Gateway.IsValid() || slices.Contains(taken, everywhere) {
			continue
		}
		if at := slices.IndexFunc(given, func(g config.Route) bool { return g.Dst == everywhere && g.Table == nil }); at < 0 {
			given = append(given, config.Route{Dst: everywhere, Via: addr.Gateway})
		} else if !given[at].Via.IsValid() {
			given[at].Via = addr.Gateway
		}
	}
	for _, route := range given {
		addr, ok := r.Addr(route.Dst.Addr().Is6())
		if !ok {
			continue
		}
		reported = append(reported, route)
		if onLink := route.Scope != nil && *route.Scope >= unix.RT_SCOPE_LINK; !route.Via.IsValid() && !onLink {
			route.Via = addr.Gateway
		}
		installed = append(installed, route)
	}
	return reported, installed
}

// ContainerAddresses returns the addresses that a result gives to the
// container's interface, or to no interface in particular.
func ContainerAddresses(result *types100.Result, ifName string) []state.Address {
	if result == nil {
		return nil
	}
	return ipam.Addresses(slices.DeleteFunc(slices.Clone(result.IPs), func(ip *types100.IPConfig) bool {
		if ip == nil || ip.Interface == nil || *ip.Interface < 0 || *ip.Interface >= len(result.Interfaces) {
			return false
		}
		i := result.Interfaces[*ip.Interface]
		return i == nil || i.Name != ifName || i.Sandbox == ""
	}))
}
