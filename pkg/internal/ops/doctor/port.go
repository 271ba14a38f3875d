package doctor

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Step is one stretch of the way to a port.
type Step struct {
	Name   string   `json:"name"`
	Status Severity `json:"status"`
	// Message says what holds. It is empty if the step has a fault.
	Message  string    `json:"message"`
	Findings []Finding `json:"findings"`
}

// Path is the way from a host port to one container, or that of one connection.
type Path struct {
	Port        string `json:"port"`
	ContainerID string `json:"containerID"`
	Steps       []Step `json:"steps"`
	// From and To are set for a connection that was asked about.
	From string `json:"from,omitzero"`
	To   string `json:"to,omitzero"`
}

func (p *Path) step(name, holds string, findings ...Finding) {
	s := Step{name, Worst(findings), holds, complete(findings)}
	if s.Status == Fault {
		s.Message = ""
	}
	p.Steps = append(p.Steps, s)
}

// Findings returns those of every step.
func (p Path) Findings() []Finding {
	var all []Finding
	for _, s := range p.Steps {
		all = append(all, s.Findings...)
	}
	return all
}

// Follow goes from a host port to the sockets behind it. With a protocol of 0
// it follows those that the container listens in, or else the first that is
// published, since Nomad publishes every port in both TCP and UDP.
func Follow(h *attach.Host, confDirs []string, port uint16, protocol config.Protocol) ([]Path, error) {
	return steadily(h, confDirs, func(e *exam) ([]Path, error) { return e.withUnread(e.paths(port, protocol)), nil }, func([]Path) bool { return false })
}

func (e *exam) paths(port uint16, protocol config.Protocol) []Path {
	var paths, departed []Path
	for _, a := range slices.Concat(e.view.Attachments, e.running) {
		var wanted []config.Port
		for p := range a.Ports.All() {
			if p.HostPort == port && (protocol == 0 || p.Protocol == protocol) {
				wanted = append(wanted, p)
			}
		}
		if wanted == nil {
			continue
		}
		stopped := Path{Port: wanted[0].String(), ContainerID: a.ContainerID}
		switch stopped.step("published", "", e.unavailable(a)...); stopped.Steps[0].Status {
		case OK:
			paths = append(paths, e.followAll(a, wanted)...)
		case Note:
			paths = append(paths, stopped)
		case Fault:
			departed = append(departed, stopped)
		}
	}
	if paths != nil {
		return paths
	}
	if departed != nil {
		return departed
	}
	return []Path{e.unpublished(port, protocol)}
}

// followAll follows those of ports that a listens on, or else the first.
func (e *exam) followAll(a attach.Attachment, ports []config.Port) (paths []Path) {
	followed := slices.DeleteFunc(slices.Clone(ports), func(p config.Port) bool { return !e.listens(a.Record, p.Protocol, p.ContainerPort) })
	if len(followed) == 0 {
		followed = ports[:1]
	}
	for _, p := range followed {
		paths = append(paths, e.follow(a, p)...)
	}
	return paths
}

// follow returns the path to a, or none if the container's other network serves the port.
func (e *exam) follow(a attach.Attachment, port config.Port) []Path {
	r, path := new(*a.Record), Path{Port: port.String(), ContainerID: a.ContainerID}
	r.Ports = kernel.FoldPorts([]config.Port{port})
	ports := e.publishedBy(r)
	if ports == nil && len(nat.PortElements(&r.Attachment)) > 0 {
		return nil
	}
	var targets []string
	for _, p := range ports {
		targets = append(targets, p.Target.String())
	}
	n := e.networkOf(r)
	path.step("published", fmt.Sprintf("leads to %s in %s", some(targets), r), slices.Concat(e.hostAddress(r, port), conditions(n, ports), broadcastPorts(n, ports), absence(a))...)
	e.followRules(&path, r)
	path.step("dnat", "no other program takes the port first", e.shadows(ports)...)
	flows := e.portFlows(n, ports)
	arrivals := e.arrivals(ports, flows)
	if flows == nil {
		path.step("firewall", "", noClient(r, port.String())...)
	} else {
		e.followFirewall(&path, e.obstacles(n, flows))
	}
	policySteps := len(path.Steps)
	e.followPolicy(&path, a, port)
	e.followNetworkPolicy(&path, a)
	// The rules have the last word, where they drop what no policy is known to.
	if closed := e.closedFlows(n, flows); closed != nil && len(path.Steps) == policySteps {
		path.step("policy", "", closed...)
	}
	routing, judged := e.routing(n, []*store.Record{r}, flows)
	if !judged {
		path.Steps = append(path.Steps, Step{"route", Note, "doctor cannot judge the routes until the faults above are mended", []Finding{}})
	} else if flows != nil || routing != nil {
		astray := func(p published) bool { return e.routeLink(towards(p.Target.Addr())) != e.linkOf(n, p.Target.Addr()) }
		path.step("route", "the host has its route to the container, and back to the client", slices.DeleteFunc(routing, func(f Finding) bool {
			return f.Check == "overlap" && !slices.ContainsFunc(ports, astray)
		})...)
	}
	e.followInside(&path, r, arrivals, e.inside(r, flows...))
	return []Path{path}
}

func noClient(r *store.Record, ports ...string) []Finding {
	return about(r.Network.Name, unjudged("no-client", fmt.Sprintf("doctor knows of no other machine that may connect to %s, so it judged no firewall and no route", some(ports)),
		"a fault there would go unseen", "name a client, as in `gangway doctor --from ADDRESS --to ADDRESS:PORT`"))
}

// hostAddress checks that a port published on one address can be reached there.
func (e *exam) hostAddress(r *store.Record, port config.Port) []Finding {
	f := Finding{Check: "host-address", Network: r.Network.Name, Remedy: "publish it on another address (hostIP; in Nomad, host_network)"}
	switch ip := port.HostIP; {
	case !slices.ContainsFunc(r.Addresses, func(a kernel.Address) bool { return !ip.IsValid() || a.Prefix.Addr().Is6() == ip.Is6() }):
		f.Severity, f.Message, f.Effect = Fault, fmt.Sprintf("%s has no address in the family of %s", r, ip), "the port leads nowhere"
	case ip.IsLoopback():
		f.Severity, f.Message, f.Effect = Note, fmt.Sprintf("the port is published on %s only", ip), "only the host itself can connect"
	case ip.IsValid() && !ip.IsUnspecified() && !slices.ContainsFunc(e.addresses, func(a link.Address) bool { return a.Prefix.Addr() == ip }):
		f.Severity, f.Message, f.Effect = Fault, fmt.Sprintf("port %d/%s is published on %s, which the host does not have", port.HostPort, port.Protocol, ip), "nobody can connect"
	default:
		return nil
	}
	return []Finding{f}
}

// unpublished says what else is known of a port that no container publishes.
func (e *exam) unpublished(port uint16, protocol config.Protocol) Path {
	path, protocols := Path{Port: fmt.Sprint(port)}, []config.Protocol{config.TCP, config.UDP}
	if protocol != 0 {
		path.Port, protocols = config.Port{Protocol: protocol, HostPort: port}.String(), []config.Protocol{protocol}
	}
	f := Finding{
		Check: "unpublished", Severity: Fault, Message: "no container publishes port " + path.Port, Effect: "connections to it reach none of gangway's containers",
		Remedy: "see `gangway ls` for the ports in use; if the workload asks for this one, `gangway validate` checks that its conflist takes portMappings",
	}
	for _, a := range e.view.Attachments {
		for p := range a.Ports.All() {
			if a.Life == attach.Alive && (p.ContainerPort == port && slices.Contains(protocols, p.Protocol) || p.HostPort == port) {
				f.Details = append(f.Details, fmt.Sprintf("%s publishes its port %d as %s", a, p.ContainerPort, p))
			}
		}
	}
	for _, protocol := range protocols {
		listeners, err := sockets.Listeners(protocol, port, port)
		e.failed(err)
		for _, l := range listeners {
			f.Details = append(f.Details, fmt.Sprintf("%s listens on %s/%s", l.Owner(), l.Addr, protocol))
		}
		for _, everywhere := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
			for _, v := range e.redirects(protocol, netip.AddrPortFrom(everywhere, port), math.MaxInt32) {
				f.Details = appendNew(f.Details, "it is taken by "+redirection(v))
			}
		}
	}
	path.step("published", "", f)
	return path
}
