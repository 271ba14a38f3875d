package daemon

import "github.com/gangway-cni/gangway/pkg/internal/atomicfile"

// podPoliciesPath outlives the agent, as the policies in the kernel do.
const podPoliciesPath = Dir + "/networkpolicies.json"

// PodPolicies has the names of the NetworkPolicies that select each pod, by the
// name of its attachment. Only the Kubernetes agent knows them.
type PodPolicies map[string][]string

// Save writes p, if that is a change.
func (p PodPolicies) Save() error { return atomicfile.WriteJSON(podPoliciesPath, p) }

// LoadPodPolicies returns none on a host that has no such agent.
func LoadPodPolicies() (p PodPolicies, err error) {
	_, err = atomicfile.ReadJSON(podPoliciesPath, &p)
	return p, err
}
