// Package attach is the life cycle of an attachment: the order of its steps,
// how they are undone, who gives way to whom, and repair.
package attach

import (
	"errors"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Host is the machine's network namespace and gangway's state on it. It is for
// one goroutine.
type Host struct {
	links  *link.Host
	reader ruleset.Reader
	tables *nat.Tables
	// locked is what is known while the host's lock is held, and nil otherwise.
	*locked
}

type locked struct {
	plan *state.Plan
	// readOnly says that nothing may be written, the plan included.
	readOnly bool
	// commits is tables.Commits as of plan.Generation.
	commits uint32
	leases  map[string]*ipam.Leases
	// census is nil until someone needs every record.
	census *census
}

// Open connects to the host. It changes nothing.
func Open() (*Host, error) {
	if !privileged() {
		return nil, cnierr.New(types.ErrPluginNotAvailable, "uid %d lacks CAP_NET_ADMIN here; run gangway as root", unix.Geteuid())
	}
	reader, err := ruleset.Open()
	if err != nil {
		return nil, err
	}
	links, err := link.Open()
	if err != nil {
		reader.Close()
		return nil, err
	}
	return &Host{links: links, reader: reader, tables: nat.New(reader)}, nil
}

// With opens the host for one call of f.
func With[T any](f func(*Host) (T, error)) (result T, err error) {
	h, err := Open()
	if err != nil {
		return result, err
	}
	defer h.Close()
	return f(h)
}

func privileged() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err != nil || sets[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0
}

// Close waits for the kernel to finish what was deleted. Freeing elements and
// freeing a veth both take it many milliseconds, and here they overlap.
func (h *Host) Close() {
	h.tables.Close()
	h.reader.Close()
	h.links.Close()
}

// Links returns the host's links, for reading.
func (h *Host) Links() *link.Host { return h.links }

// Ruleset returns the host's nftables, for reading.
func (h *Host) Ruleset() ruleset.Reader { return h.reader }

// writing runs f under the host's lock, and then saves the plan. Calls may nest.
func (h *Host) writing(f func() error) error { return h.withLock(false, f) }

// reading is writing for an f that changes nothing.
func (h *Host) reading(f func() error) error { return h.withLock(true, f) }

func (h *Host) withLock(readOnly bool, f func() error) error {
	if h.locked != nil {
		return f()
	}
	lock, err := state.LockHost()
	if err != nil {
		return err
	}
	defer lock.Unlock()
	plan, err := state.LoadPlan(h.links.Origin)
	if err != nil {
		return err
	}
	plan.Settled = plan.Settled && plan.Records == state.Stamp(state.RecordDir)
	h.locked = &locked{plan: plan, readOnly: readOnly, commits: h.tables.Commits, leases: map[string]*ipam.Leases{}}
	defer func() {
		for _, leases := range h.leases {
			leases.Close()
		}
		h.locked = nil
	}()

	err = f()
	if !h.readOnly {
		// What matters was saved before it was acted on, so a DEL can bear a full /run.
		if err := h.savePlan(); err != nil {
			journal.Failure("%v", err)
		}
	}
	return err
}

func (h *Host) savePlan() error {
	// The rules are still right if every change since they were is gangway's own.
	if own := h.tables.Commits - h.commits; own > 0 && h.plan.Generation != 0 {
		if now, err := h.reader.Generation(); err == nil && now == h.plan.Generation+own {
			h.plan.Generation, h.commits = now, h.tables.Commits
		}
	}
	h.plan.Records = state.Stamp(state.RecordDir)
	for dir := range h.leases {
		if _, audited := h.plan.LeaseStamps[dir]; audited {
			h.plan.LeaseStamps[dir] = state.Stamp(dir)
		}
	}
	return h.plan.Save()
}

// unsettle says that the networks are about to change, so that if this process
// is killed the next one repairs.
func (h *Host) unsettle() error {
	h.plan.Settled, h.plan.Generation = false, 0
	return h.savePlan()
}

// leasesIn returns a folder of leases, which stays locked as long as the host does.
func (h *Host) leasesIn(dir string, create bool) (*ipam.Leases, error) {
	if leases := h.leases[dir]; leases != nil && (leases.Locked() || !create) {
		return leases, nil
	}
	leases, err := ipam.OpenLeases(dir, create)
	if err != nil {
		return nil, err
	}
	if h.leases[dir] = leases; h.plan.LeaseStamps[dir] != state.Stamp(dir) {
		delete(h.plan.LeaseStamps, dir)
	}
	return leases, nil
}

// The kernel usually removes a veth tens of milliseconds after its namespace
// goes. One lingering socket can delay that by minutes, which is too long to wait.
const (
	conflictWait = 3 * time.Second
	conflictPoll = 10 * time.Millisecond
)

// errAgain says that something gave way, so that an attempt should start over.
var errAgain = errors.New("try again")

// passing marks a conflict with an attachment that may be about to go.
type passing struct{ error }

func (p passing) Unwrap() error { return p.error }

// patiently runs attempt under the host's lock until it ends in anything but a
// passing conflict, or the wait is over.
func (h *Host) patiently(attempt func() error) error {
	var deadline time.Time
	for {
		err := h.writing(attempt)
		if errors.Is(err, errAgain) {
			continue
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(conflictWait)
		}
		if _, wait := errors.AsType[passing](err); !wait || time.Now().After(deadline) {
			return err
		}
		time.Sleep(conflictPoll)
	}
}
