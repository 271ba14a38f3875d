// Package nomad has what only Nomad needs.
package nomad

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// startingFor is how long after its ADD an allocation with no task is taken to
// be starting. Those that Nomad places together arrive well within it.
const startingFor = 10 * time.Second

// Add returns c as it stands for the ADD of r. The holder gives way if it is the
// allocation that r replaces, and its tasks have ended.
//
// In a job update, Nomad starts the new allocation's ADD and the old one's DEL
// at the same moment, under one lock that it keeps through all its tries of the
// ADD. If the ADD wins, waiting for the DEL is in vain, and refusing fails the
// update.
func Add(h *inventory.Host, request *config.Request, r *state.Record, c inventory.Conflict) inventory.Standing {
	holder := c.Holder
	if holder == nil || holder.ContainerID == r.ContainerID || !isUUID(holder.ContainerID) || !calledByNomad() {
		return c.Standing
	}
	// Nomad never gives one host port to two allocations that are meant to run,
	// but it knows nothing of fixed addresses.
	sharesPort := slices.ContainsFunc(request.Ports, func(port config.Port) bool { return publishes(holder, port) })
	if !sharesPort && (c.Veth != nil || time.Since(holder.Created) <= startingFor) {
		return c.Standing
	}
	switch path := namespaceOf(h, request, r, c); {
	case path == "" || !deserted(path):
		return c.Standing
	case !sharesPort && mayYetRun(holder.ContainerID):
		return inventory.Ending
	default:
		return inventory.Ended
	}
}

// namespaceOf returns the path of the holder's namespace, or "" if that is not
// known or r cannot be its replacement.
func namespaceOf(h *inventory.Host, request *config.Request, r *state.Record, c inventory.Conflict) string {
	if c.Veth != nil { // the reference plugins attached it, and its job is not known
		// Nomad mounts the namespaces that it makes, and Docker's have a process.
		paths := slices.Concat(glob("/var/run/netns/*"), glob("/proc/[0-9]*/ns/net"))
		if at := slices.IndexFunc(paths, func(path string) bool { return h.Links.LeadsTo(c.Veth, path) }); at >= 0 {
			return paths[at]
		}
		return ""
	}
	// The reference portmap refuses no port, so under its name any job may follow.
	sameJob := c.Holder.Workload == r.Workload || request.Role == config.RolePortmap
	// Nomad may have put another namespace at the path, while the task runs on in the first.
	if !sameJob || c.Holder.Origin != h.Links.Origin || c.Holder.OwnsLink() && !link.Mounted(c.Holder.Sandbox) {
		return ""
	}
	return c.Holder.Sandbox.Path
}

func calledByNomad() bool {
	return strings.HasPrefix(programOf(fmt.Sprint("/proc/", os.Getppid())), "nomad")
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
