package model

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// sharePorts leaves each port in one of parts, which are oldest first. It returns a
// fault for each that loses a port to another container.
//
// A container on two networks asks for the same ports on both. One attachment holds
// them, by choice the one that its replies leave by. Two containers want one port only
// if someone deleted the first one's from its map, and then the later keeps it.
func sharePorts(parts []Part) (denied []drift.Fault) {
	holders := map[nat.Slot]*store.Record{}
	for _, part := range parts {
		r := part.Record
		for _, e := range part.Ports {
			if holder := holders[e.Slot]; holder == nil || holder.ContainerID != r.ContainerID || outranks(r, holder, e) {
				holders[e.Slot] = r
			}
		}
	}
	for i, part := range parts {
		r, named := part.Record, map[*store.Record]bool{}
		parts[i].Ports = slices.DeleteFunc(part.Ports, func(e nat.Element) bool {
			holder := holders[e.Slot]
			if holder.ContainerID != r.ContainerID && !named[holder] {
				named[holder] = true
				denied = append(denied, drift.Fault{
					Piece: drift.Port, Network: r.Network.Name, Attachment: r.Name, Text: fmt.Sprintf("%s of %s is taken by %s", e, r, holder),
				})
			}
			return holder != r
		})
	}
	return denied
}

func outranks(r, holder *store.Record, port nat.Element) bool {
	b, _ := port.Binding()
	return r.Outranks(holder, b.Host.Addr().Is6())
}

// WantedPorts returns elements in the slots that r's ports would take. Where they
// lead is not known yet.
func (r Request) WantedPorts() []nat.Element {
	if len(r.Ports) == 0 {
		return nil
	}
	draft := r.Record.Attachment
	draft.Addresses = slices.Concat(draft.Addresses, r.Granted)
	for _, set := range r.IPAM.Ranges {
		draft.Addresses = append(draft.Addresses, kernel.LoneAddress(set[0].Start))
	}
	return nat.PortElements(&draft)
}

// admitPorts returns a conflict for each other container that has one of the ports,
// and for a host process that listens on one.
func (a *admission) admitPorts() (conflicts []Conflict) {
	if len(a.request.Ports) == 0 {
		return nil
	}
	r := a.Record
	if err := requireFamilies(r); err != nil && a.request.strict() {
		return refuse(err)
	}
	lowest := lowestByOwner(a.facts.Ports)
	for _, owner := range slices.Sorted(maps.Keys(lowest)) {
		// Elements that have no record, or are this container's own, are Render's to settle.
		holder := a.state.Record(owner)
		switch {
		case holder == nil, owner == r.Name:
		case holder.ContainerID == "" && !a.facts.alive(holder):
		case holder.ContainerID == r.ContainerID && a.facts.alive(holder):
		default:
			conflicts = append(conflicts, a.facts.heldBy(holder, fmt.Sprintf("host port %s is published by", lowest[owner].Port()), "pick another port"))
		}
	}
	return append(conflicts, refuseListeners(r, a.facts.Listeners)...)
}

// lowestByOwner returns one port of each owner, to name in a refusal.
func lowestByOwner(elements map[nat.Slot]nat.Element) map[string]nat.Binding {
	lowest := map[string]nat.Binding{}
	for _, e := range elements {
		b, _ := e.Binding()
		if first, ok := lowest[e.Owner]; !ok || cmp.Or(b.Host.Compare(first.Host), cmp.Compare(b.Protocol, first.Protocol)) < 0 {
			lowest[e.Owner] = b
		}
	}
	return lowest
}

// requireFamilies refuses a port that could lead nowhere.
func requireFamilies(r *store.Record) error {
	for _, run := range r.Ports {
		if len(r.Addresses) == 0 {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"portMappings: network %s gives no address to publish port %d to; add an ipam range, or remove the capability", r.Network.Name, run.HostPort)
		}
		if _, ok := r.Addr(run.HostIP.Is6()); !ok && run.HostIP.IsValid() && !run.HostIP.IsUnspecified() {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"portMappings: hostIP %q: network %s has no range of that family; add one, or publish on another address", run.HostIP, r.Network.Name)
		}
	}
	return nil
}

// Listener is a host process's socket on one of a request's ports.
type Listener struct {
	sockets.Listener
	// Process names the socket's owner. It is called only for a refusal, as that takes a search.
	Process func() string
}

// refuseListeners refuses a port that would take a listener's traffic.
func refuseListeners(r *store.Record, listeners []Listener) []Conflict {
	if len(listeners) == 0 {
		return nil
	}
	for _, e := range nat.PortElements(&r.Attachment) {
		b, _ := e.Binding()
		for _, l := range listeners {
			samePort := l.Protocol == b.Protocol && l.Addr.Port() == b.Host.Port()
			if samePort && shadows(b.Host.Addr(), l.Listener) && !spares(r.Network.Publish, l.Listener) {
				return refuse(fmt.Errorf("host port %s is in use by %s, listening on %s; pick another port, or set takeOverHostPorts", b.Port(), l.Process(), l.Addr))
			}
		}
	}
	return nil
}

// spares reports whether conditions leave l's address to the host.
func spares(publish config.Publish, l sockets.Listener) bool {
	addr := l.Addr.Addr()
	return !addr.IsUnspecified() && !publish.Conditions(addr.Is6()).Destination.Holds(addr)
}

// shadows reports whether a port published on host would conflict with l, as it
// would for bind(2). A wildcard leaves listeners such as 127.0.0.53 their traffic.
func shadows(host netip.Addr, l sockets.Listener) bool {
	addr := l.Addr.Addr()
	switch {
	case host.Is6() != addr.Is6():
		return l.DualStack
	case host.IsUnspecified():
		return nat.Covers(addr)
	default:
		return addr.IsUnspecified() || addr == host
	}
}
