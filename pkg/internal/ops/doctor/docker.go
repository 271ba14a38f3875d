package doctor

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
)

const cutOff = "Nomad calls it running, and nothing reaches it"

// departed reports the attachments whose containers are not here, the allocations of Nomad's
// Docker driver that have no network, and what would leave those without one after a reboot.
func (e *exam) departed() (found []Finding) {
	sandboxes, err := e.host.Sandboxes()
	for _, a := range e.view.Attachments {
		if !a.InDocker() || a.Life == attach.Elsewhere {
			found = append(found, absence(a)...)
		}
	}
	for _, s := range sandboxes {
		if s.Fate == nomad.Unknown && !docker.IsDown(s.Why) {
			err = cmp.Or(err, s.Why)
		}
		a := attach.Attachment{Record: s.Record}
		if at := slices.IndexFunc(e.view.Attachments, func(a attach.Attachment) bool { return a.Name == s.Record.Name }); at >= 0 {
			a = e.view.Attachments[at]
		}
		if !a.Busy {
			found = append(found, sandboxFindings(a, s)...)
		}
	}
	e.failed(err)
	if slices.ContainsFunc(sandboxes, func(s nomad.Sandbox) bool { return s.Record.InDocker() }) || exists(docker.Socket()) && NomadInstalled() {
		found = append(found, rebootCover(sandboxes, install.PluginDirs())...)
	}
	return fold(found)
}

func sandboxFindings(a attach.Attachment, s nomad.Sandbox) []Finding {
	f := Finding{Check: "docker", Severity: Fault, Network: a.Network.Name, Effect: cutOff}
	switch {
	case s.Fate == nomad.Remade:
		f.Message = fmt.Sprintf("%s has no network, since Docker made the namespace of allocation %s again", a, a.ContainerID)
		f.Remedy, f.Commands = "have gangway attach it; if that fails, `nomad alloc stop` has Nomad replace it", []string{repairCommand}
	case s.Fate == nomad.Stuck:
		f.Message = fmt.Sprintf("%s has no network, and cannot be attached again: %v", a, s.Why)
		f.Remedy, f.Commands = "have Nomad replace it", []string{shell("nomad", "alloc", "stop", a.ContainerID)}
		if a.Life == attach.Alive {
			f.Message, f.Effect = fmt.Sprintf("%s cannot be attached again: %v", a, s.Why), "any task of it that starts from now on has no network"
		}
	case a.Life != attach.Waiting:
		return nil
	case s.Fate == nomad.Removed:
		a.Life = attach.Dead
		return absence(a)
	default:
		return absence(a)
	}
	return []Finding{f}
}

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
	watchers, _ := daemon.Running() // an agent repairs the host too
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
func startsAtBoot(watcher daemon.Status) bool {
	cgroup := procs.Process(fmt.Sprint("/proc/", watcher.PID)).Read("cgroup")
	return !install.SystemdRuns() || strings.Contains(cgroup, ".service\n") && !strings.Contains(cgroup, "/"+install.WatcherUnit)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
