package daemon

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
)

// podPoliciesPath outlives the agent, as the policies in the kernel do.
const podPoliciesPath = Dir + "/networkpolicies.json"

// PodPolicies has the names of the NetworkPolicies that select each pod, by the
// name of its attachment. Only the Kubernetes agent knows them.
type PodPolicies map[string][]string

// Save writes p, if that is a change.
func (p PodPolicies) Save() error {
	data, err := json.Marshal(p)
	if old, _ := os.ReadFile(podPoliciesPath); err != nil || bytes.Equal(old, data) {
		return err
	}
	return atomicfile.File{Data: data, Mode: 0o600}.Write(podPoliciesPath)
}

// LoadPodPolicies returns none on a host that has no such agent.
func LoadPodPolicies() (p PodPolicies, err error) {
	data, err := os.ReadFile(podPoliciesPath)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &p)
	}
	return p, err
}
