package doctor

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
)

// Installed reports what `gangway install` has left undone, or what has been undone since.
func Installed() []Finding {
	const effect = "new containers get the reference plugins, with none of gangway's policy, port checks or repair"
	var found []Finding
	for _, path := range install.UndoneDropIns() {
		found = append(found, Finding{
			Check: "drop-in", Severity: Fault, Message: path + " is no longer gangway, as after an upgrade of the reference plugins", Effect: effect,
			Remedy:   "take the name again, or go back to the reference plugins with `gangway uninstall`",
			Commands: []string{shell("gangway", "install", "--drop-in", "--dir", filepath.Dir(path))},
		})
	}
	for _, dir := range install.MissedByDropIn() {
		found = append(found, Finding{
			Check: "drop-in", Severity: Note, Message: dir + " has the reference plugins, and gangway stands in for them only elsewhere",
			Effect: "under the distribution's podman and containerd, " + effect, Remedy: "take their names there too",
			Commands: []string{shell("gangway", "install", "--drop-in", "--dir", dir)},
		})
	}
	// An agent repairs the host too. agents reports a status that cannot be read.
	if running, _ := daemon.Running(); install.WatcherExpected() && running == nil {
		f := Finding{
			Check: "watcher", Severity: Note, Message: "no watcher is running",
			Effect: "after a firewall flush, published ports are dead and policies are off until the next ADD",
		}
		f.Remedy, f.Commands = startWatcher(install.PluginDirs()[0])
		found = append(found, f)
	}
	return fold(found)
}

// startWatcher says how to run the watcher from dir, now and at every boot.
func startWatcher(dir string) (remedy string, commands []string) {
	if !install.SystemdRuns() {
		return "have your init system run `" + shell(filepath.Join(dir, "gangway"), "repair", "--watch") + "` as root, before the runtimes", nil
	}
	if why := install.UnfitForWatcher(dir); why != nil {
		return why.Error() + "; then run `" + shell("gangway", "install", "--dir", dir) + "`", nil
	}
	if !install.UnitInstalled() {
		commands = []string{shell("gangway", "install", "--dir", dir)}
	}
	return "start the watcher, now and at every boot", append(commands, shell("systemctl", "enable", "--now", install.WatcherUnit))
}

// isWatcher counts the agent too, which repairs the host itself.
func isWatcher(p procs.Process) bool {
	if !strings.HasPrefix(p.Program(), "gangway") {
		return false
	}
	args := p.Args()
	return p.Program() == "gangway-agent" || slices.Contains(args, "repair") && slices.Contains(args, "--watch")
}
