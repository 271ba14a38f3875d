package kube

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"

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

func (e entry) conflist() (*validate.File, error) {
	data, err := json.MarshalIndent(map[string]any{"cniVersion": "1.0.0", "name": networkName, "plugins": []entry{e}}, "", "  ")
	if err != nil {
		return nil, err
	}
	file := validate.Check(conflistName, append(data, '\n'))
	return file, file.Err()
}

// refuseOtherConflist fails if the runtime would use another file in dir.
func refuseOtherConflist(dir string) error {
	paths, err := validate.ConfFiles(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, path := range paths {
		if validate.Loaded(path) && filepath.Base(path) < conflistName {
			return fmt.Errorf("%s sorts before %s, so the runtime would use it and not gangway; remove that network's DaemonSet, and then the file", path, conflistName)
		}
	}
	return nil
}

// setUp gives the node the bridge and rules of a conflist, so that it forwards
// for Services before it has a pod.
func setUp(file *validate.File) error {
	request := *file.Entries[0].Request
	request.Interface.SpoofCheck = false // its table is the pods', and a repair removes it from a node with none
	_, err := attach.With(func(h *attach.Host) (bool, error) { return h.SetUp(&request) })
	return err
}

// installConflist goes through the ledger, so that "gangway uninstall" removes the file.
func installConflist(file *validate.File, dir string) error {
	path := filepath.Join(dir, conflistName)
	if old, _ := os.ReadFile(path); bytes.Equal(old, file.Data) {
		return nil
	}
	ledger, err := install.Open(install.LedgerDir)
	if err != nil {
		return err
	}
	if err := errors.Join(ledger.Conflist(file, dir), ledger.Close()); err != nil {
		return err
	}
	slog.Info("wrote the conflist", "path", path)
	return nil
}
