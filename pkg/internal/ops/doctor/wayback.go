package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// containerRoutes checks the routes that r has for its own among flows.
func (e *exam) containerRoutes(sandbox *link.Sandbox, r *store.Record, flows []flow) (found []Finding) {
	for _, f := range flows {
		if f.owner != r || !f.routed {
			continue
		}
		for _, t := range f.samples {
			if p := &t.forth.Packet; f.kind != egress {
				found = append(found, e.wayBack(sandbox, r, p)...)
			} else if route, err := sandbox.Lookup(link.Query{Protocol: p.Protocol, Dst: p.Dst}); !e.failed(err) && route.Discards {
				found = append(found, noWayOut(r, p.Dst.Addr()))
			}
		}
	}
	return found
}

const addRoute = `set "isDefaultGateway": true in the conflist, or add those addresses to ipam.routes, and restart the container`

// noWayOut is a note for a container that was given no default route.
func noWayOut(r *store.Record, to netip.Addr) Finding {
	f := Finding{
		Check: "container-route", Severity: Fault, Network: r.Network.Name, Message: fmt.Sprintf("%s has no route to other machines, such as %s", r, to),
		Effect: "it cannot connect to them", Remedy: "see `ip route` and `ip rule` in the container, or restart it",
	}
	if !r.HasDefaultRoute() {
		f.Severity, f.Remedy = Note, "if it should, "+addRoute
	}
	return f
}

// wayBack checks that r's reply to the first packet p returns the way that p came.
func (e *exam) wayBack(sandbox *link.Sandbox, r *store.Record, p *trace.Packet) []Finding {
	client := p.Client()
	route, err := sandbox.Lookup(link.Query{Protocol: p.Protocol, Src: p.Dst, Dst: client})
	if e.failed(err) {
		return nil
	}
	f := Finding{Check: "container-route", Severity: Fault, Network: r.Network.Name, Effect: "connections arrive, and their clients get no answer", Remedy: addRoute}
	switch by, hop := sandbox.Name(route.Index), cmp.Or(route.Via, client.Addr()); {
	case route.Discards:
		f.Message = fmt.Sprintf("%s has no route back to clients such as %s", r, client.Addr())
	case route.Local, by != r.IfName && e.returnsBy(sandbox, r, p, route):
		return nil
	case by != r.IfName:
		f.Message = fmt.Sprintf("%s answers clients such as %s by its link %s, and they come in by %s", r, client.Addr(), by, r.IfName)
		f.Details = []string{"that link does not lead to the host, or a strict rp_filter or a firewall drops what goes that way"}
		f.Remedy = `publish the port on the network that has the container's default route, or set "masqAll": true in the conflist`
	case p.Published.IsValid() && !hop.IsLinkLocalUnicast() && !e.isOwn(hop) && !e.filters(r.Network.Bridge, hop.Is6()):
		f.Message = fmt.Sprintf("%s answers clients such as %s by way of %s, past the host's NAT", r, client.Addr(), hop)
		f.Remedy = `for a published port set "masqAll": true in the conflist; for another program's DNAT, turn br_netfilter on`
	default:
		return nil
	}
	if r.HasDefaultRoute() && route.Discards {
		f.Remedy = "see `ip route` and `ip rule` in the container, or restart it"
	}
	return []Finding{f}
}

// returnsBy reports whether the first packet p is answered although r's reply takes a
// route by another link. Both kernels must accept that, and the host's rules too.
func (e *exam) returnsBy(sandbox *link.Sandbox, r *store.Record, p *trace.Packet, route link.Route) bool {
	gateway := slices.IndexFunc(e.addresses, func(a link.Address) bool { return a.Prefix.Addr() == route.Via })
	inner, err := sandbox.Link(r.IfName)
	if e.failed(err) || inner == nil || gateway < 0 {
		return false
	}
	arrival, err := sandbox.Lookup(link.Query{Protocol: p.Protocol, Src: p.Client(), Dst: p.Dst, In: inner.Attrs().Index})
	if e.failed(err) || arrival.Discards {
		return false
	}
	reply := p.Answer()
	reply.In = traceLink(e.byIndex[e.addresses[gateway].Index])
	back := e.pass(reply)
	return !back.route.Discards && !stops(back.drops)
}
