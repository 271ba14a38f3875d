package attach

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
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
	// Nomad may have put another namespace at the path, while the task runs on in the first.
	return (sandboxMounted(holder) || !holder.Parts.Has(config.PartLink)) && deserted(holder.Sandbox.Path)
}

// mayYetRun reports whether Nomad may still start a task of holder, which has
// no process while it pulls an image, waits for a template or waits to restart.
// Through all of those Nomad listens on the task's API socket. It closes that
// shortly after the allocation ends, without waiting for the DEL.
func (a *addition) mayYetRun(holder *state.Record) bool {
	if a.sharesPort(holder) {
		return false
	}
	table, err := os.ReadFile("/proc/net/unix")
	for line := range strings.Lines(string(table)) {
		if strings.Contains(line, "/"+holder.ContainerID+"/") && strings.HasSuffix(line, "/secrets/api.sock\n") {
			return true
		}
	}
	return err != nil
}

// succeedsForeign is succeeds for an allocation that the reference plugins
// attached by veth, and whose job is not known.
func (a *addition) succeedsForeign(holder *state.Record, veth netlink.Link) bool {
	if !a.followsAllocation(holder) || !a.sharesPort(holder) {
		return false
	}
	// Nomad mounts the namespaces that it makes, and Docker's have a process.
	paths := slices.Concat(glob("/var/run/netns/*"), glob("/proc/[0-9]*/ns/net"))
	at := slices.IndexFunc(paths, func(path string) bool { return a.links.LeadsTo(veth, path) })
	return at >= 0 && deserted(paths[at])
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

// deserted reports whether the namespace at path is known to have nothing running
// in it. Its sockets give away a server in a PID namespace that /proc does not show.
func deserted(path string) bool {
	sandbox, err := link.OpenSandbox(path)
	if err != nil {
		return false
	}
	defer sandbox.Close()
	listening := false
	err = sandbox.Do(func() error {
		for _, protocol := range []config.Protocol{config.TCP, config.UDP, config.SCTP} {
			found, err := sockets.Listeners(protocol, 1, math.MaxUint16)
			if listening = len(found) > 0; listening || err != nil {
				return err
			}
		}
		return nil
	})
	return err == nil && !listening && !slices.ContainsFunc(glob("/proc/[0-9]*"), func(process string) bool { return mayBeTask(process, sandbox) })
}

// mayBeTask reports whether a process is in sandbox, or cannot be looked at. The
// one that holds a sandbox open for Docker is no task.
func mayBeTask(process string, sandbox *link.Sandbox) bool {
	var netns unix.Stat_t
	err := unix.Stat(process+"/ns/net", &netns)
	if errors.Is(err, unix.ENOENT) || err == nil && netns.Ino != sandbox.Inode {
		return false
	}
	program := programOf(process) // looking at one that is just ending can fail in other ways
	return program != "" && program != "pause"
}

func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern) // only a bad pattern fails
	return paths
}

// programOf returns the name of the process with a folder in /proc, or "" if
// it has ended.
func programOf(process string) string {
	name, _ := os.ReadFile(process + "/comm")
	return strings.TrimSpace(string(name))
}
