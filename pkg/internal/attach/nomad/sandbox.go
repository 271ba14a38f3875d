package nomad

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// When dockerd or the host restarts, an allocation's pause container comes back
// with a new, empty namespace, and Nomad starts the tasks in it with no ADD.

// A Fate is what has become of the namespace of an allocation in Docker.
type Fate int

// The fates.
const (
	// Unchanged needs nothing.
	Unchanged Fate = iota
	// Unknown is for one that Docker gave no answer about.
	Unknown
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
	// Record has only a key and a network's name, if gangway has none of its own.
	Record *store.Record
	Fate   Fate
	// Why is the reason for Unknown or Stuck.
	Why error
	// Unfit is why it would be Stuck after Docker's next restart. Only Doctor sets it.
	Unfit error

	// path and request are what to attach, if Remade.
	path    string
	request *config.Request
}

var errNoRecord = errors.New("gangway has no record of it")

// parted reports whether r is a Docker allocation that lacks its namespace or
// its link. It asks nobody. An old namespace can linger, and its veth with it.
func parted(h *inventory.Host, r *store.Record) bool {
	if !r.InDocker() || h.Life(r) == model.Elsewhere {
		return false
	}
	veth, err := h.Links.Link(r.Name)
	return err == nil && (veth == nil || link.Unfinished(veth) || !link.Mounted(r.Sandbox))
}

// survey asks Docker about each of records.
func survey(h *inventory.Host, records []*store.Record) (found []Sandbox) {
	var ids []string
	for _, r := range records {
		ids = append(ids, r.ContainerID)
	}
	for i, answer := range docker.InspectAll(ids, dockerWait) {
		found = append(found, judge(h, records[i], answer))
	}
	return found
}

func judge(h *inventory.Host, r *store.Record, alloc docker.Answer) Sandbox {
	s := Sandbox{Record: r}
	moved := alloc.Sandbox != r.Sandbox.Path || !link.Mounted(r.Sandbox)
	switch {
	case alloc.Err != nil:
		s.Fate, s.Why = Unknown, alloc.Err
	case !alloc.Exists && len(alloc.Stranded) == 0:
		s.Fate = Removed
	case alloc.Sandbox == "":
		s.Fate = Stopped
	case len(alloc.Stranded) > 0:
		s.Fate, s.Why = Stuck, errStranded(alloc.Allocation)
	case !r.InDocker():
		return judgeUnrecorded(r, alloc.Allocation)
	case !moved && (!parted(h, r) || len(alloc.Tasks) == 0): // with no task, a DEL may have been cut short
		s.Fate = Unchanged
	case moved && h.Life(r) == model.Alive && hasTask(r.Sandbox.Inode):
		// Docker knows nothing of a group's exec tasks, which outlast its restart.
		s.Fate, s.Why = Stuck, errors.New("one of its tasks still runs in its earlier network namespace")
	default:
		s.Fate, s.path = Remade, alloc.Sandbox
		if s.request, s.Why = request(r); s.Why != nil {
			s.Fate = Stuck
		}
	}
	return s
}

// judgeUnrecorded goes by whether the tasks have the interface that Nomad asked for.
func judgeUnrecorded(r *store.Record, alloc docker.Allocation) Sandbox {
	if len(alloc.Tasks) == 0 {
		return Sandbox{Record: r}
	}
	inside, err := link.OpenSandbox(alloc.Sandbox)
	if err != nil {
		return Sandbox{Record: r, Fate: Unknown, Why: err}
	}
	defer inside.Close()
	if inside.Exists(r.IfName) {
		return Sandbox{Record: r, Unfit: errNoRecord}
	}
	return Sandbox{Record: r, Fate: Stuck, Why: errNoRecord}
}

func errStranded(alloc docker.Allocation) error {
	return fmt.Errorf("its task %s runs in an earlier network namespace", strings.Join(alloc.Stranded, ", "))
}

// Refusal is the error for a Stuck sandbox.
func (s Sandbox) Refusal() error {
	return fmt.Errorf("%s cannot be attached again: %w; run `nomad alloc stop %s` to have it replaced", s.Record, s.Why, s.Record.ContainerID)
}
