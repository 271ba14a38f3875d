package doctor

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// deadPorts is what following each of r's ports would add to the checks of the whole host.
// flows are those of r's network.
func (e *exam) deadPorts(r *store.Record, flows []flow) []Finding {
	arrivals := map[netip.AddrPort][]trace.Packet{}
	for _, f := range flows {
		if f.kind == toPort && f.owner == r {
			p := f.samples[0].forth.Packet
			for _, addr := range []netip.Addr{p.Published.Addr(), anyAddress(p.Published.Addr()), {}} {
				at := netip.AddrPortFrom(addr, p.Published.Port())
				arrivals[at] = append(arrivals[at], p)
			}
		}
	}
	served := map[uint16]bool{}
	for _, p := range e.publishedBy(r) {
		served[p.Host.Port()] = true
	}
	var found []Finding
	var unreached []string
	reached := map[netip.AddrPort][]trace.Packet{}
	for port := range r.Ports.All() {
		at := netip.AddrPortFrom(port.HostIP, port.HostPort)
		_, hasFamily := r.Addr(port.HostIP.Is6())
		switch address := e.hostAddress(r, port); {
		case Worst(address) == Fault && hasFamily:
			found = append(found, address...)
		case address != nil: // it is for the host alone, or for a family that runtimes ask for and r lacks
		case !served[port.HostPort]:
		case arrivals[at] == nil:
			unreached = append(unreached, port.String())
		default:
			reached[at] = arrivals[at]
		}
	}
	if unreached != nil {
		found = append(found, noClient(r, unreached...))
	}
	if len(reached) > 0 {
		found = append(found, e.unanswered(r, reached)...)
	}
	return fold(found)
}

// unanswered notes the ports that r itself answers in no protocol and no family.
// That is the workload's own affair, and may be only for now, so it is no fault of the host's.
func (e *exam) unanswered(r *store.Record, arrivals map[netip.AddrPort][]trace.Packet) []Finding {
	var dead []string
	e.within(r, func(sandbox *link.Sandbox, tracer *trace.Tracer) error {
		inner, err := sandbox.Link(r.IfName)
		if inner == nil {
			return err
		}
		listeners := map[config.Protocol][]sockets.Listener{}
		answers := func(arrival trace.Packet) bool {
			p := trace.Packet{Protocol: arrival.Protocol, Src: arrival.Client(), Dst: arrival.Dst, In: traceLink(inner), ToHost: true}
			if _, read := listeners[p.Protocol]; !read {
				listeners[p.Protocol], err = sockets.Listeners(p.Protocol, 1, math.MaxUint16)
				e.failed(err)
			}
			return tracer.DNAT(trace.Prerouting, p, math.MaxInt32) != nil ||
				slices.ContainsFunc(listeners[p.Protocol], func(l sockets.Listener) bool { return takes(l, p.Dst) }) && Worst(ownFirewall(r, tracer, p)) != Fault
		}
		for _, at := range slices.SortedFunc(maps.Keys(arrivals), netip.AddrPort.Compare) {
			if !slices.ContainsFunc(arrivals[at], answers) {
				dead = append(dead, fmt.Sprint(at.Port()))
			}
		}
		return nil
	})
	if dead == nil {
		return nil
	}
	return []Finding{{
		Check: "unanswered", Severity: Note, Network: r.Network.Name, Message: fmt.Sprintf("%s does not answer on its host port %s", r, some(slices.Compact(dead))),
		Effect: "connections arrive, and nothing listens for them or the container's own firewall drops them",
		Remedy: "if it should answer, `gangway doctor --port PORT` says why it does not",
	}}
}
