package kube

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

const (
	conflistName = "10-gangway.conflist"
	// networkName is that of the example for nodes set up by hand, whose pods and leases then carry over.
	networkName = "kubernetes"
	bridgeName  = "gw-" + networkName
)

// entry is gangway's entry in the conflist.
type entry struct {
	Type         string          `json:"type"`
	Capabilities map[string]bool `json:"capabilities"`
	SpoofCheck   bool            `json:"ipspoofchk,omitzero"`
	NeedsAgent   bool            `json:"needsAgent,omitzero"`
	mesh.Network
	IPAM struct {
		Ranges [][]ipamRange `json:"ranges"`
	} `json:"ipam"`
}

type ipamRange struct {
	Subnet netip.Prefix `json:"subnet"`
}

// newEntry returns what of the entry follows from the nodes.
func newEntry(subnets []netip.Prefix, network mesh.Network) entry {
	e := entry{Type: "gangway", Capabilities: map[string]bool{"portMappings": true, "bandwidth": true}, Network: network}
	for _, subnet := range subnets {
		e.IPAM.Ranges = append(e.IPAM.Ranges, []ipamRange{{subnet}})
	}
	return e
}

func (e entry) encode(others ...any) ([]byte, error) {
	data, err := json.MarshalIndent(map[string]any{"cniVersion": "1.0.0", "name": networkName, "plugins": append([]any{e}, others...)}, "", "  ")
	return append(data, '\n'), err
}

// conflist returns the file that has only this entry.
func (e entry) conflist() (*validate.File, error) {
	data, err := e.encode()
	if err != nil {
		return nil, err
	}
	file := validate.Check(conflistName, data)
	return file, file.Err()
}

// setUp gives the node the bridge and rules of a conflist, so that it forwards
// for Services before it has a pod.
func setUp(file *validate.File) error {
	request := *file.Entries[0].Request
	request.Interface.SpoofCheck = false // its table is the pods', and a repair removes it from a node with none
	_, err := attach.With(func(h *attach.Host) (bool, error) { return h.Resident().SetUp(&request) })
	return err
}

// installConflist keeps the entries that others have added to the file.
func (a *agent) installConflist(e entry) error {
	path := filepath.Join(a.ConfDir, conflistName)
	old, _ := os.ReadFile(path)
	data, err := e.encode(laterEntries(old)...)
	if err != nil {
		return err
	}
	// Istio lays the file out in its own way, and would answer each write with another.
	if reflect.DeepEqual(decoded(old), decoded(data)) {
		data = old
	}
	a.loop.Warn("multus", multusWarning(a.ConfDir, data))
	if !bytes.Equal(data, old) {
		slog.Info("writing the conflist", "path", path)
	} else if bytes.Equal(data, a.conflist) {
		return nil
	}
	if err := install.AgentConflist(a.ConfDir, conflistName, data); err != nil {
		return err
	}
	a.conflist = data
	return nil
}
