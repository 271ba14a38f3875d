package attach

import (
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// While a cluster has any NetworkPolicy, the Kubernetes agent's tables close every
// veth that it has not given rules.

// agentPatience bounds an ADD's wait for those, which usually take milliseconds.
const agentPatience = 10 * time.Second

// networkPolicy returns nil on a host that has none.
func networkPolicy(h *inventory.Host) (*policy.Enforcer, error) {
	table, err := h.Ruleset.Table(ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: overlay.PolicyTable})
	if err != nil || !table.Exists {
		return nil, err
	}
	return policy.NewEnforcer(overlay.PolicyTable, h.Tables.Conn), nil
}

// awaitNetworkPolicy keeps a pod from becoming ready with no network. It goes by the
// kernel and not by needsAgent, since the runtime may hold an earlier conflist.
func awaitNetworkPolicy(h *inventory.Host, veth string) error {
	began := time.Now()
	for pause := time.Millisecond; ; pause = min(pause+time.Millisecond, 100*time.Millisecond) {
		enforcer, err := networkPolicy(h)
		if enforcer == nil {
			return err
		}
		if applied, err := enforcer.Has(policy.Workload{Veth: veth}); applied || err != nil {
			return err
		}
		agent, err := daemon.Find(daemon.Kubernetes)
		if err != nil {
			return err
		}
		if agent == nil || time.Since(began) > agentPatience {
			return cnierr.New(types.ErrTryAgainLater, "the cluster has NetworkPolicy, so the pod would have no network until gangway-agent gives it its rules: %s; "+
				"if this lasts, read the log of this node's pod in the DaemonSet gangway", whyNotApplied(agent))
		}
		time.Sleep(pause)
	}
}

func whyNotApplied(agent *daemon.Status) string {
	if agent == nil {
		return "the agent does not run"
	}
	if lost, ok := agent.Warnings[daemon.LostAPI]; ok {
		return lost.Message
	}
	if agent.Problems != nil {
		return "the agent is not ready (" + strings.Join(agent.Problems, "; ") + ")"
	}
	return "the agent is stuck, or the API server has no such pod on this node"
}

// addNetworkPolicies adds to statuses what NetworkPolicy makes of each pod.
func addNetworkPolicies(h *inventory.Host, statuses map[string]PolicyStatus, attachments []Attachment) error {
	enforcer, err := networkPolicy(h)
	if enforcer == nil {
		return err
	}
	selecting, err := daemon.LoadPodPolicies()
	if err != nil {
		return err
	}
	for _, a := range attachments {
		status := statuses[a.Name]
		if a.Life == Alive {
			status.NetworkPolicies = selecting[a.Name]
			drops, err := enforcer.DropsAt(kernel.Addrs(a.Addresses))
			if err != nil {
				return err
			}
			for d, count := range drops {
				status.Drops[d] += count
			}
		}
		statuses[a.Name] = status
	}
	return nil
}
