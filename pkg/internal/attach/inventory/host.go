// Package inventory is what gangway knows of a host: the plan, the records, which
// of them are alive, and how to rebuild them from the kernel.
//
// All of it is read and changed through a Tx, which lasts as long as the host's
// lock is held. Nothing else keeps a cache.
package inventory

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Host is the machine's network namespace. It is for one goroutine.
type Host struct {
	Links   *link.Host
	Ruleset ruleset.Reader
	// Tables is written only within a Tx.
	Tables *nat.Tables

	// madeDirty says that this call found the plan clean and has made it dirty. repaired says that it has counted a repair.
	madeDirty, repaired bool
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

// Elements returns the elements of every attachment.
func (h *Host) Elements() (map[nat.Slot]nat.Element, error) {
	if !h.HasNftables() {
		return nil, nil
	}
	return h.Tables.Elements()
}

// OthersPorts returns the links on a bridge that gangway did not put there.
func (h *Host) OthersPorts(name string) ([]netlink.Link, error) {
	bridge, err := h.Links.Link(name)
	if bridge == nil {
		return nil, err
	}
	ports, err := h.Links.Ports(bridge)
	return slices.DeleteFunc(ports, func(l netlink.Link) bool { return store.IsName(l.Attrs().Name) }), err
}

// OthersAddresses returns the addresses of other plugins' containers on a bridge.
func (h *Host) OthersAddresses(name string) (held []netip.Addr, err error) {
	bridge, err := h.Links.Link(name)
	if bridge == nil {
		return nil, err
	}
	peers, err := h.Links.Peers()
	for _, p := range peers {
		if p.OfOtherPlugin() && p.Attrs().MasterIndex == bridge.Attrs().Index {
			held = append(held, p.Addresses...)
		}
	}
	return held, err
}

// Uplink returns a port by which a bridge may be the LAN, or nil.
func (h *Host) Uplink(bridge netlink.Link) (netlink.Link, error) { return h.Links.Uplink(bridge) }
