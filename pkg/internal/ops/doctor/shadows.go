package doctor

import (
	"fmt"
	"net/netip"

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
	try := func(hook trace.Hook, p trace.Packet) {
		if v := e.tracer.DNAT(hook, p, priority); v != nil {
			verdicts = append(verdicts, *v)
		}
	}
	own := host.Addr()
	for _, x := range e.externalAt(own) {
		for _, peer := range x.peers {
			try(trace.Prerouting, x.packet(protocol, peer, host.Port()))
		}
		if own.IsUnspecified() {
			own = x.prefix.Addr()
		}
	}
	if !own.IsUnspecified() {
		try(trace.Output, trace.Packet{Protocol: protocol, Src: netip.AddrPortFrom(own, clientPort), Dst: netip.AddrPortFrom(own, host.Port()), Out: loopback, FromHost: true, ToHost: true})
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
	text := locate(v)
	if isService(v) {
		text = "a Kubernetes Service, through " + text
	}
	if v.To != "" && v.Table.Program == "" {
		text += ", which sends it to " + v.To
	}
	return text
}
