// Package nomad has what only Nomad needs: an allocation that replaces another, and
// the namespaces that Docker makes again. It decides, and package attach acts. Each
// verb has one entry point here: Add, Check, Repair, GC and Doctor. DEL needs none.
package nomad

import (
	"fmt"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// dockerWait is how long dockerd has to answer about one allocation. No lock of
// the host's may be held meanwhile.
const dockerWait = 3 * time.Second

// Add returns what an ADD must know of the allocations in its way. The caller holds
// the lock of the record called name.
//
// It refuses an ADD that would leave a running task in one namespace and its network
// in another. After a CHECK that failed, Nomad replaces the pause container and sends
// ADD, though the tasks run on in the first. A refusal has it reschedule. Only an
// allocation that was attached before waits for Docker's answer.
func Add(h *inventory.Host, call inventory.Call, name string, request *config.Request) (Addition, error) {
	a := Addition{host: h, request: request, own: kernel.Attachment{Key: call.Key, Name: name, Workload: request.Workload}, ran: map[string]bool{}}
	if !call.Role.Parts().Has(config.PartLink) || !call.Key.IsAllocation() || !(kernel.Sandbox{Path: call.Netns}).IsDockers() {
		return a, nil
	}
	earlier, _ := readCached(cachePath(request.Network.Name, call.Key)) // absent until an ADD has succeeded
	known := earlier.sandbox()
	if r, err := store.Load(name); known == "" && err == nil {
		known = r.Sandbox.Path
	}
	if known == "" || known == call.Netns {
		return a, nil
	}
	alloc, err := docker.Inspect(call.Key.ContainerID, time.Now().Add(dockerWait))
	if err == nil && len(alloc.Stranded) > 0 {
		err = errStranded(alloc)
	}
	if err != nil {
		return a, fmt.Errorf("allocation %s was attached before, and is refused a second namespace: %w; let Nomad reschedule it", call.Key.ContainerID, err)
	}
	a.movesTo = call.Netns
	return a, nil
}

// Check returns the sandbox that a CHECK must attach before it can pass, or nil.
func Check(h *inventory.Host, call inventory.Call, name string) (*Sandbox, error) {
	r, err := store.Load(name)
	if err != nil || !parted(h, r) {
		return nil, nil // CHECK goes on to say what is wrong
	}
	alloc, err := docker.Inspect(r.ContainerID, time.Now().Add(dockerWait))
	switch s := judge(h, r, docker.Answer{Allocation: alloc, Err: err}); {
	case s.Fate == Unknown:
		return nil, fmt.Errorf("%s has lost its link: %w", r, s.Why)
	case s.Fate == Stuck:
		return nil, s.Refusal()
	case s.Fate == Remade && s.path == call.Netns:
		return &s, nil
	default:
		return nil, nil
	}
}

// Repair returns the sandbox of each allocation that lacks its namespace or its
// link, oldest first. With none such, it asks Docker nothing.
func Repair(h *inventory.Host) ([]Sandbox, error) {
	records, err := store.InDocker()
	records = slices.DeleteFunc(records, func(r *store.Record) bool { return !parted(h, r) })
	return survey(h, store.OldestFirst(slices.Values(records))), err
}

// GC returns those of the waiting records that Docker no longer has.
func GC(h *inventory.Host, waiting []*store.Record) (ended []*store.Record) {
	for _, s := range survey(h, waiting) {
		if s.Fate == Removed {
			ended = append(ended, s.Record)
		}
	}
	return ended
}

// Doctor returns the sandbox of every allocation in Docker, whoever attached it.
func Doctor(h *inventory.Host) ([]Sandbox, error) {
	records, err := store.InDocker()
	records = slices.DeleteFunc(records, func(r *store.Record) bool { return h.Life(r) == model.Elsewhere })
	records = store.OldestFirst(slices.Values(records))
	for _, add := range addedInDocker() {
		if !slices.ContainsFunc(records, func(r *store.Record) bool { return r.Key == add.Key }) {
			records = append(records, &store.Record{Attachment: kernel.Attachment{Key: add.Key, Network: config.Network{Name: add.NetworkName}}})
		}
	}
	found := survey(h, records)
	for i, s := range found {
		if s.Record.InDocker() && (s.Fate == Unchanged || s.Fate == Unknown) {
			_, found[i].Unfit = request(s.Record)
		}
	}
	return found, err
}
