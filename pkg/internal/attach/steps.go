package attach

import (
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// A step is one piece of an attachment. ADD, CHECK, DEL and repair are walks
// over these, under every name that the binary has.
type step struct {
	// parts are the jobs that need the step.
	parts config.Parts
	scope scope
	// claim decides what the step will take, and may make the dead give way.
	// It changes nothing else, so a request that cannot be met leaves no trace.
	claim func(*addition) error
	apply func(*addition) error
	// verify compares the host with a live attachment's record.
	verify func(*Host, *state.Record, *state.Network) ([]drift.Fault, error)
}

// scope says whom a step serves.
type scope int

const (
	ofAttachment scope = iota
	// The steps of a network need no container, and stay when its last one goes.
	ofNetwork
)

const networked = config.PartLink | config.PartFirewall | config.PartPorts

// steps returns the steps in the order that ADD applies them. Host.undo has the
// way back.
func steps() []step {
	return []step{
		{networked, ofNetwork, (*addition).claimNetwork, (*addition).planNetwork, nil},
		{config.PartAddress, ofAttachment, (*addition).claimAddresses, (*addition).leaseAddresses, (*Host).verifyLeases},
		{config.PartLink | config.PartPorts, ofAttachment, (*addition).displaceLeftovers, nil, (*Host).verifyUnshadowed},
		{config.PartLink, ofNetwork, nil, (*addition).makeBridge, (*Host).verifyBridge},
		{config.PartLink, ofAttachment, (*addition).claimInterface, (*addition).makeVeth, (*Host).verifyVeth},
		{networked, ofNetwork, nil, (*addition).writeTables, (*Host).verifyTables},
		{config.PartFirewall | config.PartPorts, ofNetwork, nil, (*addition).openFirewalls, (*Host).verifyFirewalls},
		{config.PartLink | config.PartPorts, ofAttachment, (*addition).claimPorts, (*addition).addElements, (*Host).verifyElements},
		{networked, ofNetwork, nil, (*addition).startRouting, (*Host).verifyRouting},
	}
}

// undo takes away r's own steps, or those of some parts.
//
// The veth goes first: the kernel's slow work on it then overlaps the rest, and
// an attachment that is killed halfway is a dead one, which others reclaim. The
// address goes last, and only if nothing is left that leads to it. A lease goes
// with the record, in forget.
func (h *Host) undo(r *state.Record, parts config.Parts) error {
	if parts.Has(config.PartLink) {
		if err := h.links.Delete(r.Name); err != nil {
			return err
		}
	}
	if err := h.removeElements(r, parts); err != nil || !parts.Has(config.PartAddress) || r.Delegate == nil {
		return err
	}
	return h.releaseAddresses(r)
}

// ensure mends whatever a verify found.
func ensure(faults []drift.Fault, err error) error {
	if err == nil {
		_, err = drift.Mend(faults)
	}
	return err
}

func (a *addition) makeBridge() error {
	if !a.changed {
		return nil
	}
	if err := a.takeOverBridge(); err != nil {
		return err
	}
	return ensure(a.links.VerifyBridge(a.network))
}

func (h *Host) verifyBridge(_ *state.Record, n *state.Network) ([]drift.Fault, error) {
	faults, err := h.links.VerifyBridge(n)
	if err != nil {
		return nil, err
	}
	routes, err := h.links.VerifySubnetRoutes(n)
	return append(faults, routes...), err
}

func (a *addition) makeVeth() (err error) {
	// An announcement goes to every port of the bridge, so it is saved for the
	// addresses that may have been there before.
	for _, addr := range a.record.Addresses {
		a.unheard = a.network.Use(addr.Prefix.Addr()) && a.unheard
	}
	a.pair, err = a.links.Attach(a.record, a.network, a.sandbox, a.request.Interface)
	return err
}

func (h *Host) verifyVeth(r *state.Record, n *state.Network) ([]drift.Fault, error) {
	return h.links.VerifyPort(r, n)
}

func (a *addition) writeTables() error {
	if !a.changed {
		return nil
	}
	if err := ensure(a.tables.Verify(a.plan.Networks)); err != nil {
		return err
	}
	return ensure(a.verifyFlows())
}

func (h *Host) verifyTables(*state.Record, *state.Network) ([]drift.Fault, error) {
	return h.tables.Verify(h.plan.Networks)
}

func (a *addition) openFirewalls() error {
	if !a.changed {
		return nil
	}
	return ensure(firewall.Verify(a.reader, a.plan))
}

func (h *Host) verifyFirewalls(*state.Record, *state.Network) ([]drift.Fault, error) {
	return firewall.Verify(h.reader, h.plan)
}

// startRouting comes last: route_localnet must wait for its guard, and
// forwarding is the one change that a failed ADD could not safely take back.
func (a *addition) startRouting() error {
	a.network.Loopback = a.network.Loopback || needsLoopback(a.record, a.network)
	return ensure(a.verifyRouting(a.record, a.network))
}

func (h *Host) verifyRouting(r *state.Record, n *state.Network) ([]drift.Fault, error) {
	faults, err := h.verifyLoopback(r, n)
	return append(link.VerifyRouting(n), faults...), err
}

// verifyLoopback covers a container that has a link of its own in place of a bridge.
func (h *Host) verifyLoopback(r *state.Record, n *state.Network) ([]drift.Fault, error) {
	if addr, _ := r.Addr(false); n.Bridge == "" && needsLoopback(r, n) {
		if by := h.links.LinkTo(addr.Prefix.Addr()); by != nil {
			return link.VerifyLoopback(n.Name, by.Attrs().Name), nil
		}
	}
	return nil, nil
}

// needsLoopback reports whether r has a port that answers on the host's loopback.
func needsLoopback(r *state.Record, n *state.Network) bool {
	if _, ipv4 := r.Addr(false); !ipv4 || !n.Publish.SNAT {
		return false
	}
	for _, run := range r.Ports {
		if ip := run.HostIP; !ip.IsValid() || ip.Is4() && (ip.IsUnspecified() || ip.IsLoopback()) {
			return true
		}
	}
	return false
}
