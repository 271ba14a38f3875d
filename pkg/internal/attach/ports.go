package attach

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// elementsOf returns the elements that some parts of r need.
func elementsOf(r *state.Record, parts config.Parts) []nat.Element {
	var elements []nat.Element
	if parts.Has(config.PartPorts) {
		elements = nat.PortElements(r)
	}
	if parts.Has(config.PartLink) {
		elements = append(elements, nat.SpoofElements(r)...)
	}
	return elements
}

// claimPorts makes sure that nobody else has the ports.
func (a *addition) claimPorts() (err error) {
	r := a.record
	if !a.parts.Has(config.PartPorts) || len(r.Ports) == 0 {
		return nil
	}
	if a.call.Role == config.RoleGangway {
		if err := requireFamilies(r); err != nil {
			return err
		}
	}
	want := nat.PortElements(r)
	if a.rivals, err = a.tables.Rivals(want); err != nil {
		return err
	}
	if err := a.displaceRivals(); err != nil || a.request.TakeOverHostPorts {
		return err
	}
	return refuseListeners(r.Ports, want)
}

// requireFamilies refuses a port that could lead nowhere.
func requireFamilies(r *state.Record) error {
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

// displaceRivals leaves in a.rivals only what this container holds on another network.
func (a *addition) displaceRivals() error {
	examples := map[string]nat.Binding{}
	for slot, e := range a.rivals {
		b, _ := e.Binding()
		if e.Owner == a.record.Name && a.previous != nil {
			delete(a.rivals, slot) // these go with the previous record
		} else if first, ok := examples[e.Owner]; !ok || cmp.Or(b.Host.Compare(first.Host), cmp.Compare(b.Protocol, first.Protocol)) < 0 {
			examples[e.Owner] = b
		}
	}
	var outcome error
	for _, owner := range slices.Sorted(maps.Keys(examples)) {
		holder, err := a.holder(owner)
		switch {
		case err != nil:
		case holder == nil || holder.ContainerID == "" && a.lifeOf(holder) != Alive:
			err = cmp.Or(ensure(a.verifyOwners()), errAgain)
		case holder.ContainerID != a.record.ContainerID || a.lifeOf(holder) != Alive:
			err = a.evict(holder, fmt.Sprintf("host port %s is published by", examples[owner].Port()), "pick another port")
		}
		if err != nil && !errors.Is(err, errAgain) {
			return err
		}
		outcome = cmp.Or(outcome, err)
	}
	return outcome
}

// holder returns the record that an element names, if there is one.
func (h *Host) holder(owner string) (*state.Record, error) {
	if !state.IsName(owner) {
		return nil, nil
	}
	return h.find(owner)
}

// refuseListeners fails if a host process listens where want would take its traffic.
func refuseListeners(ports state.Ports, want []nat.Element) error {
	for _, protocol := range []config.Protocol{config.TCP, config.UDP, config.SCTP} {
		low, high := ports.Span(protocol)
		if high == 0 {
			continue
		}
		all, err := sockets.Listeners(protocol, low, high)
		if err != nil {
			return err
		}
		byPort := map[uint16][]sockets.Listener{}
		for _, l := range all {
			byPort[l.Addr.Port()] = append(byPort[l.Addr.Port()], l)
		}
		for i := 0; i < len(want) && len(all) > 0; i++ {
			b, _ := want[i].Binding()
			for _, l := range byPort[b.Host.Port()] {
				if b.Protocol == protocol && shadows(b.Host.Addr(), l) {
					return fmt.Errorf("host port %s is in use by %s, listening on %s; pick another port, or set takeOverHostPorts",
						b.Port(), l.Owner(), l.Addr)
				}
			}
		}
	}
	return nil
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

func (a *addition) addElements() error {
	want := elementsOf(a.record, a.parts)
	if a.record.SpoofCheck {
		stale, err := a.tables.Holders(nat.SpoofElements(a.record))
		if err != nil {
			return err
		}
		want = slices.DeleteFunc(want, func(e nat.Element) bool { return stale[e.Slot] == e })
	}
	return ensure(a.compareElements(a.record, want, a.rivals))
}

func (h *Host) verifyElements(r *state.Record, _ *state.Network) ([]drift.Fault, error) {
	want := elementsOf(r, r.Parts)
	held, err := h.tables.Holders(want)
	if err != nil {
		return nil, err
	}
	return h.compareElements(r, want, held)
}

// compareElements returns one fault for the elements of want that held lacks.
//
// A container on two networks asks for the same ports on both. One attachment
// holds them, by choice the one that its replies leave by.
func (h *Host) compareElements(r *state.Record, want []nat.Element, held map[nat.Slot]nat.Element) ([]drift.Fault, error) {
	var remove, add []nat.Element
	var faults []drift.Fault
	holders := map[string]*state.Record{r.Name: nil}
	minor := true
	for _, e := range want {
		have, taken := held[e.Slot]
		if have == e {
			continue
		}
		holder, known := holders[have.Owner]
		if !known {
			var err error
			if holder, err = h.holder(have.Owner); err != nil {
				return nil, err
			} else if holder != nil && h.lifeOf(holder) != Alive {
				holder = nil
			}
			holders[have.Owner] = holder
		}
		switch {
		case holder == nil:
			minor = false
		case holder.ContainerID != r.ContainerID:
			if !known {
				faults = append(faults, drift.Fault{Piece: drift.Port, Network: r.Network.Name, Text: fmt.Sprintf("%s of %s is taken by %s", describe(e), r, holder)})
			}
			continue
		default:
			h.noteSharing(r, holder)
			if b, _ := e.Binding(); !r.Outranks(holder, b.Host.Addr().Is6()) {
				continue
			}
		}
		if add = append(add, e); taken {
			remove = append(remove, have)
		}
	}
	if len(add) == 0 {
		return faults, nil
	}
	return append(faults, drift.Fault{
		Piece: drift.Port, Network: r.Network.Name, Minor: minor, Text: fmt.Sprintf("%s of %s is not in place", describeAll(add), r),
		Mend: func() error {
			if err := h.tables.Change(remove, add); err != nil {
				return err
			}
			return h.tables.Redirect(add)
		},
	}), nil
}

func (h *Host) noteSharing(records ...*state.Record) {
	for _, r := range records {
		if !slices.Contains(h.plan.Sharing, r.Name) {
			h.plan.Sharing = append(h.plan.Sharing, r.Name)
		}
	}
}

func describe(e nat.Element) string {
	if b, ok := e.Binding(); ok {
		return "host port " + b.Port().String()
	}
	return "macspoofchk"
}

func describeAll(elements []nat.Element) string {
	if len(elements) == 1 {
		return describe(elements[0])
	}
	return fmt.Sprintf("%s (and %d more)", describe(elements[0]), len(elements)-1)
}

// verifyOwners finds the elements that no live attachment asks for.
func (h *Host) verifyOwners() ([]drift.Fault, error) {
	live, err := h.alive()
	if err != nil {
		return nil, err
	}
	held, err := h.elements()
	if err != nil {
		return nil, err
	}
	for _, r := range live {
		for _, e := range elementsOf(r, r.Parts) {
			if held[e.Slot].Owner == r.Name {
				delete(held, e.Slot)
			}
		}
	}
	orphans := slices.DeleteFunc(slices.Collect(maps.Values(held)), func(e nat.Element) bool { return slices.Contains(h.census.newer, e.Owner) })
	if len(orphans) == 0 {
		return nil, nil
	}
	slices.SortFunc(orphans, func(x, y nat.Element) int { return cmp.Compare(describe(x), describe(y)) })
	return []drift.Fault{{
		Piece: drift.Port, Minor: true, Text: describeAll(orphans) + " has no live owner",
		Mend: func() error {
			if err := h.tables.Change(orphans, nil); err != nil {
				return err
			}
			return h.tables.Forget(orphans)
		},
	}}, nil
}

// removeElements deletes those of r's elements that are still its own, and then their flows.
func (h *Host) removeElements(r *state.Record, parts config.Parts) error {
	want := elementsOf(r, parts)
	if len(want) == 0 {
		return nil
	}
	err := h.writing(func() error {
		held, err := h.tables.Holders(want)
		if err != nil {
			return err
		}
		own := slices.DeleteFunc(slices.Clone(want), func(e nat.Element) bool { return held[e.Slot].Owner != r.Name })
		err = h.tables.Change(own, nil)
		if err != nil && len(own) > 0 {
			// Someone may have flushed the ruleset just now, which does as well.
			if held, _ := h.tables.Holders(own); held != nil && len(held) == 0 {
				return nil
			}
		}
		return err
	})
	if err != nil || r.Origin != h.links.Origin {
		return err
	}
	return h.tables.Forget(want)
}

// verifyFlows notices a table that gangway has not yet caught up with.
func (h *Host) verifyFlows() ([]drift.Fault, error) {
	table, err := h.reader.Table(nat.Inet)
	if err != nil || !table.Exists || table.Handle == h.plan.TableHandle {
		return nil, err
	}
	return []drift.Fault{{Piece: drift.NAT, Minor: true, Text: "UDP flows may be older than nftables table " + nat.Inet.String(), Mend: func() error {
		if err := h.tables.Resume(h.plan.Networks); err != nil {
			return err
		}
		h.plan.TableHandle = table.Handle
		return nil
	}}}, nil
}
