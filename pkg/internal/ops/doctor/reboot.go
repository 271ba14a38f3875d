package doctor

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
)

const watcherUnit = "gangway-repair.service"

// nomadFolders are where Nomad's packages and its defaults keep its settings.
var nomadFolders = []string{"/etc/nomad.d", "/opt/cni/config"}

// NomadInstalled reports whether this host looks like a Nomad client.
func NomadInstalled() bool {
	_, err := exec.LookPath("nomad")
	return err == nil || slices.ContainsFunc(nomadFolders, exists) ||
		slices.ContainsFunc(procs.All(), func(p procs.Process) bool { return strings.HasPrefix(p.Program(), "nomad") })
}

// RebootCover says what would leave Nomad's Docker jobs with no network after
// a reboot, on a client whose plugins are in one of pluginDirs.
func RebootCover(pluginDirs ...string) []Finding {
	enabled, _ := filepath.Glob("/etc/systemd/system/*.wants/" + watcherUnit) // only a bad pattern fails
	watchers := slices.DeleteFunc(procs.All(), func(p procs.Process) bool { return !isWatcher(p) })
	if len(enabled) > 0 || slices.ContainsFunc(watchers, startsAtBoot) {
		return nil
	}
	f := Finding{
		Check: "reboot", Severity: Note, Message: "nothing starts `gangway repair --watch` at boot",
		Effect:   "after a restart of dockerd, and on Nomad 1.6 after a reboot, Docker jobs run with no network until `gangway repair` is run",
		Remedy:   "enable the watcher, whose unit comes with the package; docs/nomad.md has the steps",
		Commands: []string{shell("systemctl", "enable", "--now", watcherUnit)},
	}
	if !slices.ContainsFunc(pluginDirs, func(dir string) bool { return exists(filepath.Join(dir, "bridge")) }) {
		f.Message += ", and Nomad sends no CHECK while " + some(pluginDirs) + " has no plugin named bridge"
		f.Effect = "after a reboot or a restart of dockerd, Docker jobs run with no network until `gangway repair` is run"
	}
	return []Finding{f}
}

func isWatcher(p procs.Process) bool {
	if !strings.HasPrefix(p.Program(), "gangway") {
		return false
	}
	args := p.Args()
	return slices.Contains(args, "repair") && slices.Contains(args, "--watch")
}

// startsAtBoot judges a running watcher whose packaged unit is not enabled.
// Another unit, or another init system, is taken to start it again.
func startsAtBoot(watcher procs.Process) bool {
	cgroup := watcher.Read("cgroup")
	return !exists("/run/systemd/system") || strings.Contains(cgroup, ".service\n") && !strings.Contains(cgroup, "/"+watcherUnit)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
