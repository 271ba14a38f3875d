package address

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// picker chooses from the ranges of one request.
type picker struct {
	Want
	tx     *inventory.Tx
	leases *ipam.Leases
	// previous is the record that the key already has, and own those of its
	// addresses that are still leased to it here.
	previous *store.Record
	own      []netip.Addr
}

func newPicker(tx *inventory.Tx, w Want) (p *picker, err error) {
	p = &picker{Want: w, tx: tx}
	if p.leases, err = tx.Leases(w.Record.LeaseDir); err != nil {
		return nil, err
	}
	if p.previous, err = tx.Find(w.Record.Name); p.previous == nil || p.previous.LeaseDir != w.Record.LeaseDir {
		return p, err
	}
	for _, a := range p.previous.Addresses {
		if lease, _, _ := p.leases.Get(a.Prefix.Addr()); lease.Names(w.Record.Key) {
			p.own = append(p.own, a.Prefix.Addr())
		}
	}
	return p, nil
}

func (p *picker) makesLink() bool { return p.Request.Role.Parts().Has(config.PartLink) }

// byLeases is the usual way, which reads no other record. It reports false unless
// the leases are known to be whole, and each address is the next in line, or else
// one that was asked for or is the key's own.
func (p *picker) byLeases() (Claimed, bool) {
	dir, want := p.Record.LeaseDir, p.Request.IPAM
	if !p.tx.LeasesTrusted(dir) || p.tx.Dirty() {
		return Claimed{}, false
	}
	if old := p.previous; old != nil && (old.LeaseDir != dir || p.tx.Life(old) == inventory.Alive) {
		return Claimed{}, false
	}
	planned := &store.Network{}
	if p.makesLink() { // other ranges may cover addresses that came from elsewhere
		planned = p.tx.Plan.Find(p.Record.Network)
		if planned == nil || planned.LeaseDir != dir || !slices.Equal(planned.Ranges, slices.Concat(want.Ranges...)) {
			return Claimed{}, false
		}
	}
	// An address that was asked for may have been anywhere before.
	c := Claimed{Fresh: p.previous == nil && len(want.Fixed) == 0, whole: true}
	for i, set := range want.Ranges {
		addr, ok := firstIn(set, want.Fixed)
		if ok {
			ok = !p.leases.Taken(addr) || slices.Contains(p.own, addr)
		} else if addr, ok = firstIn(set, p.own); !ok {
			addr, ok = p.leases.Next(i, set)
		}
		if !ok || planned.HasGateway(addr) {
			return Claimed{}, false
		}
		c.Addresses = append(c.Addresses, within(set, addr))
	}
	return c, true
}

// firstIn returns the first of addrs that set could give out.
func firstIn(set config.RangeSet, addrs []netip.Addr) (netip.Addr, bool) {
	for _, addr := range addrs {
		if in, ok := set.Find(addr); ok && addr != in.Gateway {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

func within(set config.RangeSet, addr netip.Addr) store.Address {
	in, _ := set.Find(addr)
	return store.Address{Prefix: netip.PrefixFrom(addr, in.Subnet.Bits()), Gateway: in.Gateway}
}

// byRecords goes by everything that is known of the bridge, after Prepare's audit.
func (p *picker) byRecords() (c Claimed, conflicts []inventory.Conflict, err error) {
	all, err := p.tx.All()
	if err != nil {
		return c, nil, err
	}
	// Where gangway made the link, the record's claim has met this conflict already.
	if len(p.own) > 0 && !p.previous.OwnsLink() && p.tx.Life(p.previous) == inventory.Alive && p.othersMayAttach() {
		conflicts = append(conflicts, inventory.Unyielding(p.previous, fmt.Sprintf("address %s is already allocated to", p.own[0]), "DEL it first"))
	}
	unleased, err := p.findUnleased(all)
	if err != nil {
		return c, conflicts, err
	}
	c.whole = unleased.none()
	reserved := slices.Concat(unleased.gateways, unleased.others, unleased.lan, unleased.neighbours)
	for i, set := range p.Request.IPAM.Ranges {
		addr, fixed := firstIn(set, p.Request.IPAM.Fixed)
		if fixed {
			conflicts = append(conflicts, p.claimFixed(addr, unleased, all)...)
		} else if kept, ok := firstIn(set, p.own); ok && !slices.Contains(reserved, kept) {
			addr = kept
		} else if addr, _ = p.leases.Next(i, set, reserved...); !addr.IsValid() {
			addr, conflicts = set[0].Start, append(conflicts, p.full(set, all))
		}
		c.Addresses = append(c.Addresses, within(set, addr))
	}
	return c, conflicts, nil
}

// othersMayAttach reports whether a link that gangway did not make could be
// using one of the network's leases.
func (p *picker) othersMayAttach() bool {
	if !p.makesLink() {
		return true
	}
	others, err := p.tx.OthersPorts(p.Record.Network.Bridge)
	return err != nil || len(others) > 0
}

// claimFixed returns the conflict over an address that was asked for, if there is one.
func (p *picker) claimFixed(addr netip.Addr, unleased unleased, all []*store.Record) []inventory.Conflict {
	r := p.Record
	refuse := func(standing inventory.Standing, format string, args ...any) []inventory.Conflict {
		return []inventory.Conflict{{Standing: standing, Refusal: fmt.Errorf("address %s %s", addr, fmt.Sprintf(format, args...))}}
	}
	switch {
	case slices.Contains(unleased.gateways, addr):
		return refuse(inventory.Firm, "is still the gateway of older containers on network %s; stop those, or ask for another", r.Network.Name)
	case slices.Contains(unleased.lan, addr):
		return refuse(inventory.Firm, "is the host's or its router's on bridge %s; ask for another", r.Network.Bridge)
	case slices.Contains(unleased.others, addr):
		return refuse(inventory.Ending, "is held by another plugin's container on bridge %s; stop that, or ask for another", r.Network.Bridge)
	case !p.leases.Taken(addr):
		return nil
	}
	lease, found, err := p.leases.Get(addr)
	switch {
	case err != nil:
		return []inventory.Conflict{{Standing: inventory.Firm, Refusal: err}}
	case !found:
		return refuse(inventory.Ending, "lost its lease just now; try again")
	case lease.Names(r.Key):
		return nil
	}
	for _, holder := range all {
		if holder.LeaseDir != r.LeaseDir || !holder.Holds(addr) || !lease.Names(holder.Key) {
			continue
		}
		c := heldBy(p.tx, holder, addr)
		if p.tx.Waiting(holder) {
			c.Standing = inventory.Firm
			c.Refusal = fmt.Errorf("address %s is kept for %s until Docker starts it again; ask for another, or run `gangway detach %s` if it has ended", addr, holder, holder.ShortID())
		}
		return []inventory.Conflict{c}
	}
	return refuse(inventory.Firm, "is held by container %s, by a lease in %s; ask for another", lease.Key().ContainerID, r.LeaseDir)
}

func heldBy(tx *inventory.Tx, holder *store.Record, addr netip.Addr) inventory.Conflict {
	return tx.HeldBy(holder, fmt.Sprintf("address %s is held by", addr), "ask for another")
}

// full returns the conflict over a set with no free address. Only the oldest dead
// holder gives way, since the others may be about to return after a reboot. One
// that waits for Docker is the last to.
func (p *picker) full(set config.RangeSet, all []*store.Record) inventory.Conflict {
	var spans []string
	for _, r := range set {
		spans = append(spans, fmt.Sprintf("%s-%s", r.Start, r.End))
	}
	c := inventory.Conflict{Standing: inventory.Firm, Refusal: cnierr.New(types.ErrTryAgainLater,
		"ipam range %s of network %s is full; stop a container, or widen the range", strings.Join(spans, ", "), p.Record.Network.Name)}
	var waiting *store.Record
	for _, holder := range all {
		holds := slices.ContainsFunc(holder.Addresses, func(a store.Address) bool { return inSet(set, a.Prefix.Addr()) })
		switch {
		case !holds || holder.LeaseDir != p.Record.LeaseDir || holder.Name == p.Record.Name:
		case p.tx.Reclaimable(holder) && p.tx.Waiting(holder):
			waiting = cmp.Or(waiting, holder)
		case p.tx.Reclaimable(holder):
			c.Standing, c.Holder = inventory.Ended, holder
			return c
		case p.tx.MayBeEnding(holder):
			c.Standing = inventory.Ending
		}
	}
	if waiting != nil {
		c.Standing, c.Holder = inventory.Ended, waiting
	}
	return c
}
