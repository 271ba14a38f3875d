package nomad

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

const (
	// startingFor is how long after its ADD an allocation with no task is taken to
	// be starting. Those that Nomad places together arrive well within it.
	startingFor = 10 * time.Second
	// stoppingWait is how long one ADD waits for its job's old tasks to end. Nomad
	// tries three times, and sets up no other network meanwhile.
	stoppingWait = 6 * time.Second
	// removedWait is how long an ADD that wants a waiting allocation's address
	// gives Docker to say that it has ended.
	removedWait = 500 * time.Millisecond
)

// Addition is what one ADD knows of the allocations in its way. The zero Addition
// has nobody give way.
type Addition struct {
	host    *inventory.Host
	request *config.Request
	// own has the key, the name and the job of the ADD's own attachment.
	own kernel.Attachment
	// movesTo is the ADD's namespace, if Nomad had the allocation attached in another.
	movesTo string
	// ran names those that it has seen with a task, and so are past starting.
	ran map[string]bool
}

// Meet returns c as it stands for the ADD. The holder gives way if it is the
// allocation that the ADD replaces, and its tasks have ended.
//
// In a job update, Nomad starts the new allocation's ADD and the old one's DEL
// at the same moment, under one lock that it keeps through all its tries of the
// ADD. If the ADD wins, waiting for the DEL is in vain, and refusing fails the
// update. After "job stop" and "job run", or when a group is renamed, the ADD
// can even come while the old tasks run.
func (a Addition) Meet(c inventory.Conflict) inventory.Conflict {
	r, holder := a.own, c.Holder
	if a.request == nil || holder == nil || !holder.IsAllocation() {
		return c
	}
	if holder.ContainerID == r.ContainerID {
		if holder.Name == r.Name && a.supersedes(holder) {
			c.Action = model.Evict
		}
		return c
	}
	// Nomad never gives one host port to two allocations that are meant to run,
	// but it knows nothing of fixed addresses.
	sharesPort := slices.ContainsFunc(a.request.Ports, func(port config.Port) bool { return publishes(holder, port) })
	if a.host.Waiting(holder) {
		replaces := calledByNomad() && (sharesPort || holder.Workload.SameJob(r.Workload) && !mayYetRun(holder.ContainerID))
		if replaces || removed(holder) {
			c.Action = model.Evict
		}
		return c
	}
	if !calledByNomad() || !sharesPort && c.Veth != nil {
		return c
	}
	path := namespaceOf(a.host, a.request, r, c)
	if path == "" {
		return c
	}
	switch ended := deserted(path); {
	case sharesPort && ended:
		c.Action, c.Replaced = model.Evict, true
	case !sharesPort && !slices.ContainsFunc(a.request.IPAM.Fixed, holder.Holds) && !ended:
	case !ended:
		a.ran[holder.Name] = true
		c.Action, c.Timeout = model.Wait, stoppingWait
	case time.Since(holder.Created) <= startingFor && !a.ran[holder.Name]:
	case mayYetRun(holder.ContainerID):
		c.Action, c.Timeout = model.Wait, stoppingWait
	default:
		c.Action, c.Replaced = model.Evict, true
	}
	return c
}

// supersedes reports whether the allocation's own link must go for Nomad's ADD into a
// new pause container. Either the watcher came first to that container, or the link
// is in an old namespace that lingers with no task.
func (a Addition) supersedes(own *store.Record) bool {
	return a.movesTo != "" && (own.Sandbox.Path == a.movesTo || own.InDocker() && !link.Mounted(own.Sandbox) && !hasTask(own.Sandbox.Inode))
}

func removed(r *store.Record) bool {
	alloc, err := docker.Inspect(r.ContainerID, time.Now().Add(removedWait))
	return err == nil && !alloc.Exists && len(alloc.Stranded) == 0
}

// namespaceOf returns the path of the holder's namespace, or "" if that is not
// known or r cannot be its replacement.
func namespaceOf(h *inventory.Host, request *config.Request, r kernel.Attachment, c inventory.Conflict) string {
	if c.Veth != nil { // the reference plugins attached it, and its job is not known
		// Nomad mounts the namespaces that it makes, and Docker's have a process.
		paths, _ := filepath.Glob("/var/run/netns/*") // only a bad pattern fails
		for _, process := range procs.All() {
			paths = append(paths, process.Path("ns/net"))
		}
		if at := slices.IndexFunc(paths, func(path string) bool { return h.Links.LeadsTo(c.Veth, path) }); at >= 0 {
			return paths[at]
		}
		return ""
	}
	mayFollow := c.Holder.Workload.SameJob(r.Workload) || request.TakeOverJobsPorts
	// Nomad may have put another namespace at the path, while the task runs on in the first.
	if !mayFollow || c.Holder.Origin != h.Links.Origin || c.Holder.OwnsLink() && !link.Mounted(c.Holder.Sandbox) {
		return ""
	}
	return c.Holder.Sandbox.Path
}

func calledByNomad() bool { return strings.HasPrefix(procs.Parent().Program(), "nomad") }

func publishes(r *store.Record, port config.Port) bool {
	for own := range r.Ports.All() {
		if own.HostPort == port.HostPort && own.Protocol == port.Protocol && own.HostIP == port.HostIP {
			return true
		}
	}
	return false
}
