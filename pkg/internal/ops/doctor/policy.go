package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
)

func unreadPolicies() (found []Finding) {
	for _, fault := range files.Unread(files.Dir) {
		message, remedy, _ := strings.Cut(fault.Message, "; ")
		found = append(found, Finding{
			Check: "policy", Severity: Fault, Message: fault.File + " " + message,
			Effect: "the workloads that it is meant to limit may be open", Remedy: remedy,
		})
	}
	return found
}

// followPolicy adds a step for a container whose ingress is limited.
func (e *exam) followPolicy(path *Path, a attach.Attachment, port config.Port) {
	statuses, err := e.host.Policies(a)
	e.failed(err)
	status := statuses[a.Name]
	var limiting, admitted []string
	for _, p := range status.Selecting {
		if !p.Limits[policy.Ingress] {
			continue
		}
		limiting = append(limiting, fmt.Sprintf("%q (%s)", p.Name, p.File))
		for _, rule := range p.Rules[policy.Ingress] {
			if !coversPort(rule, port) {
				continue
			}
			if len(rule.Peers) == 0 {
				path.step("policy", fmt.Sprintf("policy %q lets anyone in", p.Name))
				return
			}
			for _, peer := range rule.Peers {
				if peer.Kind != policy.Host {
					admitted = appendNew(admitted, describePeer(peer))
				}
			}
		}
	}
	if limiting == nil {
		return
	}
	subject := fmt.Sprintf("port %d/%s of %s", port.ContainerPort, port.Protocol, a)
	f := Finding{
		Check: "policy", Severity: Fault, Network: a.Network.Name,
		Message: fmt.Sprintf("%s is closed by policy %s", subject, strings.Join(limiting, ", ")),
		Details: []string{fmt.Sprintf("its policies have dropped %d incoming packets", status.Drops[policy.Ingress])},
		Effect:  "only the host itself can connect",
		Remedy:  fmt.Sprintf("to let others in, add an ingress rule with the container's own port, \"%d/%s\", and run `gangway repair`", port.ContainerPort, port.Protocol),
	}
	if admitted != nil {
		f.Severity, f.Effect = Note, "only the host and these can connect: "+strings.Join(admitted, "; ")
		f.Message = fmt.Sprintf("%s is limited by policy %s", subject, strings.Join(limiting, ", "))
	}
	path.step("policy", "a policy lets some clients in", f)
}

func coversPort(rule policy.Rule, port config.Port) bool {
	return len(rule.Ports) == 0 || slices.ContainsFunc(rule.Ports, func(p policy.Port) bool {
		return p.Protocol.String() == port.Protocol.String() && p.First <= port.ContainerPort && port.ContainerPort <= p.Last
	})
}

func describePeer(peer policy.Peer) string {
	switch {
	case peer.Kind == policy.SameNamespace:
		return "containers in its own namespace"
	case peer.Kind == policy.Outside:
		return "other machines"
	case peer.Kind == policy.Group:
		return peer.Group
	case len(peer.Except) > 0:
		return fmt.Sprintf("%s except %v", peer.CIDR, peer.Except)
	}
	return peer.CIDR.String()
}
