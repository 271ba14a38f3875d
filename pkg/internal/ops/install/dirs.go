package install

import (
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// UsualPluginDir is where runtimes look for plugins, unless told otherwise.
const UsualPluginDir = "/opt/cni/bin"

// distributionDirs are where Debian and Fedora package the reference plugins.
// Their podman and containerd look there first, or only there.
var distributionDirs = []string{"/usr/lib/cni", "/usr/libexec/cni"}

// Dirs returns where an install goes. Unless a folder is given, that is the usual
// one, and then those of the distribution and of earlier installs that can be written.
func (l *Ledger) Dirs(given string) ([]string, error) {
	if given != "" {
		dir, err := filepath.Abs(given)
		return []string{dir}, err
	}
	dirs := []string{UsualPluginDir}
	usual, _ := trueName(UsualPluginDir) // It may be a link to one of the others.
	for _, dir := range slices.Concat(distributionDirs, l.pluginDirs()) {
		dir, err := trueName(dir)
		if err == nil && dir != usual && !slices.Contains(dirs, dir) && unix.Access(dir, unix.W_OK) == nil {
			dirs = append(dirs, dir)
		}
	}
	return dirs, nil
}

// PluginDirs returns the folders that gangway was installed in, or else the
// usual one. It changes nothing.
func PluginDirs() []string {
	if dirs := peek(LedgerDir).pluginDirs(); dirs != nil {
		return dirs
	}
	return []string{UsualPluginDir}
}

func (l *Ledger) pluginDirs() []string {
	var dirs []string
	for _, path := range slices.Sorted(maps.Keys(l.files)) {
		if filepath.Base(path) == string(config.RoleGangway) || isReferenceName(path) {
			dirs = append(dirs, filepath.Dir(path))
		}
	}
	return slices.Compact(dirs)
}

// UndoneDropIns returns the paths that --drop-in took, and that are no longer gangway.
func UndoneDropIns() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(peek(LedgerDir).files)), func(path string) bool {
		// Any loopback will do.
		return !isReferenceName(path) || filepath.Base(path) == string(config.RoleLoopback) || isGangway(path)
	})
}

// MissedByDropIn returns the distribution's folders whose bridge --drop-in has
// never taken, if it has taken the usual folder's.
func MissedByDropIn() []string {
	l := peek(LedgerDir)
	taken := func(dir string) bool {
		dir, _ = trueName(dir) // The ledger has nothing for a folder that is missing.
		return l.files[filepath.Join(dir, string(config.RoleBridge))] != ""
	}
	if !taken(UsualPluginDir) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(distributionDirs), func(dir string) bool {
		_, err := os.Stat(filepath.Join(dir, string(config.RoleBridge)))
		return err != nil || taken(dir)
	})
}

// ConfDirs returns the usual folders of conflists, and any other that one was installed in.
func ConfDirs() []string {
	dirs := slices.Clone(UsualConfDirs)
	for _, path := range slices.Sorted(maps.Keys(peek(LedgerDir).files)) {
		if dir := filepath.Dir(path); validate.Loaded(path) && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}
