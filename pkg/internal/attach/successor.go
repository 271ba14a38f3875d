package attach

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// startingFor is how long after its ADD an allocation with no task is taken to
// be starting. Those that Nomad places together arrive well within it.
const startingFor = 10 * time.Second

// succeeds reports whether the ADD is for the Nomad allocation that replaces
// holder, whose tasks have ended.
//
// In a job update, Nomad starts the new allocation's ADD and the old one's DEL
// at the same moment, under one lock that it keeps through all its tries of the
// ADD. If the ADD wins, waiting for the DEL is in vain, and refusing fails the
// update.
func (a *addition) succeeds(holder *state.Record) bool {
	// The reference portmap refuses no port, so under its name any job may follow.
	sameJob := holder.Workload == a.record.Workload || a.call.Role == config.RolePortmap
	if !sameJob || holder.Origin != a.links.Origin || !a.followsAllocation(holder) {
		return false
	}
	// Nomad never gives one host port to two allocations that are meant to run,
	// but it knows nothing of fixed addresses.
	if !a.sharesPort(holder) && time.Since(holder.Created) <= startingFor {
		return false
	}
	sandbox, err := os.Stat(holder.Sandbox.Path)
	return err == nil && deserted(func(path string) bool {
		netns, err := os.Stat(path)
		return err == nil && os.SameFile(netns, sandbox)
	})
}

// succeedsForeign is succeeds for an allocation that the reference plugins
// attached by veth, and whose job is not known.
func (a *addition) succeedsForeign(holder *state.Record, veth netlink.Link) bool {
	return a.followsAllocation(holder) && a.sharesPort(holder) && deserted(func(path string) bool { return a.links.LeadsTo(veth, path) })
}

// followsAllocation reports whether Nomad sent this ADD, and holder is another of its allocations.
func (a *addition) followsAllocation(holder *state.Record) bool {
	return holder.ContainerID != a.record.ContainerID && isUUID(holder.ContainerID) &&
		strings.HasPrefix(programOf(fmt.Sprint("/proc/", os.Getppid())), "nomad")
}

func (a *addition) sharesPort(holder *state.Record) bool {
	return slices.ContainsFunc(a.request.Ports, func(port config.Port) bool { return publishes(holder, port) })
}

func publishes(r *state.Record, port config.Port) bool {
	for own := range r.Ports.All() {
		if own.HostPort == port.HostPort && own.Protocol == port.Protocol && own.HostIP == port.HostIP {
			return true
		}
	}
	return false
}

func isUUID(id string) bool {
	return len(id) == 36 && strings.Count(id, "-") == 4 && strings.Trim(id, "0123456789abcdef-") == ""
}

// deserted reports whether no process is in a sandbox, but for the one that
// holds it open for Docker.
func deserted(isSandbox func(path string) bool) bool {
	processes, _ := filepath.Glob("/proc/[0-9]*") // only a bad pattern fails
	return !slices.ContainsFunc(processes, func(process string) bool {
		return isSandbox(process+"/ns/net") && programOf(process) != "pause"
	})
}

// programOf returns the name of the process with a folder in /proc, or "" if
// it has ended.
func programOf(process string) string {
	name, _ := os.ReadFile(process + "/comm")
	return strings.TrimSpace(string(name))
}
