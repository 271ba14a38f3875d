package doctor

import (
	"cmp"
	"fmt"
	"maps"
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

// container is the network namespace of one, while a thread is in it.
type container struct {
	*store.Record
	sandbox *link.Sandbox
	link    trace.Link
	tracer  *trace.Tracer
}

// followInside adds the steps within the container, where known is what is already
// known to be wrong. arrivals are first packets for one port, as they leave the host.
func (e *exam) followInside(path *Path, r *store.Record, arrivals []trace.Packet, known []Finding) {
	if len(arrivals) == 0 {
		return
	}
	if !e.within(r, func(c container) { c.receive(path, arrivals, e.listeners(arrivals[0].Protocol), known) }) {
		path.step("container", "the way into the container ends here", append(known, outOfReach(r)...)...)
	}
}

// receive is followInside for a container that has been entered.
func (c container) receive(path *Path, arrivals []trace.Packet, listeners []sockets.Listener, known []Finding) {
	var proxy *trace.Verdict
	for _, arrival := range arrivals {
		p := trace.Packet{Protocol: arrival.Protocol, Src: arrival.Client(), Dst: arrival.Dst, In: c.link, ToHost: true}
		if proxy = c.tracer.DNAT(trace.Prerouting, p, math.MaxInt32); proxy != nil {
			break
		}
		known = append(known, c.drops(p)...)
	}
	path.step("container", "its link, addresses and route back are in place, and nothing in it drops the connection", fold(known)...)
	if proxy != nil {
		path.step("listener", "the container hands the connection on, by "+redirection(*proxy))
		return
	}
	holds, found := listening("the container", arrivals, listeners)
	path.step("listener", holds, about(c.Network.Name, found...)...)
}

func outOfReach(r *store.Record) []Finding {
	return about(r.Network.Name, unjudged("unread", fmt.Sprintf("the network namespace of %s is not to be found", r),
		"its link, routes and listeners were not examined", "run doctor as root on the host, outside any container"))
}

// within calls visit in r's namespace, with the rules that it has, and reports whether that could be done.
func (e *exam) within(r *store.Record, visit func(container)) bool {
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
			inner, err := sandbox.Link(r.IfName)
			visit(container{r, sandbox, traceLink(inner), tracer})
			e.tracer.Unread = append(e.tracer.Unread, tracer.Unread...)
			return cmp.Or(err, tracer.Err)
		})
	})
}

// drops traces a connection that ends or begins in c, both ways, through c's own rules.
func (c container) drops(first trace.Packet) (found []Finding) {
	forth := c.tracer.LocalDrops(&first)
	for _, v := range append(forth, c.tracer.LocalDrops(new(first.Answer()))...) {
		f := Finding{
			Check: "container-firewall", Severity: Fault, Network: c.Network.Name, Message: fmt.Sprintf("in %s, %s drops the connection", c.Record, locate(v)),
			Effect: fmt.Sprintf("a client such as %s gets no answer", first.Src.Addr()), Remedy: fmt.Sprintf("allow port %d in the workload's own firewall", first.Dst.Port()),
		}
		if v.Unsure {
			f.Severity, f.Unjudged, f.Effect = Note, true, fmt.Sprintf("a client such as %s may get no answer", first.Src.Addr())
		}
		found = append(found, f)
	}
	return found
}

// listeners returns those of the calling thread's namespace.
func (e *exam) listeners(protocol config.Protocol) []sockets.Listener {
	listeners, err := sockets.Listeners(protocol, 1, math.MaxUint16)
	e.failed(err)
	return listeners
}

// listens reports whether anything in r listens on a port.
func (e *exam) listens(r *store.Record, protocol config.Protocol, port uint16) bool {
	var listeners []sockets.Listener
	e.enter(r, func(sandbox *link.Sandbox) error {
		return sandbox.Do(func() error { listeners = e.listeners(protocol); return nil })
	})
	return slices.ContainsFunc(listeners, func(l sockets.Listener) bool { return l.Addr.Port() == port })
}

// listening compares where packets arrive with where their server, the container or the host, listens.
func listening(server string, arrivals []trace.Packet, listeners []sockets.Listener) (holds string, found []Finding) {
	port, protocol := arrivals[0].Dst.Port(), arrivals[0].Protocol
	var serving, here, otherPorts []string
	var unserved netip.Addr
	for _, p := range arrivals {
		target := p.Dst.Addr()
		takes := func(l sockets.Listener) bool {
			return l.Addr.Port() == port && (l.Addr.Addr() == target || l.Addr.Addr() == anyAddress(target) || l.DualStack)
		}
		if at := slices.IndexFunc(listeners, takes); at >= 0 {
			serving = appendNew(serving, listeners[at].Addr.String())
		} else {
			unserved = cmp.Or(unserved, target)
		}
	}
	if holds = server + " listens on " + some(serving); !unserved.IsValid() {
		return holds, nil
	}
	for _, l := range listeners {
		if l.Addr.Port() == port {
			here = appendNew(here, l.Addr.Addr().String())
		} else if !l.Addr.Addr().IsLoopback() {
			otherPorts = appendNew(otherPorts, fmt.Sprint(l.Addr.Port()))
		}
	}
	f := Finding{
		Check: "listener", Severity: Fault, Message: fmt.Sprintf("on port %d/%s %s listens on %s only", port, protocol, server, some(here)),
		Effect: fmt.Sprintf("connections arrive at %s, and are refused", unserved), Remedy: fmt.Sprintf("have the workload listen on %s", anyAddress(unserved)),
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

// deadPorts is what following each of r's ports would add to the checks of the whole host.
// flows are those of r's network.
func (e *exam) deadPorts(r *store.Record, flows []flow) (found []Finding) {
	arrivals := map[uint16][]trace.Packet{}
	for _, f := range flows {
		if p := &f.samples[0].forth.Packet; f.kind == toPort && f.owner == r {
			arrivals[p.Published.Port()] = append(arrivals[p.Published.Port()], *p)
		}
	}
	var unreached []string
	for _, p := range e.publishedBy(r) {
		address := e.hostAddress(r, p.Port())
		if Worst(address) == Fault {
			found = append(found, address...)
		} else if address == nil && arrivals[p.Host.Port()] == nil { // and it is not for the host alone
			unreached = appendNew(unreached, p.Port().String())
		}
	}
	if unreached != nil {
		found = append(found, noClient(r, unreached...)...)
	}
	if len(arrivals) > 0 {
		found = append(found, e.unanswered(r, arrivals)...)
	}
	return found
}

// unanswered notes the ports that r itself answers in no protocol and no family.
// That is the workload's own affair, and may be only for now, so it is no fault of the host's.
func (e *exam) unanswered(r *store.Record, arrivals map[uint16][]trace.Packet) []Finding {
	var dead []string
	e.within(r, func(c container) {
		listeners := map[config.Protocol][]sockets.Listener{}
		answers := func(p trace.Packet) bool {
			if _, read := listeners[p.Protocol]; !read {
				listeners[p.Protocol] = e.listeners(p.Protocol)
			}
			var path Path
			c.receive(&path, []trace.Packet{p}, listeners[p.Protocol], nil)
			return Worst(path.Findings()) != Fault
		}
		for _, port := range slices.Sorted(maps.Keys(arrivals)) {
			if !slices.ContainsFunc(arrivals[port], answers) {
				dead = append(dead, fmt.Sprint(port))
			}
		}
	})
	if dead == nil {
		return nil
	}
	return []Finding{{
		Check: "unanswered", Severity: Note, Network: r.Network.Name, Message: fmt.Sprintf("%s does not answer on its host port %s", r, some(dead)),
		Effect: "connections arrive, and nothing listens for them or the container's own firewall drops them",
		Remedy: "if it should answer, `gangway doctor --port PORT` says why it does not",
	}}
}
