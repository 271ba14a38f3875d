package attach

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat/reference"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// The reference plugins' port rules come before gangway's, and outlive a
// container whose DEL was lost. This file keeps them from taking gangway's traffic.

// leftovers returns the reference's rules for some parts. A table that cannot
// be read is no reason to fail a request.
func (h *Host) leftovers(parts config.Parts) []reference.Leftover {
	found, err := reference.Find(h.reader, parts)
	if err != nil {
		journal.Failure("look for the reference plugins' rules: %v", err)
	}
	return found
}

// holderOf stands in for the record that a leftover's container lacks.
func holderOf(l reference.Leftover) *state.Record {
	r := &state.Record{Key: state.Key{ContainerID: l.ContainerID}, Network: config.Network{Name: l.Network}, Ports: state.FoldPorts(l.Ports)}
	if l.Addr.IsValid() {
		r.Addresses = []state.Address{hostAddress(l.Addr)}
	}
	return r
}

func describeHolder(l reference.Leftover) string {
	return fmt.Sprintf("container %s at %s, which the reference plugins attached", cmp.Or(holderOf(l).ShortID(), "unknown"), l.Addr)
}

// removeLeftovers deletes rules, and then the flows that they set up.
func (h *Host) removeLeftovers(leftovers []reference.Leftover) error {
	if err := reference.Remove(leftovers...); err != nil {
		return fmt.Errorf("remove the reference plugins' rules: %w", err)
	}
	var published []nat.Element
	for _, l := range leftovers {
		published = append(published, nat.PortElements(holderOf(l))...)
	}
	return h.tables.Forget(published)
}

// within returns those of networks that l's container may be on.
func within(l reference.Leftover, networks []*state.Network) []*state.Network {
	return slices.DeleteFunc(slices.Clone(networks), func(n *state.Network) bool {
		return !slices.ContainsFunc(n.Subnets, func(s state.Subnet) bool { return s.Prefix.Contains(l.Addr) })
	})
}

// lifeOfLeftover goes by whether any container has l's address, and no other
// has been given it. It returns the link that shows so. Where nothing shows
// either way, it answers Alive with no link.
func (h *Host) lifeOfLeftover(l reference.Leftover, peers []link.Peer, networks []*state.Network) (Life, *link.Peer) {
	other := func(id string) bool { return id != "" && l.ContainerID != "" && id != l.ContainerID }
	for _, n := range within(l, networks) {
		if n.LeaseDir == "" || l.Network != "" && l.Network != n.Name {
			continue
		}
		if leases, err := h.leasesIn(n.LeaseDir, false); err == nil {
			if lease, _, _ := leases.Get(l.Addr); !lease.Torn() && other(lease.Key().ContainerID) {
				return Dead, nil
			}
		}
	}
	if at := slices.IndexFunc(peers, func(p link.Peer) bool { return p.Holds(l.Addr) && !other(link.Owner(p).ContainerID) }); at >= 0 {
		return Alive, &peers[at]
	}
	by := h.links.LinkTo(l.Addr)
	if by == nil {
		return Dead, nil
	}
	silent := slices.ContainsFunc(peers, func(p link.Peer) bool {
		return p.Foreign() && len(p.Addresses) == 0 && (p.Attrs().MasterIndex == by.Attrs().Index || p.Attrs().Index == by.Attrs().Index)
	})
	if silent || by.Type() != "bridge" && by.Type() != "veth" {
		return Alive, nil
	}
	return Dead, nil
}

// shadow is a port of the reference's that takes the traffic of one of gangway's.
type shadow struct {
	reference.Leftover
	port config.Port
	of   *state.Record
	// veth is nil where no link is seen to lead to the holder.
	veth *link.Peer
}

// shadowed returns a port of records that l's rules take traffic from.
func shadowed(l reference.Leftover, published map[config.Port][]binding) (config.Port, *state.Record) {
	for _, p := range l.Ports {
		for _, b := range published[config.Port{Protocol: p.Protocol, HostPort: p.HostPort}] {
			host := b.Host.Addr()
			if host.Is6() == l.Addr.Is6() && (!p.HostIP.IsValid() || p.HostIP == host || host.IsUnspecified() && nat.Covers(p.HostIP)) {
				return b.Port(), b.of
			}
		}
	}
	return config.Port{}, nil
}

type binding struct {
	nat.Binding
	of *state.Record
}

func bindingsByPort(records []*state.Record) map[config.Port][]binding {
	published := map[config.Port][]binding{}
	for _, r := range records {
		for _, e := range nat.PortElements(r) {
			b, _ := e.Binding()
			key := config.Port{Protocol: b.Protocol, HostPort: b.Host.Port()}
			published[key] = append(published[key], binding{b, r})
		}
	}
	return published
}

// compareLeftovers returns faults for the dead containers' ports that shadow one
// of records', or lead into one of networks, whose addresses will be given again.
// It returns the live containers' that shadow apart, as they have no mend.
func (h *Host) compareLeftovers(networks []*state.Network, records []*state.Record) (faults []drift.Fault, live []shadow, err error) {
	leftovers := h.leftovers(config.PartPorts)
	if len(leftovers) == 0 {
		return nil, nil, nil
	}
	peers, err := h.links.Peers()
	if err != nil {
		return nil, nil, err
	}
	var dead []reference.Leftover
	mend := sync.OnceValue(func() error { return h.removeLeftovers(dead) })
	published := bindingsByPort(records)
	for _, l := range leftovers {
		port, victim := shadowed(l, published)
		if victim == nil && len(within(l, networks)) == 0 {
			continue
		}
		switch life, veth := h.lifeOfLeftover(l, peers, networks); {
		case life == Dead:
			dead = append(dead, l)
			fault := drift.Fault{Piece: drift.Port, Minor: true, Mend: mend, Text: fmt.Sprintf("%s, has ended and left port rules", describeHolder(l))}
			if victim != nil {
				fault.Network, fault.Minor = victim.Network.Name, false
				fault.Text += fmt.Sprintf(", which take host port %s of %s", port, victim)
			}
			faults = append(faults, fault)
		case victim != nil && victim.ContainerID != l.ContainerID:
			live = append(live, shadow{l, port, victim, veth})
		}
	}
	return faults, live, nil
}

// verifyLeftovers checks that the reference's rules leave records their ports.
func (h *Host) verifyLeftovers(records ...*state.Record) ([]drift.Fault, error) {
	faults, live, err := h.compareLeftovers(h.plan.Networks, records)
	for _, s := range live {
		faults = append(faults, drift.Fault{
			Piece: drift.Port, Network: s.of.Network.Name, Text: fmt.Sprintf("host port %s of %s is taken by %s", s.port, s.of, describeHolder(s.Leftover)),
		})
	}
	return faults, err
}

func (h *Host) verifyUnshadowed(r *state.Record, _ *state.Network) ([]drift.Fault, error) {
	if len(r.Ports) == 0 {
		return nil, nil
	}
	return h.verifyLeftovers(r)
}

// displaceLeftovers refuses a port that a live container of the reference's has,
// and removes the rules of the dead, and of an allocation that this one replaces.
func (a *addition) displaceLeftovers() error {
	if !a.changed && (!a.parts.Has(config.PartPorts) || len(a.record.Ports) == 0) {
		return nil
	}
	faults, live, err := a.compareLeftovers(append(slices.Clone(a.plan.Networks), a.network), []*state.Record{a.record})
	if err != nil {
		return err
	}
	var replaced []reference.Leftover
	for _, s := range live {
		if s.veth == nil || !a.succeedsForeign(holderOf(s.Leftover), s.veth) {
			return a.refuseShadow(s)
		}
		replaced = append(replaced, s.Leftover)
	}
	mended, err := drift.Mend(faults)
	logMended(mended)
	return errors.Join(err, a.removeLeftovers(replaced))
}

// noteIsolation keeps an accept at the head of FORWARD from opening the networks
// that the reference's ingressPolicy still closes.
func (a *addition) noteIsolation() (err error) {
	n := a.network
	if n.IsolationChain = ""; n.Firewall.AcceptFirst && n.Closed() {
		n.IsolationChain, err = reference.IsolationChain(a.reader)
	}
	return err
}

func (a *addition) refuseShadow(s shadow) error {
	text := fmt.Sprintf("host port %s is published by %s; pick another port", s.port, describeHolder(s.Leftover))
	c, err := a.takeCensus()
	if err == nil && slices.ContainsFunc(c.sorted(), func(r *state.Record) bool { return r.Adopted && r.ContainerID == s.ContainerID }) {
		text += fmt.Sprintf(", or run `gangway detach %s` if it has ended", holderOf(s.Leftover).ShortID())
	}
	// gangway knows no path to its namespace, which may be on its way out.
	return passing{errors.New(text)}
}
