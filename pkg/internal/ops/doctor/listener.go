package doctor

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// followInside adds the steps within the container, where known is what is already
// known to be wrong. arrivals are first packets for one port, as they leave the host.
func (e *exam) followInside(path *Path, r *store.Record, arrivals []trace.Packet, known []Finding) {
	if len(arrivals) == 0 {
		return
	}
	var listeners []sockets.Listener
	var proxy *trace.Verdict
	entered := e.within(r, func(sandbox *link.Sandbox, tracer *trace.Tracer) (err error) {
		inner, err := sandbox.Link(r.IfName)
		if err != nil {
			return err
		}
		var found []Finding
		for _, arrival := range arrivals {
			p := trace.Packet{Protocol: arrival.Protocol, Src: arrival.Client(), Dst: arrival.Dst, In: traceLink(inner), ToHost: true}
			if proxy = tracer.DNAT(trace.Prerouting, p, math.MaxInt32); proxy != nil {
				break
			}
			found = append(found, ownFirewall(r, tracer, p)...)
		}
		known = append(known, fold(found)...)
		listeners, err = sockets.Listeners(arrivals[0].Protocol, 1, math.MaxUint16)
		return err
	})
	if !entered {
		path.step("container", "the way into the container ends here", append(known, outOfReach(r))...)
		return
	}
	path.step("container", "its link, addresses and route back are in place, and nothing in it drops the connection", known...)
	if proxy != nil {
		path.step("listener", "the container hands the connection on, by "+redirection(*proxy))
		return
	}
	holds, found := listening("the container", arrivals, listeners)
	for i := range found {
		found[i].Network = r.Network.Name
	}
	path.step("listener", holds, found...)
}

func outOfReach(r *store.Record) Finding {
	f := unjudged("unread", fmt.Sprintf("the network namespace of %s is not to be found", r),
		"its link, routes and listeners were not examined", "run doctor as root on the host, outside any container")
	f.Network = r.Network.Name
	return f
}

// within calls visit in r's namespace, with the rules that it has, and reports whether that could be done.
func (e *exam) within(r *store.Record, visit func(*link.Sandbox, *trace.Tracer) error) bool {
	return e.enter(r, func(sandbox *link.Sandbox) error {
		return sandbox.Do(func() error {
			reader, err := ruleset.Open()
			if err != nil {
				return err
			}
			defer reader.Close()
			tracer, err := trace.New(reader)
			if err != nil {
				return err
			}
			err = visit(sandbox, tracer)
			e.tracer.Unread = append(e.tracer.Unread, tracer.Unread...)
			return cmp.Or(err, tracer.Err())
		})
	})
}

// ownFirewall traces a connection that ends or begins in r, both ways, through r's own rules.
func ownFirewall(r *store.Record, tracer *trace.Tracer, first trace.Packet) []Finding {
	var verdicts []trace.Verdict
	pass := func(p *trace.Packet) {
		hooks := []trace.Hook{trace.Prerouting, trace.Input}
		if p.FromHost {
			hooks = []trace.Hook{trace.Output, trace.Postrouting}
		}
		for _, hook := range hooks {
			verdicts = append(verdicts, tracer.Drops(hook, p)...)
		}
	}
	pass(&first)
	reply := first.Answer()
	pass(&reply)
	var found []Finding
	for _, v := range verdicts {
		f := Finding{
			Check: "container-firewall", Severity: Fault, Network: r.Network.Name, Message: fmt.Sprintf("in %s, %s drops the connection", r, locate(v)),
			Effect: fmt.Sprintf("a client such as %s gets no answer", first.Src.Addr()), Remedy: fmt.Sprintf("allow port %d in the workload's own firewall", first.Dst.Port()),
		}
		if v.Unsure {
			f.Severity, f.Unjudged, f.Effect = Note, true, fmt.Sprintf("a client such as %s may get no answer", first.Src.Addr())
		}
		found = append(found, f)
	}
	return found
}

// listens reports whether anything in r listens on a port.
func (e *exam) listens(r *store.Record, protocol config.Protocol, port uint16) bool {
	var listeners []sockets.Listener
	e.enter(r, func(sandbox *link.Sandbox) error {
		return sandbox.Do(func() (err error) {
			listeners, err = sockets.Listeners(protocol, port, port)
			return err
		})
	})
	return len(listeners) > 0
}

func takes(l sockets.Listener, target netip.AddrPort) bool {
	return l.Addr.Port() == target.Port() && (l.Addr.Addr() == target.Addr() || l.Addr.Addr() == anyAddress(target.Addr()) || l.DualStack)
}

// listening compares where packets arrive with where their server, the container or the host, listens.
func listening(server string, arrivals []trace.Packet, listeners []sockets.Listener) (holds string, found []Finding) {
	port, protocol := arrivals[0].Dst.Port(), arrivals[0].Protocol
	var here, serving, otherPorts []string
	var unserved []netip.Addr
	for _, l := range listeners {
		if l.Addr.Port() == port {
			here = appendNew(here, l.Addr.Addr().String())
		} else if !l.Addr.Addr().IsLoopback() {
			otherPorts = appendNew(otherPorts, fmt.Sprint(l.Addr.Port()))
		}
	}
	for _, p := range arrivals {
		target := p.Dst.Addr()
		at := slices.IndexFunc(listeners, func(l sockets.Listener) bool { return takes(l, p.Dst) })
		if at < 0 {
			unserved = append(unserved, target)
		} else {
			serving = appendNew(serving, listeners[at].Addr.String())
		}
	}
	holds = server + " listens on " + some(serving)
	if unserved == nil {
		return holds, nil
	}
	f := Finding{
		Check: "listener", Severity: Fault, Message: fmt.Sprintf("on port %d/%s %s listens on %s only", port, protocol, server, some(here)),
		Effect: fmt.Sprintf("connections arrive at %s, and are refused", unserved[0]), Remedy: fmt.Sprintf("have the workload listen on %s", anyAddress(unserved[0])),
	}
	switch {
	case serving != nil:
		f.Severity = Note
	case here == nil:
		f.Message = fmt.Sprintf("nothing listens on port %d/%s in %s", port, protocol, server)
		f.Remedy = "start the server, or use the port that it listens on"
		if otherPorts != nil {
			f.Details = []string{"it listens on port " + some(otherPorts)}
		}
	}
	return holds, []Finding{f}
}
