package doctor

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

// fromAddress starts at the host, or at another machine.
func (c *connection) fromAddress(from end) (arrives bool) {
	p, addr := &c.first, from.addressFor(c.first.Dst.Addr())
	p.Src, p.FromHost = netip.AddrPortFrom(addr, clientPort), c.isOwn(addr)
	if p.FromHost {
		c.step("source", "it starts on the host")
		return true
	}
	p.In = c.entrance(addr, p.Dst.Addr())
	if p.In.Index == 0 {
		c.step("source", "", Finding{
			Check: routeCheck, Severity: Fault, Message: fmt.Sprintf("the host has no route to %s", addr),
			Effect: "no reply reaches that machine", Remedy: "add a route to it; `ip rule` and `ip route show table all` list what there is",
		})
		return false
	}
	c.step("source", fmt.Sprintf("if %s sends it to this host, it comes in by %s", addr, p.In.Name))
	return true
}

// entrance returns the link by which another machine's packets are taken to come in: the one
// whose subnet or tunnel it is in, else the one with the address that it aims at, else its route's.
func (e *exam) entrance(client, aim netip.Addr) trace.Link {
	routed := e.routeLink(towards(client))
	if e.isNeighbour(routed, client) {
		return routed
	}
	for _, leadsIn := range []func(externalAddress) bool{
		func(x externalAddress) bool { return x.prefix.Contains(client) },
		func(x externalAddress) bool { return x.isTunnel() && x.link == routed },
		func(x externalAddress) bool { return x.prefix.Addr() == aim },
	} {
		if at := slices.IndexFunc(e.external, leadsIn); at >= 0 {
			return e.external[at].link
		}
	}
	return routed
}

// fromContainer starts in a container, and reports whether the connection comes to the host.
func (c *connection) fromContainer(from end) (leaves bool) {
	r, p := from.attachments[0].Record, &c.first
	var route link.Route
	var by trace.Link
	var found []Finding
	entered := c.within(r, func(in container) {
		var err error
		route, err = in.sandbox.Lookup(link.Query{Protocol: p.Protocol, Src: netip.AddrPortFrom(from.addr, clientPort), Dst: p.Dst})
		if c.failed(err) || route.Discards {
			return
		}
		by, p.Src = trace.Link{Name: in.sandbox.Name(route.Index), Index: route.Index}, netip.AddrPortFrom(cmp.Or(from.addr, route.Source), clientPort)
		own := trace.Packet{Protocol: p.Protocol, Src: p.Src, Dst: p.Dst, Out: by, FromHost: true}
		if proxy := in.tracer.DNAT(trace.Output, own, math.MaxInt32); proxy != nil {
			found = append(found, unjudged("dnat", "the container redirects it, by "+redirection(*proxy), "the later steps hold only if it is passed on as it is", "see the logs of the container's proxy"))
		}
		found = append(found, in.drops(own)...)
	})
	c.client = c.holder(p.Src.Addr())
	switch {
	case !entered:
		c.step("source", "", outOfReach(r)...)
	case route.Discards:
		f := noWayOut(r, p.Dst.Addr())
		f.Severity = Fault
		c.step("source", "", f)
	case route.Local:
		c.step("source", "it stays within the container", found...)
		c.followInside(&c.Path, r, []trace.Packet{*p}, nil)
	case c.client == nil || c.client.IfName != by.Name:
		c.step("source", "", unjudged("container-route", fmt.Sprintf("%s sends it by its link %s, from %s, which gangway did not set up so", r, by.Name, p.Src.Addr()),
			"doctor cannot follow it from there", "see `ip route` in the container"))
	default:
		n := c.networkOf(c.client)
		p.In = c.linkOf(n, p.Src.Addr())
		p.Bridged = n.Bridge != "" && !c.isOwn(cmp.Or(route.Via, p.Dst.Addr())) && !route.Via.IsLinkLocalUnicast()
		if p.Bridged && route.Via.IsValid() && !n.LAN() && c.holder(route.Via) == nil {
			found = append(found, c.vacant(n, route.Via))
		}
		c.step("source", fmt.Sprintf("the container sends it from %s by %s", p.Src.Addr(), by.Name), append(c.inside(c.client), found...)...)
		return true
	}
	return false
}
