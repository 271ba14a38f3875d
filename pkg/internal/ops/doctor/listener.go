package doctor

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// followInside adds the steps within the container, where known is what is
// already known to be wrong. ports are one port in each of its families.
func (e *exam) followInside(path *Path, r *state.Record, ports []published, known []Finding) {
	if len(ports) == 0 {
		return
	}
	var listeners []sockets.Listener
	var proxy *trace.Verdict
	entered := e.enter(r, func(sandbox *link.Sandbox) error {
		inner, err := sandbox.Link(r.IfName)
		if err != nil {
			return err
		}
		return sandbox.Do(func() error {
			var drops []Finding
			if drops, proxy, err = e.ownFirewall(r, ports, traceLink(inner)); err == nil {
				known = append(known, drops...)
				listeners, err = sockets.Listeners(ports[0].Protocol, 1, math.MaxUint16)
			}
			return err
		})
	})
	if !entered {
		path.step("container", "the way into the container ends here", Finding{
			Check: "unread", Severity: Note, Network: r.Network.Name, Message: fmt.Sprintf("the network namespace of %s is not to be found", r),
			Effect: "its link and its listeners were not examined", Remedy: "run doctor as root on the host, outside any container",
		})
		return
	}
	path.step("container", "its link and addresses are in place, and nothing in it drops the connection", known...)
	if proxy != nil {
		path.step("listener", "the container hands the connection on, by "+redirection(*proxy))
		return
	}
	holds, found := listening(r, ports, listeners)
	path.step("listener", holds, found...)
}

// ownFirewall traces ports through the rules of the calling thread's namespace.
// It also returns any redirect, such as a service mesh's.
func (e *exam) ownFirewall(r *state.Record, ports []published, in trace.Link) ([]Finding, *trace.Verdict, error) {
	reader, err := ruleset.Open()
	if err != nil {
		return nil, nil, err
	}
	defer reader.Close()
	tracer, err := trace.New(reader, ruleset.Table{})
	if err != nil {
		return nil, nil, err
	}
	var found []Finding
	for _, p := range ports {
		client := faraway(p.Target.Addr().Is6())
		if doors := e.doorsAt(p.Host.Addr()); len(doors) > 0 {
			client = doors[0].peers()[0]
		} else if held, _ := r.Addr(client.Is6()); held.Gateway.IsValid() {
			client = held.Gateway
		}
		packet := trace.Packet{Protocol: p.Protocol, Src: netip.AddrPortFrom(client, clientPort), Dst: p.Target, In: in, ToHost: true}
		if proxy := tracer.DNAT(trace.Prerouting, packet, math.MaxInt32); proxy != nil {
			return nil, proxy, tracer.Err()
		}
		for _, v := range append(tracer.Drops(trace.Prerouting, &packet), tracer.Drops(trace.Input, &packet)...) {
			f := Finding{
				Check: "container-firewall", Severity: Fault, Network: r.Network.Name, Message: "in the container, " + locate(v) + " drops the connection",
				Effect: fmt.Sprintf("a client such as %s gets no answer", client), Remedy: fmt.Sprintf("allow port %d in the workload's own firewall", p.Target.Port()),
			}
			if v.Unsure {
				f.Severity, f.Effect = Note, fmt.Sprintf("a client such as %s may get no answer", client)
			}
			found = append(found, f)
		}
	}
	return found, nil, tracer.Err()
}

// listening compares where ports lead with where the container listens.
func listening(r *state.Record, ports []published, listeners []sockets.Listener) (holds string, found []Finding) {
	port, protocol := ports[0].Target.Port(), ports[0].Protocol
	var here, serving, otherPorts []string
	var unserved []netip.Addr
	for _, l := range listeners {
		if l.Addr.Port() == port {
			here = appendNew(here, l.Addr.Addr().String())
		} else if !l.Addr.Addr().IsLoopback() {
			otherPorts = appendNew(otherPorts, fmt.Sprint(l.Addr.Port()))
		}
	}
	for _, p := range ports {
		target := p.Target.Addr()
		at := slices.IndexFunc(listeners, func(l sockets.Listener) bool {
			return l.Addr.Port() == port && (l.Addr.Addr() == target || l.Addr.Addr() == anyAddress(target) || l.DualStack)
		})
		if at < 0 {
			unserved = append(unserved, target)
		} else {
			serving = appendNew(serving, listeners[at].Addr.String())
		}
	}
	holds = "the container listens on " + some(serving)
	if unserved == nil {
		return holds, nil
	}
	f := Finding{
		Check: "listener", Severity: Fault, Network: r.Network.Name, Message: fmt.Sprintf("on port %d/%s the container listens on %s only", port, protocol, some(here)),
		Effect: fmt.Sprintf("connections arrive at %s, and are refused", unserved[0]), Remedy: fmt.Sprintf("have the workload listen on %s", anyAddress(unserved[0])),
	}
	switch {
	case serving != nil:
		f.Severity = Note
	case here == nil:
		f.Message = fmt.Sprintf("nothing listens on port %d/%s in the container", port, protocol)
		f.Remedy = "start the server, or publish the port that it listens on"
		if otherPorts != nil {
			f.Details = []string{"it listens on port " + some(otherPorts)}
		}
	}
	return holds, []Finding{f}
}
