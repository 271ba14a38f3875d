package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// UsualConfDirs are where Nomad, containerd and CRI-O, and k3s keep conflists.
var UsualConfDirs = []string{"/opt/cni/config", "/etc/cni/net.d", "/var/lib/rancher/k3s/agent/etc/cni/net.d"}

// Conflists is what a host's runtimes will load after an install.
type Conflists struct {
	// Files ends with Incoming, and lacks the file that it replaces.
	Files []*validate.File
	// Incoming is the file to install, or nil.
	Incoming *validate.File

	// unlisted holds an error for each folder that could not be read.
	unlisted []error
}

// ReadConflists checks the conflists in dirs or, given none, in the usual
// folders. Unless incoming is empty, it names one more, which must have no
// error of its own and no clash with the others.
func ReadConflists(dirs []string, incoming string) (*Conflists, error) {
	// A folder that is named must be there, lest a slip of the pen pass for a
	// host with nothing to check.
	mustExist := len(dirs) > 0 && incoming == ""
	if len(dirs) == 0 {
		dirs = UsualConfDirs
	}
	var c Conflists
	var paths []string
	for _, dir := range dirs {
		found, err := validate.ConfFiles(dir)
		if err != nil && (mustExist || !errors.Is(err, fs.ErrNotExist)) {
			c.unlisted = append(c.unlisted, err)
		}
		paths = append(paths, found...)
	}
	if incoming == "" {
		c.Files = validate.Paths(paths)
		return &c, nil
	}

	if info, err := os.Stat(incoming); err == nil && info.IsDir() || !validate.Loaded(incoming) {
		return nil, fmt.Errorf("%s is not a file that runtimes load; give one whose name ends in .conflist", incoming)
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return filepath.Base(path) == filepath.Base(incoming) })
	c.Files = validate.Paths(append(paths, incoming))
	c.Incoming = c.Files[len(c.Files)-1]
	return &c, c.Incoming.Err()
}

// DropInErr names, by file and key, whatever gangway would refuse under the
// reference plugins' names, and whatever could not be checked.
func (c *Conflists) DropInErr() error {
	errs := slices.Clone(c.unlisted)
	for _, f := range c.Files {
		errs = append(errs, f.DropInErr())
	}
	return errors.Join(errs...)
}

// LeaseDir is a folder of one network's leases.
type LeaseDir struct{ Network, Path string }

// nomadBridge is the network of Nomad's mode "bridge", which no file names.
// Releases that keep its leases in /var/run lose them at a reboot anyway.
var nomadBridge = LeaseDir{"nomad", "/var/lib/cni/networks/nomad"}

// LeaseDirs returns the lease folders that exist, of the conflists and of Nomad's
// own bridge.
func (c *Conflists) LeaseDirs() []LeaseDir {
	dirs := []LeaseDir{nomadBridge}
	for _, f := range c.Files {
		for _, entry := range f.Entries {
			if entry.Request == nil {
				continue
			}
			if dir := (LeaseDir{entry.Request.Network.Name, entry.Request.IPAM.LeaseDir}); !slices.Contains(dirs, dir) {
				dirs = append(dirs, dir)
			}
		}
	}
	return slices.DeleteFunc(dirs, func(dir LeaseDir) bool {
		info, err := os.Stat(dir.Path)
		return err != nil || !info.IsDir()
	})
}
