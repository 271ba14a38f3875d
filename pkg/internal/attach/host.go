// Package attach is the life cycle of an attachment: ADD, DEL, CHECK and GC, and the
// diff that brings the host to what package model renders.
package attach

import (
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// What callers need of the packages below.
type (
	// Call is what a runtime says of every request, outside its JSON.
	Call = inventory.Call
	// Life says whether an attachment's container is still there.
	Life = model.Life
)

// The values of Life.
const (
	Alive     = model.Alive
	Dead      = model.Dead
	Elsewhere = model.Elsewhere
	// Waiting is how a View shows one that is dead until Docker starts it again.
	Waiting Life = "waiting"
)

// Host is the machine's network namespace and gangway's state on it. It is for
// one goroutine.
type Host struct{ inv *inventory.Host }

// Open connects to the host. It changes nothing.
func Open() (*Host, error) {
	inv, err := inventory.Open()
	if err != nil {
		return nil, err
	}
	return &Host{inv}, nil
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

// Resident marks h as a daemon's, which may outlive an upgrade. It then writes
// nothing once a later release has.
func (h *Host) Resident() *Host {
	h.inv.Resident = true
	return h
}

// Close waits for the kernel to finish what was deleted.
func (h *Host) Close() { h.inv.Close() }

// Links returns the host's links, for reading.
func (h *Host) Links() *link.Host { return h.inv.Links }

// Ruleset returns the host's nftables, for reading.
func (h *Host) Ruleset() ruleset.Reader { return h.inv.Ruleset }

// Status fails if no ADD of request could work on a kernel that has its modules.
func (h *Host) Status(call Call, request *config.Request) error {
	if err := firewall.Require(&kernel.Network{Network: request.Network, Subnets: kernel.SubnetsIn(request.IPAM.Ranges)}); err != nil {
		return err
	}
	if err := store.Writable(); err != nil {
		return err
	}
	if d := call.Delegate(request.IPAM.Delegate); d != nil {
		_, err := ipam.Call(d, "STATUS", kernel.Key{}, "")
		return err
	}
	return nil
}
