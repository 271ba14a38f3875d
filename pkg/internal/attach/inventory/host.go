// Package inventory reads what package model decides by: gangway's state, and the
// kernel's facts. It rebuilds the state that is lost.
//
// All of it is read and changed through a Tx, which lasts as long as the host's
// lock is held. Nothing else keeps a cache.
package inventory

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Call is what a runtime says of every request, outside its JSON.
type Call struct {
	Role config.Role
	Key  kernel.Key
	// Netns, Path and Args are CNI_NETNS, CNI_PATH and CNI_ARGS.
	Netns, Path, Args string
}

// Delegate returns how this call reaches an IPAM plugin, or nil if d is.
func (c Call) Delegate(d *config.Delegate) *store.Delegate {
	if d == nil {
		return nil
	}
	return &store.Delegate{Delegate: *d, Path: c.Path, Args: c.Args}
}

// Conflict is a conflict along with what the packages that do I/O know of it.
type Conflict struct {
	model.Conflict
	// Veth leads to a Holder that another plugin attached.
	Veth netlink.Link
	// Timeout is how long it is worth waiting for, if longer than usual.
	Timeout time.Duration
	// Replaced says that Holder is alive, and gives way to its replacement all the same.
	Replaced bool
	// Clear evicts something other than Holder. It runs outside the host's lock, and so
	// must check again what it relies on.
	Clear func() error
}

// Host is the machine's network namespace. It is for one goroutine.
type Host struct {
	Links   *link.Host
	Ruleset ruleset.Reader
	// Tables is written only within a Tx.
	Tables *nat.Tables
	// Resident marks a process that may outlive an upgrade. It writes nothing once a later release has.
	Resident bool
	// ManagersDue says that the network managers' files have changed, and that they have not been told.
	ManagersDue bool

	// files is the policy files as they were last read.
	files *reading
	// member is the cluster's, as it was read with them.
	member *store.Member
	// repaired says that this call has counted a repair.
	repaired bool
	// queued is how long it has waited for the host's lock, in all.
	queued time.Duration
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
	return &Host{Links: links, Ruleset: reader, Tables: nat.New(reader)}, nil
}

func privileged() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err != nil || sets[0].Effective&(1<<unix.CAP_NET_ADMIN) != 0
}

// Close waits for the kernel to finish what was deleted. Freeing elements and
// freeing a veth both take it many milliseconds, and here they overlap.
func (h *Host) Close() {
	h.Tables.Close()
	h.Ruleset.Close()
	h.Links.Close()
}

// CountRepair counts a repair for gangway metrics. However many parts of one call mend something, that is one repair.
func (h *Host) CountRepair() {
	if !h.repaired {
		journal.Repair.Count()
	}
	h.repaired = true
}

// HasNftables reports false on a kernel that can serve host-local and no more.
func (h *Host) HasNftables() bool {
	_, err := h.Ruleset.Generation()
	return !errors.Is(err, ruleset.ErrNoNftables)
}

// OthersPorts returns the links on a bridge that gangway did not put there.
func (h *Host) OthersPorts(name string) ([]netlink.Link, error) {
	bridge, err := h.Links.Link(name)
	if bridge == nil {
		return nil, err
	}
	ports, err := h.Links.Ports(bridge)
	return slices.DeleteFunc(ports, func(l netlink.Link) bool { return kernel.IsName(l.Attrs().Name) }), err
}

// OthersAddresses returns the addresses of other plugins' containers, by their bridge.
func (h *Host) OthersAddresses() (map[string][]netip.Addr, error) {
	peers, err := h.Links.Peers()
	held, bridges := map[string][]netip.Addr{}, map[int]string{}
	for _, p := range peers {
		index := p.Attrs().MasterIndex
		if !p.OfOtherPlugin() || index == 0 {
			continue
		}
		if bridges[index] == "" {
			bridges[index] = h.Links.Name(index)
		}
		held[bridges[index]] = append(held[bridges[index]], p.Addresses...)
	}
	return held, err
}

// Life says whether r's container is still there.
func (h *Host) Life(r *store.Record) model.Life {
	return model.LifeOf(r, h.Links.Origin, r.OwnsLink() && h.Links.Exists(r.Name))
}

// Waiting reports whether r is dead only until Docker makes its namespace again.
// It keeps its addresses, unless the range is full.
func (h *Host) Waiting(r *store.Record) bool { return r.InDocker() && h.Life(r) == model.Dead }

// RefuseElsewhere fails for an attachment of another host namespace that is still in use.
func (h *Host) RefuseElsewhere(r *store.Record) error {
	if h.Life(r) == model.Elsewhere && store.HasPlan(r.Origin) {
		return model.ErrElsewhere(r)
	}
	return nil
}
