package attach

import (
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// claimInterface decides what the container will see.
func claimInterface(tx *inventory.Tx, d *draft) ([]inventory.Conflict, error) {
	r, settings := d.record, d.request.Interface
	// The link of an earlier ADD of this key is the record's conflict.
	if d.sandbox.Exists(r.IfName) && !tx.Links.Exists(r.Name) {
		return nil, cnierr.New(types.ErrInvalidEnvironmentVariables,
			"CNI_IFNAME %q: the container already has a link of that name; pick another, or DEL the attachment that made it", r.IfName)
	}
	r.MAC, r.SpoofCheck, r.LeaveDown = link.NewMAC(settings).String(), settings.SpoofCheck, settings.LeaveDown

	var taken []netip.Prefix
	if settings.DefaultRoute == config.DefaultRouteIfNone {
		var err error
		if taken, err = d.sandbox.DefaultRoutes(); err != nil {
			return nil, err
		}
	}
	routes := d.request.IPAM.Routes
	if r.Delegate != nil {
		routes = d.grant.Routes
		if settings.DefaultRoute == config.DefaultRouteIfNone && len(routes) > 0 {
			settings.DefaultRoute = config.DefaultRouteNever
		}
	}
	d.routes, r.Routes = chooseRoutes(r, routes, settings.DefaultRoute != config.DefaultRouteNever, taken)
	return nil, nil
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

func makeVeth(tx *inventory.Tx, d *draft) (err error) {
	// An announcement goes to every port of the bridge, so it is saved for the
	// addresses that may have been there before.
	d.announce = !d.addresses.Fresh
	for _, addr := range d.record.Addresses {
		if !d.change.Network.Use(addr.Prefix.Addr()) {
			d.announce = true
		}
	}
	d.pair, err = tx.Links.Attach(d.record, d.change.Network, d.sandbox, d.request.Interface)
	return err
}

// awaitVeth waits until the first packet will get through, and marks the attachment as finished.
func awaitVeth(_ *inventory.Host, d *draft) error {
	if err := d.pair.Settle(d.announce); err != nil {
		return err
	}
	return d.pair.Commit()
}

func verifyVeth(tx *inventory.Tx, s subject) ([]drift.Fault, error) {
	return tx.Links.VerifyPort(s.record, s.network)
}

func deleteVeth(h *inventory.Host, m removal) error { return h.Links.Delete(m.record.Name) }
