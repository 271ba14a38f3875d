package model

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// chooseRoutes decides the container's routes.
func (a *admission) chooseRoutes() {
	r, given, want := a.Record, a.request.IPAM.Routes, a.request.Interface.DefaultRoute
	if r.Delegate != nil {
		given = a.request.GrantedRoutes
		if want == config.DefaultRouteIfNone && len(given) > 0 {
			want = config.DefaultRouteNever
		}
	}
	a.Routes, r.Routes = routesOf(r, given, want != config.DefaultRouteNever, a.facts.DefaultMetrics)
	r.Fallback = len(a.Routes) == 0 && len(r.Routes) > 0
}

// routesOf returns the routes to report, and those to install, with each
// gateway filled in. A route of a family that the container lacks is left out.
//
// taken has the metrics of the default routes to yield to. The one that is
// installed behind them carries nothing until they go, and so is not reported.
func routesOf(r *store.Record, given []config.Route, wantDefault bool, taken map[netip.Prefix]int) (reported, installed []config.Route) {
	given = slices.Clone(given)
	for _, own := range r.Addresses {
		first, _ := r.Addr(own.Prefix.Addr().Is6())
		if !wantDefault || own != first || !own.Gateway.IsValid() {
			continue
		}
		fallback := config.Route{Dst: netip.PrefixFrom(own.Gateway, 0).Masked(), Via: own.Gateway}
		// As in the reference, one that names its gateway counts in any table.
		at := slices.IndexFunc(given, func(g config.Route) bool { return g.Dst == fallback.Dst && (g.Table == nil || g.Via.IsValid()) })
		metric, yields := taken[fallback.Dst]
		switch {
		case yields:
			fallback.Priority = metric + 1
			installed = append(installed, fallback)
		case at < 0:
			given = append(given, fallback)
		case !given[at].Via.IsValid():
			given[at].Via = own.Gateway
		}
	}
	for _, route := range given {
		addr, ok := r.Addr(route.Dst.Addr().Is6())
		if !ok {
			continue
		}
		reported = append(reported, route)
		onLink := route.Scope != nil && *route.Scope >= unix.RT_SCOPE_LINK
		if !route.Via.IsValid() && !onLink {
			route.Via = addr.Gateway
		}
		installed = append(installed, route)
	}
	return reported, installed
}
