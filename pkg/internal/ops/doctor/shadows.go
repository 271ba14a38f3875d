package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

var loopback = trace.Link{Name: "lo", Index: link.LoopbackIndex}

// redirects returns the DNAT rules, up to a priority, that take connections to
// host: other machines' first, then the host's own.
func (e *exam) redirects(protocol config.Protocol, host netip.AddrPort, priority int32) []trace.Verdict {
	var verdicts []trace.Verdict
	try := func(hook trace.Hook, p trace.Packet, from, to netip.Addr) {
		p.Protocol, p.Src, p.Dst, p.ToHost = protocol, netip.AddrPortFrom(from, clientPort), netip.AddrPortFrom(to, host.Port()), true
		if v := e.tracer.DNAT(hook, p, priority); v != nil {
			verdicts = append(verdicts, *v)
		}
	}
	doors := e.doorsAt(host.Addr())
	for _, d := range doors {
		for _, peer := range d.peers {
			try(trace.Prerouting, trace.Packet{In: d.link}, peer, d.prefix.Addr())
		}
	}
	own := host.Addr()
	if len(doors) > 0 {
		own = doors[0].prefix.Addr()
	}
	if !own.IsUnspecified() {
		try(trace.Output, trace.Packet{Out: loopback, FromHost: true}, own, own)
	}
	return verdicts
}

// shadows finds other programs' DNAT that comes before gangway's.
func (e *exam) shadows(ports []published) []Finding {
	type shadow struct {
		trace.Verdict
		first published
		ports []string
	}
	var all []*shadow
	for _, p := range ports {
		for _, v := range e.redirects(p.Protocol, p.Host, nat.DNATPriority) {
			if v.To == p.Target.String() {
				continue // it leads to the same place
			}
			at := slices.IndexFunc(all, func(s *shadow) bool {
				return s.Table == v.Table && s.Place().Chain == v.Place().Chain && s.Place().Number == v.Place().Number && s.first.owner == p.owner
			})
			if at < 0 {
				at, all = len(all), append(all, &shadow{Verdict: v, first: p})
			}
			if s, name := all[at], p.Port().String(); len(s.ports) == 0 || s.ports[len(s.ports)-1] != name {
				s.ports = append(s.ports, name)
			}
		}
	}
	var found []Finding
	for _, s := range all {
		f := Finding{
			Check: "shadowed-port", Severity: Fault, Network: s.first.owner.Network.Name,
			Message: fmt.Sprintf("%s is taken first by %s", some(s.ports), redirection(s.Verdict)),
			Effect:  fmt.Sprintf("connections do not reach %s", s.first.owner),
			Remedy:  "if the rule is stale, delete it; if not, publish another port", Commands: deletion(s.Verdict),
		}
		if s.Hook == trace.Output {
			f.Effect = "the host's own " + f.Effect
		}
		if s.Unsure {
			f.Severity, f.Unjudged, f.Effect = Note, true, f.Effect+", unless a match that doctor cannot judge exempts them"
		}
		switch {
		case isService(s.Verdict):
			f.Remedy, f.Commands = "give the Service another nodePort or the workload another host port; `kubectl get services -A` shows which has it", nil
		case passes(s.Verdict, "DOCKER"):
			f.Remedy, f.Commands = fmt.Sprintf("publish another port, or stop the container that `docker ps --filter publish=%d` shows", s.first.Host.Port()), nil
		}
		found = append(found, f)
	}
	return found
}

func isService(v trace.Verdict) bool { return passes(v, "KUBE-") || v.Table.Name == "kube-proxy" }

// redirection says whose DNAT v is, and where it leads.
func redirection(v trace.Verdict) string {
	var text strings.Builder
	if isService(v) {
		text.WriteString("a Kubernetes Service, through ")
	}
	text.WriteString(locate(v))
	if v.To != "" && v.Table.Program == "" {
		text.WriteString(", which sends it to " + v.To)
	}
	return text.String()
}
