package doctor

import (
	"fmt"
	"net/netip"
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
	external := e.externalAt(host.Addr())
	for _, x := range external {
		for _, peer := range x.peers {
			try(trace.Prerouting, trace.Packet{In: x.link}, peer, x.prefix.Addr())
		}
	}
	own := host.Addr()
	if len(external) > 0 {
		own = external[0].prefix.Addr()
	}
	if !own.IsUnspecified() {
		try(trace.Output, trace.Packet{Out: loopback, FromHost: true}, own, own)
	}
	return verdicts
}

// shadows finds other programs' DNAT that comes before gangway's.
func (e *exam) shadows(ports []published) []Finding {
	var found []Finding
	for _, p := range ports {
		for _, v := range e.redirects(p.Protocol, p.Host, nat.DNATPriority) {
			if v.To != p.Target.String() { // or it leads to the same place
				found = append(found, shadow(p, v))
			}
		}
	}
	return fold(found)
}

func shadow(p published, v trace.Verdict) Finding {
	f := Finding{
		Check: "shadowed-port", Severity: Fault, Network: p.owner.Network.Name,
		Message: fmt.Sprintf("%s is taken first by %s", p.Port(), redirection(v)),
		Effect:  fmt.Sprintf("connections do not reach %s", p.owner),
		Remedy:  "if the rule is stale, delete it; if not, publish another port", Commands: deletion(v),
	}
	if v.Unsure {
		f.Severity, f.Unjudged, f.Effect = Note, true, f.Effect+", unless a match that doctor cannot judge exempts them"
	}
	switch {
	case isService(v):
		f.Remedy, f.Commands = "give the Service another nodePort or the workload another host port; `kubectl get services -A` shows which has it", nil
	case passes(v, "DOCKER"):
		f.Remedy, f.Commands = fmt.Sprintf("publish another port, or stop the container that `docker ps --filter publish=%d` shows", p.Host.Port()), nil
	}
	if v.Hook == trace.Output {
		f.Message = "for the host's own connections, " + f.Message
	}
	return f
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
