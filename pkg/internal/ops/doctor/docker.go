package doctor

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
)

const cutOff = "Nomad calls it running, and nothing reaches it"

// dockerJobs reports the allocations of Nomad's Docker driver that have no
// network, and what would leave them without one after a reboot.
func (e *exam) dockerJobs() (found []Finding) {
	sandboxes, err := e.host.Sandboxes()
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
