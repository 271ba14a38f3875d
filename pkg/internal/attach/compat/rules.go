package compat

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat/reference"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// The reference plugins' port rules come before gangway's, and outlive a
// container whose DEL was lost. This file keeps them from taking gangway's traffic.

// findRules returns the reference's rules for some parts. A table that cannot
// be read is no reason to fail a request.
func findRules(h *inventory.Host, parts config.Parts) []reference.Group {
	found, err := reference.Find(h.Ruleset, parts)
	if err != nil {
		journal.Failure("look for the reference plugins' rules: %v", err)
	}
	return found
}

// removeRules deletes those rules of some parts that pick returns. If there are any,
// it reads them again under the firewalls' lock.
func removeRules(h *inventory.Host, parts config.Parts, pick func([]reference.Group, []link.Peer) []reference.Group) error {
	read := func() ([]reference.Group, error) {
		all := findRules(h, parts)
		if len(all) == 0 {
			return nil, nil
		}
		peers, err := h.Links.Peers()
		if err != nil {
			return nil, err
		}
		return pick(all, peers), nil
	}
	if picked, err := read(); len(picked) == 0 {
		return err
	}
	lock, err := store.LockFirewalls()
	if err != nil {
		return err
	}
	defer lock.Unlock()
	picked, err := read()
	if err != nil {
		return err
	}
	return deleteRules(h, picked)
}

// deleteRules deletes rules, and then the flows that they set up.
func deleteRules(h *inventory.Host, rules []reference.Group) error {
	if err := reference.Remove(rules...); err != nil {
		return fmt.Errorf("remove the reference plugins' rules: %w", err)
	}
	var published []nat.Element
	for _, l := range rules {
		published = append(published, nat.PortElements(&holderOf(l).Attachment)...)
	}
	return h.Tables.Forget(published)
}

// holderOf stands in for the record that a container of the reference's lacks.
func holderOf(l reference.Group) *store.Record {
	r := &store.Record{Attachment: kernel.Attachment{Key: kernel.Key{ContainerID: l.ContainerID}, Network: config.Network{Name: l.Network}, Ports: kernel.FoldPorts(l.Ports)}}
	if l.Addr.IsValid() {
		r.Addresses = []kernel.Address{kernel.LoneAddress(l.Addr)}
	}
	return r
}

func describeHolder(l reference.Group) string {
	return fmt.Sprintf("container %s at %s, which the reference plugins attached", cmp.Or(holderOf(l).ShortID(), "unknown"), l.Addr)
}

// within returns those of networks that l's container may be on.
func within(l reference.Group, networks []*store.Network) []*store.Network {
	return slices.DeleteFunc(slices.Clone(networks), func(n *store.Network) bool {
		return !kernel.InSubnets(n.Subnets, l.Addr)
	})
}

// lifeOf goes by whether any container has l's address, and no other has been
// given it. It returns the link that shows so. Where nothing shows either way, it
// answers Alive with no link.
func lifeOf(h *inventory.Host, l reference.Group, peers []link.Peer, networks []*store.Network) (model.Life, *link.Peer) {
	other := func(id string) bool { return id != "" && l.ContainerID != "" && id != l.ContainerID }
	for _, n := range within(l, networks) {
		if n.LeaseDir == "" || l.Network != "" && l.Network != n.Name {
			continue
		}
		if lease, _, _ := store.Folder(n.LeaseDir).Get(l.Addr); !lease.Torn() && other(lease.Key().ContainerID) {
			return model.Dead, nil
		}
	}
	if at := slices.IndexFunc(peers, func(p link.Peer) bool { return p.Holds(l.Addr) && !other(link.Owner(p).ContainerID) }); at >= 0 {
		return model.Alive, &peers[at]
	}
	by := h.Links.LinkTo(l.Addr)
	if by == nil {
		return model.Dead, nil
	}
	silent := slices.ContainsFunc(peers, func(p link.Peer) bool {
		return p.OfOtherPlugin() && len(p.Addresses) == 0 && (p.Attrs().MasterIndex == by.Attrs().Index || p.Attrs().Index == by.Attrs().Index)
	})
	if silent || by.Type() != "bridge" && by.Type() != "veth" {
		return model.Alive, nil
	}
	return model.Dead, nil
}

// binding is a published port and its attachment.
type binding struct {
	nat.Binding
	of *store.Record
}

func bindingsByPort(records []*store.Record) map[config.Port][]binding {
	published := map[config.Port][]binding{}
	for _, r := range records {
		for _, e := range nat.PortElements(&r.Attachment) {
			b, _ := e.Binding()
			key := config.Port{Protocol: b.Protocol, HostPort: b.Host.Port()}
			published[key] = append(published[key], binding{b, r})
		}
	}
	return published
}

// shadowed returns a published port that l's rules take traffic from.
func shadowed(l reference.Group, published map[config.Port][]binding) (config.Port, *store.Record) {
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

// finding is port rules of the reference's that are in gangway's way.
type finding struct {
	reference.Group
	life model.Life
	// veth is nil where no link is seen to lead to their container.
	veth *link.Peer
	// victim is the attachment whose port they take, if there is one.
	victim *store.Record
	port   config.Port
}

type findings []finding

// judge returns the rules that take a port of records, and the dead containers' that
// lead into one of networks, whose addresses will be given again.
func judge(h *inventory.Host, rules []reference.Group, networks []*store.Network, records []*store.Record) (found findings, err error) {
	if len(rules) == 0 {
		return nil, nil
	}
	peers, err := h.Links.Peers()
	if err != nil {
		return nil, err
	}
	published := bindingsByPort(records)
	for _, l := range rules {
		f := finding{Group: l}
		f.port, f.victim = shadowed(l, published)
		if f.victim == nil && len(within(l, networks)) == 0 {
			continue
		}
		f.life, f.veth = lifeOf(h, l, peers, networks)
		if f.life == model.Dead || f.victim != nil && f.victim.ContainerID != l.ContainerID {
			found = append(found, f)
		}
	}
	return found, nil
}

func (fs findings) dead() findings {
	return slices.DeleteFunc(slices.Clone(fs), func(f finding) bool { return f.life != model.Dead })
}

// pick returns those of rules that are among fs, which came from an earlier reading.
func (fs findings) pick(rules []reference.Group) []reference.Group {
	return slices.DeleteFunc(rules, func(l reference.Group) bool {
		return !slices.ContainsFunc(fs, func(f finding) bool {
			return f.ContainerID == l.ContainerID && f.Network == l.Network && f.Addr == l.Addr
		})
	})
}

func (f finding) text() string {
	switch {
	case f.life != model.Dead:
		return fmt.Sprintf("host port %s of %s is taken by %s", f.port, f.victim, describeHolder(f.Group))
	case f.victim != nil:
		return fmt.Sprintf("%s, has ended and left port rules, which take host port %s of %s", describeHolder(f.Group), f.port, f.victim)
	default:
		return describeHolder(f.Group) + ", has ended and left port rules"
	}
}

// faults gives the dead containers' rules one mend. The others have none.
func (fs findings) faults(mend func() error) []drift.Fault {
	var faults []drift.Fault
	for _, f := range fs {
		fault := drift.Fault{Piece: drift.Port, Text: f.text(), Minor: f.victim == nil}
		if f.victim != nil {
			fault.Network, fault.Attachment = f.victim.Network.Name, f.victim.Name
		}
		if f.life == model.Dead {
			fault.Done, fault.Mend = "removed the port rules of "+describeHolder(f.Group), mend
		}
		faults = append(faults, fault)
	}
	return faults
}

// Verify checks that the reference's rules leave r its ports or, if r is nil, every
// live attachment. Whoever mends the faults holds the firewalls' lock.
func Verify(h *inventory.Host, plan *store.Plan, r *store.Record) ([]drift.Fault, error) {
	if len(plan.Networks) == 0 || r != nil && len(r.Ports) == 0 {
		return nil, nil
	}
	rules, records := findRules(h, config.PartPorts), []*store.Record{r}
	if r == nil && len(rules) > 0 {
		if err := h.Read(func(tx *inventory.Tx) (err error) { records, err = tx.Live(); return err }); err != nil {
			return nil, err
		}
	}
	found, err := judge(h, rules, plan.Networks, records)
	return found.faults(sync.OnceValue(func() error { return deleteRules(h, found.dead().pick(rules)) })), err
}
