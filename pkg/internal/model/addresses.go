package model

import (
	"cmp"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Leases is the request's folder of leases.
type Leases struct {
	Taken store.Listing
	// Cursors has the address last given from each set of ranges.
	Cursors []netip.Addr
	// Holders has the leases of the addresses that were asked for, and of those that the key had.
	Holders map[netip.Addr]store.Lease
	// Suffice says that the folder is known to cover every address in use.
	Suffice bool
}

func (l Leases) taken(addr netip.Addr) bool { return l.Taken[addr.String()] }

// Next returns the first address with no lease after the one last given from set,
// which is the index-th of its network. Going round keeps a freed address unused for
// as long as can be. It passes over reserved.
//
// It is fresh unless the search started over from the set's beginning. The
// address is zero if the set is full.
func (l Leases) Next(index int, set config.RangeSet, reserved ...netip.Addr) (addr netip.Addr, fresh bool) {
	for addr, fresh := range round(set, l.Cursors[index]) {
		if !slices.Contains(reserved, addr) && !l.taken(addr) {
			return addr, fresh
		}
	}
	return netip.Addr{}, false
}

// round yields each address of set but its gateways once, starting after
// cursor, along with whether it comes before the wrap to the beginning.
func round(set config.RangeSet, cursor netip.Addr) iter.Seq2[netip.Addr, bool] {
	return func(yield func(netip.Addr, bool) bool) {
		walk := func(from, to netip.Addr, fresh bool) bool {
			for addr := from; addr.IsValid() && addr.Compare(to) <= 0; addr = addr.Next() {
				isGateway := slices.ContainsFunc(set, func(r config.Range) bool { return r.Gateway == addr })
				if !isGateway && !yield(addr, fresh) {
					return false
				}
			}
			return true
		}
		at := slices.IndexFunc(set, func(r config.Range) bool { return r.Contains(cursor) })
		if at >= 0 && !walk(cursor.Next(), set[at].End, true) {
			return
		}
		for _, r := range set[at+1:] {
			if !walk(r.Start, r.End, at >= 0) {
				return
			}
		}
		for i, r := range set[:at+1] {
			if i == at {
				r.End = cursor
			}
			if !walk(r.Start, r.End, false) {
				return
			}
		}
	}
}

// admitAddresses picks one address from each set of ranges, or takes those that were
// granted. Beside a conflict it picks addresses too, so that the rest can be judged.
func (a *admission) admitAddresses() (conflicts []Conflict) {
	r := a.Record
	r.Addresses, a.Reused = slices.Concat(r.Addresses, a.request.Granted), true
	if a.request.IPAM.LeaseDir != "" {
		conflicts = a.pick()
	}
	conflicts = append(conflicts, a.refuseAnswered(slices.Concat(kernel.Addrs(a.request.Granted), a.request.IPAM.Fixed))...)
	a.Unasked = a.unasked()
	for _, addr := range kernel.Addrs(r.Addresses) {
		if a.Network != nil && !a.Network.Use(addr) {
			a.Reused = true
		}
		if old := a.request.Resumed; old != nil && !old.Holds(addr) {
			conflicts = append(conflicts, refuse(fmt.Errorf(
				"it would get %s, and Nomad knows it by another address; run `nomad alloc stop %s` to have it replaced", addr, r.ContainerID))...)
		}
	}
	if !a.request.strict() {
		return conflicts
	}
	// Nomad 1.6 takes the first address, whatever it is.
	slices.SortStableFunc(r.Addresses, func(x, y kernel.Address) int { return x.Prefix.Addr().BitLen() - y.Prefix.Addr().BitLen() })
	// Even a dead neighbour must go, or its ports would lead to this container.
	for _, holder := range a.neighbours() {
		if at := slices.IndexFunc(kernel.Addrs(r.Addresses), holder.Holds); at >= 0 {
			conflicts = append(conflicts, a.addressHeldBy(holder, r.Addresses[at].Prefix.Addr()))
		}
	}
	return conflicts
}

// pick takes from each set the address that was asked for, or else the key's own, or else the next.
func (a *admission) pick() (conflicts []Conflict) {
	want, own, unleased := a.request.IPAM, a.ownAddresses(), a.findUnleased()
	// Where gangway made the link, admitKey has met this conflict already.
	if len(own) > 0 && !a.previous.OwnsLink() && a.facts.alive(a.previous) && (a.facts.OthersAttached || a.Network == nil) {
		conflicts = append(conflicts, a.facts.heldByLive(a.previous, fmt.Sprintf("address %s is already allocated to", own[0]), "DEL it first"))
	}
	a.LeasesSuffice = unleased.none()
	// Only the next in line of a folder that gangway has followed is known not to have been here.
	a.Reused = a.previous != nil || !a.facts.Leases.Suffice
	reserved := slices.Concat(unleased.gateways, unleased.others, unleased.lan, unleased.neighbours, a.request.Answers.inUse())
	fixed := map[int]netip.Addr{}
	for _, addr := range want.Fixed {
		set, _ := want.SetOf(addr)
		fixed[set] = addr
	}
	for i, set := range want.Ranges {
		addr, fresh := fixed[i], false
		if addr.IsValid() {
			conflicts = slices.Concat(conflicts, a.admitOutsideRanges(addr), a.admitFixed(addr, unleased), a.admitFreed(addr))
		} else if kept, ok := firstIn(set, own); ok && !slices.Contains(reserved, kept) {
			addr = kept
		} else if addr, fresh = a.next(i, set, reserved); !addr.IsValid() {
			addr, conflicts = set[0].Start, append(conflicts, a.full(set))
		}
		_, in := want.SetOf(addr)
		a.Record.Addresses = append(a.Record.Addresses, kernel.Address{Prefix: netip.PrefixFrom(addr, in.Subnet.Bits()), Gateway: in.Gateway})
		a.Reused = a.Reused || !fresh
	}
	return conflicts
}

// ownAddresses returns those of the previous record that are still leased to the key here.
func (a *admission) ownAddresses() []netip.Addr {
	if a.previous == nil || a.previous.LeaseDir != a.Record.LeaseDir {
		return nil
	}
	return slices.DeleteFunc(kernel.Addrs(a.previous.Addresses), func(addr netip.Addr) bool { return !a.facts.Leases.Holders[addr].Names(a.Record.Key) })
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

// outsideRanges reports whether addr lies in none of the request's ranges.
func (a *admission) outsideRanges(addr netip.Addr) bool {
	_, r := a.request.IPAM.SetOf(addr)
	return !r.Contains(addr)
}

// admitOutsideRanges refuses a fixed address beyond the ranges where it may be another's.
func (a *admission) admitOutsideRanges(addr netip.Addr) []Conflict {
	if !a.outsideRanges(addr) || a.Network == nil {
		return nil
	}
	if a.facts.KindOf(a.Network) >= kernel.SharedBridge {
		return refuseConfig("address %s is outside the ranges of network %s, so it may be another machine's on bridge %s; ask for one between rangeStart and rangeEnd",
			addr, a.Network.Name, a.Network.Bridge)
	}
	for _, use := range a.facts.Uses {
		if !use.Router && use.Prefix.Addr() == addr {
			return refuseConfig("address %s is the host's own, on link %s; ask for another", addr, use.Link)
		}
	}
	for _, other := range a.Networks {
		if other.Name != a.Network.Name && !other.Retired && other.InRanges(addr) {
			return refuseConfig("address %s is in a range of network %s; ask for another", addr, other.Name)
		}
	}
	return nil
}

// admitFixed returns the conflict over an address that was asked for, if there is one.
func (a *admission) admitFixed(addr netip.Addr, unleased unleased) []Conflict {
	r := a.Record
	conflict := func(action Action, format string, args ...any) []Conflict {
		return []Conflict{{Action: action, Refusal: fmt.Errorf("address %s %s", addr, fmt.Sprintf(format, args...))}}
	}
	lease, found := a.facts.Leases.Holders[addr]
	switch {
	case slices.Contains(unleased.gateways, addr):
		return conflict(Refuse, "is still the gateway of older containers on network %s; stop those, or ask for another", r.Network.Name)
	case slices.Contains(unleased.lan, addr):
		return conflict(Refuse, "is the host's or its router's on bridge %s; ask for another", r.Network.Bridge)
	case slices.Contains(unleased.others, addr):
		return conflict(Wait, "is held by another plugin's container on bridge %s; stop that, or ask for another", r.Network.Bridge)
	case !a.facts.Leases.taken(addr), lease.Names(r.Key):
		return nil
	case !found:
		return conflict(Wait, "lost its lease just now; try again")
	}
	for _, holder := range a.state.Records {
		if holder.LeaseDir != r.LeaseDir || !holder.Holds(addr) || !lease.Names(holder.Key) {
			continue
		}
		c := a.addressHeldBy(holder, addr)
		if a.facts.waiting(holder) {
			c.Action = Refuse
			c.Refusal = fmt.Errorf("address %s is kept for %s until Docker starts it again; ask for another, or run `gangway detach %s` if it has ended", addr, holder, holder.ShortID())
		}
		return []Conflict{c}
	}
	return conflict(Refuse, "is held by container %s, by a lease in %s; ask for another", lease.Key().ContainerID, r.LeaseDir)
}

func (a *admission) addressHeldBy(holder *store.Record, addr netip.Addr) Conflict {
	return a.facts.heldBy(holder, fmt.Sprintf("address %s is held by", addr), "ask for another")
}

// full returns the conflict over a set with no free address. Only the oldest dead
// holder gives way, since the others may be about to return after a reboot. One
// that waits for Docker is the last to.
func (a *admission) full(set config.RangeSet) Conflict {
	var spans []string
	for _, r := range set {
		spans = append(spans, fmt.Sprintf("%s-%s", r.Start, r.End))
	}
	c := Conflict{Action: Refuse, Refusal: cnierr.New(types.ErrTryAgainLater,
		"ipam range %s of network %s is full; stop a container, or widen the range", strings.Join(spans, ", "), a.Record.Network.Name)}
	var waiting *store.Record
	for _, holder := range a.state.Records {
		_, holds := firstIn(set, kernel.Addrs(holder.Addresses))
		p := a.facts.Presence[holder.Name]
		switch {
		case !holds, holder.LeaseDir != a.Record.LeaseDir, holder.Name == a.Record.Name:
		case !p.Busy && a.facts.waiting(holder):
			waiting = cmp.Or(waiting, holder)
		case !p.Busy && p.Life == Dead:
			c.Action, c.Holder = Evict, holder
			return c
		case a.facts.mayBeEnding(holder):
			c.Action = Wait
		}
	}
	if waiting != nil {
		c.Action, c.Holder = Evict, waiting
	}
	return c
}
