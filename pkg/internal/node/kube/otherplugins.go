package kube

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// Other programs share the runtime's folder. Istio and Linkerd append their entry
// to gangway's conflist. Multus puts a file ahead of it, and calls gangway itself.

// cniConfig is any file in that folder, as far as the agent reads it.
type cniConfig struct {
	Type    string      `json:"type"`
	Plugins []cniConfig `json:"plugins"`
	// Multus is given its first network as a copy, or by a name or a path.
	Delegates      []any  `json:"delegates"`
	ClusterNetwork string `json:"clusterNetwork"`
}

// readMultus returns nil for a file that is not Multus's.
func readMultus(path string) *cniConfig {
	var c cniConfig
	data, _ := os.ReadFile(path)
	_ = json.Unmarshal(data, &c) // what cannot be read has no type
	if len(c.Plugins) > 0 {
		c = c.Plugins[0]
	}
	if c.Type != "multus" && c.Type != "multus-shim" {
		return nil
	}
	return &c
}

// filesAhead returns the files in dir that the runtime prefers to gangway's.
func filesAhead(dir string) ([]string, error) {
	paths, err := validate.ConfFiles(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !validate.Loaded(path) || filepath.Base(path) >= conflistName }), err
}

// refuseOtherConflist fails if the runtime, or Multus, would use another network's file in dir.
func refuseOtherConflist(dir string) error {
	paths, err := filesAhead(dir)
	for _, path := range paths {
		if readMultus(path) == nil {
			return fmt.Errorf("%s sorts before %s, so the runtime would use it and not gangway; remove that network's DaemonSet, and then the file", path, conflistName)
		}
	}
	return err
}

// multusWarning returns nil unless Multus gives pods another conflist than own.
func multusWarning(dir string, own []byte) *daemon.Warning {
	paths, _ := filesAhead(dir) // refuseOtherConflist reports that
	if len(paths) == 0 {
		return nil
	}
	if multus := readMultus(paths[0]); multus == nil || multus.uses(own) {
		return nil
	}
	return &daemon.Warning{
		Message: fmt.Sprintf("Multus does not use the present %s, according to %s", conflistName, paths[0]),
		Effect:  "new pods get another network, or old settings that may let them start before their NetworkPolicy",
		Remedy:  fmt.Sprintf("give Multus \"clusterNetwork\": %q in place of \"delegates\", or restart its pod on this node", filepath.Join(dir, conflistName)),
	}
}

// uses goes by a path's last part, since Multus sees the folder under another name.
func (multus *cniConfig) uses(conflist []byte) bool {
	if name := multus.ClusterNetwork; name != "" {
		namesFile := strings.HasPrefix(name, "/") && validate.Loaded(name)
		return !namesFile || filepath.Base(name) == conflistName
	}
	return len(multus.Delegates) > 0 && reflect.DeepEqual(multus.Delegates[0], decoded(conflist))
}

// decoded returns nil for what is no JSON.
func decoded(data []byte) (value any) {
	_ = json.Unmarshal(data, &value)
	return value
}

// laterEntries returns the entries of a conflist that follow gangway's.
func laterEntries(conflist []byte) []any {
	var list struct{ Plugins []json.RawMessage }
	_ = json.Unmarshal(conflist, &list) // a broken file is replaced whole
	var later []any
	for _, raw := range slices.Backward(list.Plugins) {
		var entry struct{ Type string }
		if json.Unmarshal(raw, &entry) == nil && entry.Type == "gangway" {
			return later
		}
		later = slices.Insert(later, 0, any(raw))
	}
	return nil
}
