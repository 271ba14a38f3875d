package nomad

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// When dockerd or the host restarts, an allocation's pause container comes back
// with a new, empty namespace, and Nomad starts the tasks in it with no ADD.

// dockerWait is how long dockerd has to answer about one allocation.
const dockerWait = 3 * time.Second

// A Fate is what has become of the namespace of a record that is InDocker.
type Fate int

// The fates.
const (
	// Unchanged needs nothing.
	Unchanged Fate = iota
	// Stopped has a pause container that is not running, and may yet start.
	Stopped
	// Removed has no pause container, so the allocation has ended.
	Removed
	// Remade has a new namespace that gangway can attach.
	Remade
	// Stuck has one that it must not attach.
	Stuck
)

// Sandbox is what Docker and Nomad say of an allocation's namespace.
type Sandbox struct {
	Fate Fate
	// Path and Request are what to attach, if Remade.
	Path    string
	Request *config.Request
	// Why is the reason for Stuck.
	Why error
}

// Parted reports whether r is a Docker allocation that lacks its namespace or
// its link. It asks nobody. An old namespace can linger, and its veth with it.
func Parted(h *inventory.Host, r *state.Record) bool {
	if !r.InDocker() || h.Life(r) == inventory.Elsewhere {
		return false
	}
	veth, err := h.Links.Link(r.Name)
	return err == nil && (veth == nil || link.Unfinished(veth) || !link.Mounted(r.Sandbox))
}

// Locate asks Docker about a record that is InDocker. No lock of the host's may be held.
func Locate(h *inventory.Host, r *state.Record) (Sandbox, error) {
	alloc, err := docker.Inspect(r.ContainerID, time.Now().Add(dockerWait))
	if err != nil {
		return Sandbox{}, err
	}
	moved := alloc.Sandbox != r.Sandbox.Path || !link.Mounted(r.Sandbox)
	switch {
	case !alloc.Exists && len(alloc.Stranded) == 0:
		return Sandbox{Fate: Removed}, nil
	case alloc.Sandbox == "":
		return Sandbox{Fate: Stopped}, nil
	case len(alloc.Stranded) > 0:
		return Sandbox{Fate: Stuck, Why: errStranded(alloc)}, nil
	case !moved && (!Parted(h, r) || len(alloc.Tasks) == 0): // with no task, a DEL may have been cut short
		return Sandbox{Fate: Unchanged}, nil
	case moved && h.Life(r) == inventory.Alive && hasTask(r.Sandbox.Inode):
		// Docker knows nothing of a group's exec tasks, which outlast its restart.
		return Sandbox{Fate: Stuck, Why: errors.New("one of its tasks still runs in its earlier network namespace")}, nil
	}
	request, err := Request(r)
	if err != nil {
		return Sandbox{Fate: Stuck, Why: err}, nil
	}
	return Sandbox{Fate: Remade, Path: alloc.Sandbox, Request: request}, nil
}

func errStranded(alloc docker.Allocation) error {
	return fmt.Errorf("its task %s runs in an earlier network namespace", strings.Join(alloc.Stranded, ", "))
}

// Refusal is the error for a Stuck sandbox.
func (s Sandbox) Refusal(r *state.Record) error {
	return fmt.Errorf("%s cannot be attached again: %w; run `nomad alloc stop %s` to have it replaced", r, s.Why, r.ContainerID)
}

// Admit refuses an ADD that would leave a running task in one namespace and its
// network in another. After a CHECK that failed, Nomad replaces the pause container
// and sends ADD, though the tasks run on in the first. A refusal has it reschedule.
//
// Only an allocation that was attached before waits for Docker's answer.
func Admit(call inventory.Call, network string) error {
	if !call.Role.Parts().Has(config.PartLink) || !call.Key.IsAllocation() || !(state.Sandbox{Path: call.Netns}).IsDockers() {
		return nil
	}
	_, cacheErr := os.Stat(cachePath(network, call.Key))
	r, err := state.Load(call.Key.Name())
	if cacheErr != nil && (err != nil || r.Sandbox.Path == call.Netns) {
		return nil
	}
	alloc, err := docker.Inspect(call.Key.ContainerID, time.Now().Add(dockerWait))
	if err == nil && len(alloc.Stranded) > 0 {
		err = errStranded(alloc)
	}
	if err != nil {
		return fmt.Errorf("allocation %s was attached before, and is refused a second namespace: %w; let Nomad reschedule it", call.Key.ContainerID, err)
	}
	return nil
}

// Unattached reports whether an allocation's tasks run with no interface of key's name.
func Unattached(key state.Key) (bool, error) {
	alloc, err := docker.Inspect(key.ContainerID, time.Now().Add(dockerWait))
	if err != nil || len(alloc.Tasks) == 0 {
		return len(alloc.Stranded) > 0, err
	}
	sandbox, err := link.OpenSandbox(alloc.Sandbox)
	if err != nil {
		return false, err
	}
	defer sandbox.Close()
	return !sandbox.Exists(key.IfName), nil
}
