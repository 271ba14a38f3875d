package doctor

import (
	"maps"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/store"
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

// agents passes on what the running agents say of themselves, and finds one that should run.
func (e *exam) agents() []Finding {
	running, err := daemon.Running()
	e.failed(err)
	var found []Finding
	for _, status := range running {
		for _, problem := range status.Problems {
			if problem != daemon.Starting {
				found = append(found, Finding{
					Check: "agent", Severity: Fault, Message: "the " + string(status.Name) + " is not ready: " + problem,
					Effect: "that part of the host is not in step with its inputs", Remedy: "remove the cause; it tries again by itself",
				})
			}
		}
		for _, name := range slices.Sorted(maps.Keys(status.Warnings)) {
			found = append(found, warned(status.Warnings[name]))
		}
	}
	stopped := func(name daemon.Name) bool {
		return err == nil && !slices.ContainsFunc(running, func(s daemon.Status) bool { return s.Name == name })
	}
	if e.hasNetworkPolicy() && stopped(daemon.Kubernetes) {
		found = append(found, Finding{
			Check: "agent", Severity: Fault, Message: "this node has NetworkPolicy, and gangway-agent does not run",
			Effect: "running pods keep their rules, and no new pod can start", Remedy: "read the log of this node's pod in the DaemonSet gangway",
		})
	}
	if member, _ := store.LoadMember(); member != nil && stopped(daemon.Nomad) { // the diff reports one that cannot be read
		found = append(found, Finding{
			Check: "agent", Severity: Fault, Message: "this client is in a Nomad cluster, and gangway-agent does not run",
			Effect: "jobs keep their policy, and changes do not pass between this client and the others",
			Remedy: "see `nomad job status -namespace gangway gangway`; Nomad starts no agent on a client that is ineligible",
		})
	}
	return fold(found)
}

func warned(w daemon.Warning) Finding {
	f := Finding{Check: "agent", Severity: Fault, Message: w.Message, Effect: w.Effect, Remedy: w.Remedy}
	if w.Minor {
		f.Severity = Note
	}
	if w.Command != nil {
		f.Commands = []string{shell(w.Command...)}
	}
	return f
}
