package doctor

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// podRules returns the zero value unless the agent enforces NetworkPolicy here.
func (e *exam) podRules(a attach.Attachment) policy.VethRules {
	if a.Life != attach.Alive || a.Busy || a.Network.Bridge == "" {
		return policy.VethRules{}
	}
	table, err := e.host.Ruleset().Table(ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: overlay.PolicyTable})
	if e.failed(err) || !table.Exists {
		return policy.VethRules{}
	}
	s, err := policy.NewEnforcer(overlay.PolicyTable, nft.New(e.host.Ruleset())).VethRules(a.Name)
	if e.failed(err) {
		return policy.VethRules{}
	}
	return s
}

// stoppedAgent finds a node that has NetworkPolicy, and no agent to apply it to new pods.
func (e *exam) stoppedAgent() []Finding {
	table, err := e.host.Ruleset().Table(ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: overlay.PolicyTable})
	if e.failed(err) || !table.Exists {
		return nil
	}
	if status, err := daemon.Find(daemon.Kubernetes); status != nil || err != nil {
		return nil
	}
	return []Finding{{
		Check: "agent", Severity: Fault, Message: "this node has NetworkPolicy, and gangway-agent does not run",
		Effect: "running pods keep their rules, and no new pod can start", Remedy: "read the log of this node's pod in the DaemonSet gangway",
	}}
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
