package install

import (
	"maps"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// UsualPluginDir is where runtimes look for plugins, unless told otherwise.
const UsualPluginDir = "/opt/cni/bin"

// PluginDirs returns the folders that gangway was installed in, or else the
// usual one. It changes nothing.
func PluginDirs() []string {
	l := &Ledger{dir: LedgerDir, files: map[string]string{}}
	_ = l.load() // install explains a ledger that cannot be read
	var dirs []string
	for _, path := range slices.Sorted(maps.Keys(l.files)) {
		if filepath.Base(path) == string(config.RoleGangway) || isReferenceName(path) {
			dirs = append(dirs, filepath.Dir(path))
		}
	}
	if dirs == nil {
		return []string{UsualPluginDir}
	}
	return slices.Compact(dirs)
}
