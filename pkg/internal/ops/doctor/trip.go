package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

// trip is what the host does with one connection: its client's packets, and the replies.
type trip struct{ forth, back leg }

// leg is one direction of a trip.
type leg struct {
	// Packet leaves by the link that it should, where that is known, so that a
	// wrong route is not also blamed on the firewall.
	trace.Packet
	route link.Route
	drops []trace.Verdict
}

// redirect applies to a first packet any DNAT that surely takes it, and returns
// the rule that does or may. One that leads to a range of servers is unsure.
func (e *exam) redirect(p *trace.Packet) *trace.Verdict {
	hook := trace.Prerouting
	if p.FromHost {
		hook = trace.Output
	}
	p.ToHost = e.isOwn(p.Dst.Addr())
	v := e.tracer.NAT(hook, p)
	if v == nil {
		return nil
	}
	to, _ := netip.ParseAddrPort(v.To)
	if addr, err := netip.ParseAddr(v.To); err == nil {
		to = netip.AddrPortFrom(addr, p.Dst.Port())
	} else if port, err := strconv.ParseUint(v.To, 10, 16); err == nil && p.ToHost {
		to = netip.AddrPortFrom(p.Dst.Addr(), uint16(port))
	}
	if !to.IsValid() {
		v.Unsure = true
	} else if !v.Unsure || v.Table.Own {
		p.Published, p.Dst, p.ToHost = p.Dst, to, e.isOwn(to.Addr())
	}
	return v
}

// travel follows a connection through the host from its first packet, which has
// had any DNAT. If that names no link to leave by, the kernel picks one.
func (e *exam) travel(first trace.Packet) *trip {
	forth := e.pass(first)
	back := e.pass(forth.Answer())
	later := back.Answer()
	forth.drops = append(forth.drops, e.pass(later).drops...)
	return &trip{forth, back}
}

// pass takes one packet through the hooks and the routing between them.
func (e *exam) pass(p trace.Packet) leg {
	l := leg{Packet: p}
	hook := func(h trace.Hook) { l.drops = append(l.drops, e.tracer.Drops(h, &l.Packet)...) }
	if p.Bridged && !e.filters(p.In.Name, p.Dst.Addr().Is6()) {
		l.route.Index = p.Out.Index
		return l
	}
	if p.FromHost {
		l.Out = e.socketLink(p)
		hook(trace.Output)
		l.Out = p.Out
	} else {
		hook(trace.Prerouting)
	}
	l.route.Index = p.Out.Index
	if !p.Bridged {
		l.route = e.lookup(queryOf(&l.Packet))
	}
	if l.Out.Index == 0 && !l.ToHost {
		l.Out = traceLink(e.byIndex[l.route.Index])
	}
	switch {
	case l.ToHost && l.FromHost:
		l.In, l.Out = loopback, loopback
		hook(trace.Postrouting)
		hook(trace.Prerouting)
		hook(trace.Input)
	case l.ToHost:
		hook(trace.Input)
	case l.Out.Index != 0:
		if !l.FromHost {
			hook(trace.Forward)
		}
		e.masquerade(&l.Packet)
		hook(trace.Postrouting)
	}
	return l
}

// socketLink returns the link that the host's own packet is routed to before any
// NAT. The output hook sees that link in every chain, even those after the NAT.
func (e *exam) socketLink(p trace.Packet) trace.Link {
	aimed := cmp.Or(p.Published, p.Dst)
	if p.Reply {
		aimed = p.Client()
	}
	switch {
	case e.isOwn(aimed.Addr()):
		return loopback
	case aimed == p.Dst && p.Out.Index != 0:
		return p.Out
	}
	p.Dst = aimed
	return e.routeLink(queryOf(&p))
}

// masquerade applies any SNAT to a first packet.
func (e *exam) masquerade(p *trace.Packet) {
	if p.Established {
		return
	}
	if v := e.tracer.NAT(trace.Postrouting, p); v != nil {
		named, _ := netip.ParseAddr(v.To)
		p.Masquerade = cmp.Or(named, e.lookup(link.Query{Dst: p.Dst, Out: p.Out.Index}).Source, e.addressOn(p.Out, p.Dst.Addr().Is6()).Addr())
	}
}

// queryOf describes p to the routing rules. They see a reply with the container's
// address as its source, since NAT puts the host's back only after routing.
func queryOf(p *trace.Packet) link.Query {
	q := link.Query{Protocol: p.Protocol, Src: p.Src, Dst: p.Dst}
	q.Mark, _ = p.Mark()
	if !p.FromHost {
		q.In = p.In.Index
	}
	return q
}

func (e *exam) lookup(q link.Query) link.Route {
	route, err := e.host.Links().Lookup(q)
	e.failed(err)
	return route
}

func (e *exam) match(q link.Query) link.Route {
	route, err := e.host.Links().Match(q)
	e.failed(err)
	return route
}

func (e *exam) filters(bridge string, ipv6 bool) bool {
	on, err := e.host.Links().Filters(bridge, ipv6)
	e.failed(err)
	return on
}

func fromTo(src, dst netip.Addr) link.Query {
	return link.Query{Src: netip.AddrPortFrom(src, 0), Dst: netip.AddrPortFrom(dst, 0)}
}

func towards(addr netip.Addr) link.Query { return link.Query{Dst: netip.AddrPortFrom(addr, 0)} }

// ownedBy returns the verdicts of gangway's own tables, or those of other programs'.
func ownedBy(gangway bool, verdicts []trace.Verdict) []trace.Verdict {
	return slices.DeleteFunc(slices.Clone(verdicts), func(v trace.Verdict) bool { return v.Table.Own != gangway })
}

// stops reports whether any of verdicts surely drops its packet.
func stops(verdicts []trace.Verdict) bool {
	return slices.ContainsFunc(verdicts, func(v trace.Verdict) bool { return !v.Unsure })
}
