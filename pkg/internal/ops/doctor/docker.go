package doctor

import (
	"fmt"
	"os"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

const cutOff = "Nomad calls it running, and nothing reaches it"

// dockerJobs reports the allocations of Nomad's Docker driver that have no
// network, and what would leave them without one after a reboot.
func (e *exam) dockerJobs() (found []Finding) {
	jobs := slices.DeleteFunc(slices.Clone(e.view.Attachments), func(a attach.Attachment) bool { return !a.InDocker() || a.Life == attach.Elsewhere })
	var err error
	for _, a := range jobs {
		var sandbox nomad.Sandbox
		if err == nil { // a dockerd that hangs is waited for once
			sandbox, err = e.host.Locate(a.Record)
		}
		if !a.Busy {
			found = append(found, sandboxFindings(a, sandbox)...)
		}
	}
	for _, key := range nomad.Added() {
		if err != nil || slices.ContainsFunc(jobs, func(a attach.Attachment) bool { return a.Key == key }) {
			continue
		}
		var unattached bool
		if unattached, err = nomad.Unattached(key); unattached {
			found = append(found, toReplace(key, "", "allocation "+key.ContainerID+" runs with no network, and gangway has no record to attach it from"))
		}
	}
	if !docker.IsDown(err) {
		e.failed(err)
	}
	if _, missing := os.Stat(docker.Socket()); len(jobs) > 0 || missing == nil && NomadInstalled() {
		found = append(found, RebootCover(install.PluginDirs()...)...)
	}
	return fold(found)
}

func sandboxFindings(a attach.Attachment, sandbox nomad.Sandbox) []Finding {
	f := Finding{Check: "docker", Severity: Note, Network: a.Network.Name}
	switch {
	case sandbox.Fate == nomad.Remade:
		f.Severity, f.Effect, f.Commands = Fault, cutOff, []string{repairCommand}
		f.Message = fmt.Sprintf("%s has no network, since Docker made the namespace of allocation %s again", a, a.ContainerID)
		f.Remedy = "have gangway attach it; if that fails, `nomad alloc stop` has Nomad replace it"
	case sandbox.Fate == nomad.Stuck:
		f = toReplace(a.Key, a.Network.Name, fmt.Sprintf("%s has no network, and cannot be attached again: %v", a, sandbox.Why))
	case sandbox.Fate == nomad.Removed && a.Life == attach.Waiting:
		a.Life = attach.Dead
		return absence(a)
	case a.Life == attach.Waiting:
		return absence(a)
	default:
		_, err := nomad.Request(a.Record)
		if err == nil {
			return nil
		}
		f.Check, f.Message = "reboot", fmt.Sprintf("%s cannot be attached again: %v", a, err)
		f.Effect = "after a restart of dockerd, and on Nomad 1.6 after a reboot, it runs with no network"
		f.Remedy = "run dockerd with --live-restore, and drain the client before a reboot"
	}
	return []Finding{f}
}

func toReplace(key state.Key, network, message string) Finding {
	return Finding{
		Check: "docker", Severity: Fault, Network: network, Message: message, Effect: cutOff,
		Remedy: "have Nomad replace it", Commands: []string{shell("nomad", "alloc", "stop", key.ContainerID)},
	}
}
