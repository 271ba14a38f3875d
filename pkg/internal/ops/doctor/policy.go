package doctor

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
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

// hasNetworkPolicy reports whether the agent enforces that here.
func (e *exam) hasNetworkPolicy() bool {
	table, err := e.host.Ruleset().Table(ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: overlay.PolicyTable})
	return !e.failed(err) && table.Exists
}

// podRules returns the zero value for an attachment that NetworkPolicy does not concern.
func (e *exam) podRules(a attach.Attachment) policy.VethRules {
	if a.Life != attach.Alive || a.Busy || a.Network.Bridge == "" || !e.hasNetworkPolicy() {
		return policy.VethRules{}
	}
	rules, err := policy.NewEnforcer(overlay.PolicyTable, nft.New(e.host.Ruleset())).VethRules(a.Name)
	if e.failed(err) {
		return policy.VethRules{}
	}
	return rules
}

// closedPods finds the pods that the agent has not given their rules.
func (e *exam) closedPods(attachments ...attach.Attachment) []Finding {
	var found []Finding
	for _, a := range attachments {
		if e.podRules(a).Unknown {
			found = append(found, Finding{
				Check: "network-policy", Severity: Fault, Network: a.Network.Name, Message: fmt.Sprintf("gangway-agent has not applied NetworkPolicy to %s", a),
				Effect: "it is closed in both directions until then",
				Remedy: "see that the agent runs on this node and reaches the API server, and that the API server has the pod",
			})
		}
	}
	return fold(found)
}

// followNetworkPolicy adds a step for a pod that NetworkPolicy limits. Only the API server has the policies.
func (e *exam) followNetworkPolicy(path *Path, a attach.Attachment) {
	found := e.closedPods(a)
	if e.podRules(a).IngressLimited {
		found = append(found, Finding{
			Check: "network-policy", Severity: Note, Network: a.Network.Name, Message: fmt.Sprintf("a NetworkPolicy limits who may connect to %s", a),
			Effect: "only this node, and the clients that some policy allows, can connect", Remedy: "if a client is refused, read the policies of the pod's namespace",
			Commands: []string{shell("kubectl", "describe", "networkpolicy", "--namespace", a.Workload.Namespace)},
		})
	}
	if found != nil {
		path.step("network-policy", "a NetworkPolicy has a say in it", found...)
	}
}
