package attach

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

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
	if holder.Workload != a.record.Workload || holder.ContainerID == a.record.ContainerID ||
		holder.Origin != a.links.Origin || !isUUID(holder.ContainerID) ||
		!strings.HasPrefix(programOf(fmt.Sprint("/proc/", os.Getppid())), "nomad") {
		return false
	}
	// Nomad never gives one host port to two allocations that are meant to run,
	// but it knows nothing of fixed addresses.
	sharesPort := slices.ContainsFunc(a.request.Ports, func(port config.Port) bool { return publishes(holder, port) })
	return (sharesPort || time.Since(holder.Created) > startingFor) && deserted(holder.Sandbox)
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
func deserted(s state.Sandbox) bool {
	sandbox, err := os.Stat(s.Path)
	if err != nil {
		return false
	}
	processes, _ := filepath.Glob("/proc/[0-9]*") // only a bad pattern fails
	return !slices.ContainsFunc(processes, func(process string) bool {
		netns, err := os.Stat(process + "/ns/net")
		return err == nil && os.SameFile(netns, sandbox) && programOf(process) != "pause"
	})
}

// programOf returns the name of the process with a folder in /proc, or "" if
// it has ended.
func programOf(process string) string {
	name, _ := os.ReadFile(process + "/comm")
	return strings.TrimSpace(string(name))
}
