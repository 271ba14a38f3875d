package attach

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// verifyLeases checks that r's addresses are leased to it.
func (h *Host) verifyLeases(r *state.Record, _ *state.Network) ([]drift.Fault, error) {
	if r.LeaseDir == "" {
		return nil, nil
	}
	leases, err := h.leasesIn(r.LeaseDir, false)
	if err != nil {
		return nil, err
	}
	var faults []drift.Fault
	for _, a := range r.Addresses {
		addr := a.Prefix.Addr()
		lease, found, err := leases.Get(addr)
		if err != nil {
			return nil, err
		}
		if found && lease.Names(r.Key) {
			continue
		}
		fault := drift.Fault{
			Piece: drift.Lease, Network: r.Network.Name, Text: fmt.Sprintf("the lease of %s to %s is missing from %s", addr, r, r.LeaseDir),
			Mend: func() error { return h.putLease(r, addr) },
		}
		if found && !lease.Remnant(r.Key) {
			fault.Text = fmt.Sprintf("the lease of %s names container %s, though %s has that address", addr, lease.Key().ContainerID, r)
			if rival, err := state.Load(lease.Key().Name()); err != nil || h.lifeOf(rival) != Dead {
				fault.Mend = nil
			}
		}
		faults = append(faults, fault)
	}
	return faults, nil
}

func (h *Host) putLease(r *state.Record, addr netip.Addr) error {
	leases, err := h.leasesIn(r.LeaseDir, true)
	if err != nil {
		return err
	}
	return leases.Put(addr, r.Key)
}

// NoteLeases notes the leases that other programs have written in a network's
// folder, so that they can be freed after the next reboot.
func (h *Host) NoteLeases(network, dir string) error {
	return h.writing(func() error { return h.mendLeases(dir, network) })
}

// mendLeases makes a folder of leases agree with the records.
func (h *Host) mendLeases(dir, network string) error {
	run := &walk{mend: true}
	h.auditLeases(run, dir, network)
	logMended(run.found)
	return run.failure()
}

// trustLeases lets the usual ADD go by a folder that was just mended, unless other
// plugins' containers on the bridge have lost their leases. It returns their
// addresses: nothing says whose they are, so they cannot be leased again.
func (a *addition) trustLeases(leases *ipam.Leases) (unleased []netip.Addr, err error) {
	r := a.record
	if _, trusted := a.plan.LeaseStamps[r.LeaseDir]; trusted {
		return nil, nil
	}
	if a.parts.Has(config.PartLink) {
		held, err := a.foreignAddresses(r.Network.Bridge)
		if err != nil {
			return nil, err
		}
		unleased = slices.DeleteFunc(held, func(addr netip.Addr) bool {
			_, leased, _ := leases.Get(addr)
			return leased || !slices.ContainsFunc(a.network.Ranges, func(in config.Range) bool { return in.Contains(addr) && addr != in.Gateway })
		})
	}
	if len(unleased) == 0 {
		a.plan.LeaseStamps[r.LeaseDir] = state.Stamp(r.LeaseDir)
	}
	return unleased, nil
}

// auditLeases restores the leases of live attachments and clears torn ones.
// When mending, it also gives every other lease a record.
func (h *Host) auditLeases(run *walk, dir, network string) {
	c, err := h.takeCensus()
	if run.failed(err) {
		return
	}
	var dead []*state.Record
	for _, r := range c.sorted() {
		switch {
		case r.LeaseDir != dir || r.Adopted:
		case h.lifeOf(r) == Alive:
			run.handle(h.verifyLeases(r, nil))
		default:
			dead = append(dead, r)
		}
	}
	leases, err := h.leasesIn(dir, false)
	if run.failed(err) {
		return
	}
	all, err := leases.All()
	if run.failed(err) {
		return
	}
	// The dead keep their addresses until someone wants them, so that they can return.
	for _, r := range dead {
		for _, a := range r.Addresses {
			if lease := all[a.Prefix.Addr()]; run.mend && !lease.Names(r.Key) && lease.Remnant(r.Key) {
				delete(all, a.Prefix.Addr())
				run.failed(h.putLease(r, a.Prefix.Addr()))
			}
		}
	}
	// A lease with no interface name may be an old host-local's. Beside a torn
	// record, it was cut short along with that.
	records := c.sorted()
	powerCut := slices.ContainsFunc(records, isBlank)
	for _, addr := range slices.SortedFunc(maps.Keys(all), netip.Addr.Compare) {
		key := all[addr].Key()
		torn := all[addr].Torn() || powerCut && key.IfName == "" && c.records[key.Name()] == nil
		if torn && !slices.ContainsFunc(records, func(r *state.Record) bool { return r.LeaseDir == dir && !r.Adopted && r.Holds(addr) }) {
			delete(all, addr)
			run.handle([]drift.Fault{{
				Piece: drift.Lease, Network: network, Minor: true, Text: fmt.Sprintf("the lease of %s in %s is empty or torn", addr, dir),
				Mend: func() error { return leases.Remove(addr) },
			}}, nil)
		}
	}
	if run.mend && !run.failed(h.adopt(dir, network, all)) {
		h.plan.LeaseDirs[dir] = network
	}
}

// adopt keeps a record for each holder of leases that gangway has no record of
// writing. Nothing shows whether such a holder lives, so its record counts as
// alive for the rest of this boot, and as dead in any later one.
func (h *Host) adopt(dir, network string, all map[netip.Addr]ipam.Lease) error {
	held := map[state.Key][]state.Address{}
	for _, addr := range slices.SortedFunc(maps.Keys(all), netip.Addr.Compare) {
		if lease := all[addr]; !lease.Torn() {
			held[lease.Key()] = append(held[lease.Key()], hostAddress(addr))
		}
	}
	for _, r := range h.census.sorted() {
		if r.Adopted && r.LeaseDir == dir && held[r.Key] == nil { // its own plugin has released it
			r.Adopted, r.LeaseDir = false, ""
			if err := h.dropParts(r, config.PartAddress); err != nil {
				return err
			}
		}
	}
	peers := sync.OnceValues(h.links.Peers)
	for key, addresses := range held {
		r := h.census.records[key.Name()]
		// After a node went back to the reference plugins, they may have attached the same ID again.
		if r != nil && h.lifeOf(r) == Dead {
			all, err := peers()
			if err != nil {
				return err
			}
			if slices.ContainsFunc(all, func(p link.Peer) bool { return p.Foreign() && p.Holds(addresses[0].Prefix.Addr()) }) {
				r = nil
			}
		}
		switch {
		case slices.Contains(h.census.newer, key.Name()), h.census.records[guestName(key, dir)] != nil:
			continue
		case r == nil:
			r = &state.Record{Name: key.Name(), Created: time.Now().UTC(), Origin: h.links.Origin, Epoch: h.plan.Epoch, Adopted: true}
			fallthrough
		case isBlank(r): // a torn record shows that gangway wrote the lease
			r.Key, r.Network.Name, r.Addresses = key, network, addresses
		case r.Parts.Has(config.PartAddress) || r.Origin != h.links.Origin:
			continue
		default:
			r.Adopted = true
		}
		r.Parts, r.LeaseDir = r.Parts|config.PartAddress, dir
		if err := h.save(r); err != nil {
			return err
		}
	}
	return nil
}
