package install

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// usualConfDirs are where Nomad, containerd and CRI-O, and k3s keep conflists.
var usualConfDirs = []string{"/opt/cni/config", "/etc/cni/net.d", "/var/lib/rancher/k3s/agent/etc/cni/net.d"}

// Conflist is a file that configures one network, with a list of plugins or a
// single one.
type Conflist struct {
	path    string
	data    []byte
	root    gjson.Result
	entries []gjson.Result
}

func runtimesLoad(path string) bool {
	return slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(path))
}

// ReadConflist reads a file that a runtime could load.
func ReadConflist(path string) (Conflist, error) {
	if !runtimesLoad(path) {
		return Conflist{}, fmt.Errorf("%s: runtimes do not load a file of this name; end it in .conflist", path)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return Conflist{}, err
	}
	root, err := config.Decode(data)
	if err != nil {
		return Conflist{}, fmt.Errorf("%s: %w", path, err)
	}
	c := Conflist{path: path, data: data, root: root, entries: config.Elements(config.Member(root, "plugins"))}
	if len(c.entries) == 0 {
		c.entries = []gjson.Result{root}
	}
	return c, nil
}

// HostConflists reads the conflists in dirs or, given none, in the usual
// folders, less the one that incoming, if not nil, is to replace. It returns
// those it can read, and an error for the rest.
func HostConflists(dirs []string, incoming *Conflist) ([]Conflist, error) {
	// A folder that is named must be there, lest a slip of the pen pass for a
	// host with nothing to check.
	mustExist := len(dirs) > 0 && incoming == nil
	if len(dirs) == 0 {
		dirs = usualConfDirs
	}
	var found []Conflist
	var errs []error
	for _, dir := range dirs {
		entries, err := os.ReadDir(dir)
		if mustExist || !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
		for _, entry := range entries {
			if entry.IsDir() || !runtimesLoad(entry.Name()) || incoming != nil && entry.Name() == filepath.Base(incoming.path) {
				continue
			}
			if c, err := ReadConflist(filepath.Join(dir, entry.Name())); err != nil {
				errs = append(errs, err)
			} else {
				found = append(found, c)
			}
		}
	}
	return found, errors.Join(errs...)
}

// call is a request that would reach gangway under one of its names.
type call struct {
	role  config.Role
	entry gjson.Result
	// indirect says that another plugin makes the request, and may complete or
	// rewrite it first, as flannel and Calico do.
	indirect bool
}

func (c Conflist) calls() []call {
	var calls []call
	for _, entry := range c.entries {
		role := config.Role(config.Member(entry, "type").Str)
		delegate := config.Member(entry, "delegate")
		switch {
		case role == config.RoleGangway || slices.Contains(referenceNames, role):
			calls = append(calls, call{role, entry, false})
		case config.Member(config.Member(entry, "ipam"), "type").Str == string(config.RoleHostLocal):
			calls = append(calls, call{config.RoleHostLocal, entry, true})
		}
		if role == "flannel" && delegate.IsObject() && cmp.Or(config.Member(delegate, "type").Str, "bridge") == "bridge" {
			calls = append(calls, call{config.RoleBridge, delegate, true})
		}
	}
	return calls
}

// Check returns, by file and key, what is wrong with c and its gangway entries.
func (c Conflist) Check() error {
	if slices.ContainsFunc(c.entries, func(entry gjson.Result) bool { return config.Member(entry, "type").Str == "" }) {
		return fmt.Errorf(`%s: a plugin's type is missing; write "plugins": [{"type": "gangway", ...}]`, c.path)
	}
	return c.faults(config.RoleGangway)
}

// CheckDropIn returns, by file and key, whatever in c gangway would refuse under
// the reference plugins' names.
func (c Conflist) CheckDropIn() error { return c.faults(referenceNames...) }

func (c Conflist) faults(roles ...config.Role) error {
	var errs []error
	for _, call := range c.calls() {
		if !slices.Contains(roles, call.role) {
			continue
		}
		_, faults := config.Inspect(call.role, c.root, call.entry)
		for _, fault := range faults {
			if !fault.Ignored() && (!call.indirect || fault.Code == types.ErrUnsupportedField) {
				errs = append(errs, fmt.Errorf("%s: %s", c.path, fault.Message))
			}
		}
	}
	return errors.Join(errs...)
}

// LeaseDir is a folder of one network's leases.
type LeaseDir struct{ Network, Path string }

// nomadBridge is the network of Nomad's mode "bridge", which no file names.
// Releases that keep its leases in /var/run lose them at a reboot anyway.
var nomadBridge = LeaseDir{"nomad", "/var/lib/cni/networks/nomad"}

// LeaseDirs returns the lease folders that exist, of conflists and of Nomad's
// own bridge.
func LeaseDirs(conflists []Conflist) []LeaseDir {
	dirs := []LeaseDir{nomadBridge}
	for _, c := range conflists {
		for _, call := range c.calls() {
			req, _ := config.Inspect(call.role, c.root, call.entry)
			if dir := (LeaseDir{req.Network.Name, req.IPAM.LeaseDir}); !slices.Contains(dirs, dir) {
				dirs = append(dirs, dir)
			}
		}
	}
	return slices.DeleteFunc(dirs, func(dir LeaseDir) bool {
		info, err := os.Stat(dir.Path)
		return err != nil || !info.IsDir()
	})
}
