package doctor

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
)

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
	sandboxes, _ := attach.With((*attach.Host).Sandboxes) // doctor reports what cannot be read
	return fold(rebootCover(sandboxes, pluginDirs))
}

func rebootCover(sandboxes []nomad.Sandbox, pluginDirs []string) (found []Finding) {
	checked := slices.ContainsFunc(pluginDirs, func(dir string) bool { return exists(filepath.Join(dir, "bridge")) })
	after := "after a reboot or a restart of dockerd"
	if checked {
		after = "after a restart of dockerd, and on Nomad 1.6 after a reboot"
	}
	for _, s := range sandboxes {
		if docker.IsDown(s.Why) && link.Mounted(s.Record.Sandbox) {
			found = append(found, Finding{
				Check: "reboot", Severity: Note, Message: "Nomad has Docker jobs here, and no dockerd answers at " + docker.Socket(),
				Effect: "after a reboot or a restart of dockerd, gangway cannot attach them again",
				Remedy: "if dockerd has another socket, set DOCKER_HOST to its unix:// path for Nomad, the watcher and this command",
			})
		}
		if s.Unfit != nil {
			found = append(found, Finding{
				Check: "reboot", Severity: Note, Network: s.Record.Network.Name,
				Message: fmt.Sprintf("%s cannot be attached again: %v", s.Record, s.Unfit), Effect: after + ", it runs with no network",
				Remedy: "run dockerd with --live-restore, and drain the client before a reboot; " +
					"if the reference plugins attached it, `gangway install --drop-in` covers its next allocation",
			})
		}
	}
	watchers := slices.DeleteFunc(procs.All(), func(p procs.Process) bool { return !isWatcher(p) })
	if install.WatcherEnabled() || slices.ContainsFunc(watchers, startsAtBoot) {
		return found
	}
	f := Finding{
		Check: "reboot", Severity: Note, Message: "nothing starts `gangway repair --watch` at boot",
		Effect: after + ", Docker jobs run with no network until `gangway repair` is run",
	}
	f.Remedy, f.Commands = startWatcher(pluginDirs[0])
	if !checked {
		f.Message += ", and Nomad sends no CHECK while " + some(pluginDirs) + " has no plugin named bridge"
	}
	return append(found, f)
}

// startsAtBoot judges a running watcher whose packaged unit is not enabled.
// Another unit, or another init system, is taken to start it again.
func startsAtBoot(watcher procs.Process) bool {
	cgroup := watcher.Read("cgroup")
	return !install.SystemdRuns() || strings.Contains(cgroup, ".service\n") && !strings.Contains(cgroup, "/"+install.WatcherUnit)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
