package attach

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// claimAddresses picks one address from each range set, or takes the delegate's.
func (a *addition) claimAddresses() (err error) {
	r := a.record
	a.routes = a.request.IPAM.Routes
	if r.Addresses = a.delegatedAddresses(); r.LeaseDir != "" {
		if r.Addresses, err = a.pickAddresses(); err != nil {
			return err
		}
	}
	a.distrustOtherLeases()
	if a.call.Role != config.RoleGangway {
		return nil
	}
	// Nomad 1.6 takes the first address, whatever it is.
	slices.SortStableFunc(r.Addresses, func(x, y state.Address) int { return x.Prefix.Addr().BitLen() - y.Prefix.Addr().BitLen() })
	if a.byLeases || len(r.Addresses) == 0 {
		return nil
	}
	return a.displaceStrangers()
}

// delegatedAddresses gives a gateway to each of the delegate's addresses that needs one.
func (a *addition) delegatedAddresses() []state.Address {
	addresses := slices.Clone(a.grant.Addresses)
	for i, addr := range addresses {
		first := addr.Prefix.Masked().Addr().Next()
		if a.request.Network.Link.Gateway && !addr.Gateway.IsValid() && addr.Prefix.Contains(first) && first != addr.Prefix.Addr() {
			addresses[i].Gateway = first
		}
	}
	return addresses
}

func (a *addition) pickAddresses() ([]state.Address, error) {
	sets, dir := a.request.IPAM.Ranges, a.record.LeaseDir
	leases, err := a.leasesIn(dir, true)
	if err != nil {
		return nil, err
	}
	// The usual ADD goes by the leases alone, and so does one that finds the
	// address it wants free or its own. Any other first makes sure that they are whole.
	_, audited := a.plan.LeaseStamps[dir]
	usual := audited && !a.changed && (a.previous == nil || a.returning && a.previous.LeaseDir == dir)
	picks := make([]netip.Addr, len(sets))
	for i := 0; usual && i < len(sets); i++ {
		picks[i], usual = a.pickByLeases(leases, i, sets[i])
		usual = usual && !a.isGateway(picks[i])
	}
	// An address that was asked for may have been anywhere before.
	a.byLeases, a.unheard = usual, usual && a.previous == nil && len(a.request.IPAM.Fixed) == 0
	if !usual {
		if picks, err = a.pickWithCare(leases); err != nil {
			return nil, err
		}
	}
	addresses := make([]state.Address, len(sets))
	for i, addr := range picks {
		within, _ := sets[i].Find(addr)
		addresses[i] = state.Address{Prefix: netip.PrefixFrom(addr, within.Subnet.Bits()), Gateway: within.Gateway}
	}
	return addresses, nil
}

// pickByLeases reports false where only other attachments' records can tell.
func (a *addition) pickByLeases(leases *ipam.Leases, i int, set config.RangeSet) (netip.Addr, bool) {
	own := a.ownAddresses(leases)
	if addr, fixed := firstIn(set, a.request.IPAM.Fixed); fixed {
		_, taken, err := leases.Get(addr)
		return addr, err == nil && (!taken || slices.Contains(own, addr))
	}
	if addr, ok := firstIn(set, own); ok {
		return addr, true
	}
	return leases.Next(i, set)
}

// ownAddresses returns those of the previous record that are still leased to it.
func (a *addition) ownAddresses(leases *ipam.Leases) []netip.Addr {
	var own []netip.Addr
	if old := a.previous; old != nil && old.LeaseDir == a.record.LeaseDir {
		for _, addr := range old.Addresses {
			if lease, _, _ := leases.Get(addr.Prefix.Addr()); lease.Names(a.record.Key) {
				own = append(own, addr.Prefix.Addr())
			}
		}
	}
	return own
}

// firstIn returns the first of addrs that set could give out.
func firstIn(set config.RangeSet, addrs []netip.Addr) (netip.Addr, bool) {
	for _, addr := range addrs {
		if within, ok := set.Find(addr); ok && addr != within.Gateway {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

func (a *addition) pickWithCare(leases *ipam.Leases) ([]netip.Addr, error) {
	r := a.record
	if err := a.mendLeases(r.LeaseDir, r.Network.Name); err != nil {
		return nil, err
	}
	// The audit may have found leases that were written for this key.
	if a.previous == nil || a.previous.ContainerID == "" {
		if a.previous = a.census.records[r.Name]; a.previous != nil {
			a.returning = a.lifeOf(a.previous) != Alive
		}
	}
	own := a.ownAddresses(leases)
	if len(own) > 0 && !a.returning && a.othersMayAttach() {
		return nil, a.heldBy(a.previous, fmt.Sprintf("address %s is already allocated to", own[0]), "DEL it first")
	}

	gateways, err := a.gatewaysInUse()
	if err != nil {
		return nil, err
	}
	unleased, err := a.trustLeases(leases)
	if err != nil {
		return nil, err
	}
	strangers, err := a.strangersAddresses()
	if err != nil {
		return nil, err
	}
	reserved := slices.Concat(gateways, unleased, strangers)
	var picks []netip.Addr
	for i, set := range a.request.IPAM.Ranges {
		addr, fixed := firstIn(set, a.request.IPAM.Fixed)
		if fixed {
			if slices.Contains(gateways, addr) {
				return nil, fmt.Errorf("address %s is still the gateway of older containers on network %s; stop those, or ask for another", addr, r.Network.Name)
			}
			if slices.Contains(unleased, addr) {
				return nil, passing{fmt.Errorf("address %s is held by another plugin's container on bridge %s; stop that, or ask for another", addr, r.Network.Bridge)}
			}
			if err := a.vacate(leases, addr); err != nil {
				return nil, err
			}
		} else if kept, ok := firstIn(set, own); ok && !slices.Contains(reserved, kept) {
			addr = kept
		} else if addr, _ = leases.Next(i, set, reserved...); !addr.IsValid() {
			return nil, a.makeRoom(set)
		}
		picks = append(picks, addr)
	}
	return picks, nil
}

// isGateway reports whether the network has addr as a gateway, if only an old one.
func (a *addition) isGateway(addr netip.Addr) bool {
	return a.network != nil && slices.ContainsFunc(a.network.Subnets, func(s state.Subnet) bool { return s.Gateway == addr })
}

// gatewaysInUse returns the old gateways that live containers still have.
func (a *addition) gatewaysInUse() ([]netip.Addr, error) {
	if a.network == nil {
		return nil, nil
	}
	var gateways []netip.Addr
	for _, s := range a.network.Subnets {
		if !s.Retired {
			continue
		}
		live, err := a.alive()
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(live, func(r *state.Record) bool { return usesSubnet(r, a.network, s) }) {
			gateways = append(gateways, s.Gateway)
		}
	}
	return gateways, nil
}

// othersMayAttach reports whether a link that gangway did not make could be
// using one of the network's leases.
func (a *addition) othersMayAttach() bool {
	if !a.parts.Has(config.PartLink) {
		return true
	}
	foreign, err := a.foreignPorts(a.record.Network.Bridge)
	return err != nil || len(foreign) > 0
}

// vacate frees a fixed address, if its holder is dead.
func (a *addition) vacate(leases *ipam.Leases, addr netip.Addr) error {
	lease, taken, err := leases.Get(addr)
	if !taken || lease.Names(a.record.Key) {
		return err
	}
	what, remedy := fmt.Sprintf("address %s is held by", addr), "ask for another"
	for _, holder := range a.census.sorted() {
		if holder.LeaseDir == a.record.LeaseDir && holder.Holds(addr) && lease.Names(holder.Key) {
			return a.evict(holder, what, remedy)
		}
	}
	return fmt.Errorf("%s container %s, by a lease in %s; %s", what, lease.Key().ContainerID, a.record.LeaseDir, remedy)
}

// makeRoom frees one address of a full set. It takes only the oldest dead
// holder's, since the others may be about to return after a reboot.
func (a *addition) makeRoom(set config.RangeSet) error {
	var spans []string
	for _, r := range set {
		spans = append(spans, fmt.Sprintf("%s-%s", r.Start, r.End))
	}
	full := cnierr.New(types.ErrTryAgainLater, "ipam range %s of network %s is full; stop a container, or widen the range",
		strings.Join(spans, ", "), a.record.Network.Name)
	for _, holder := range a.census.sorted() {
		holds := slices.ContainsFunc(holder.Addresses, func(addr state.Address) bool { _, ok := set.Find(addr.Prefix.Addr()); return ok })
		if !holds || holder.LeaseDir != a.record.LeaseDir || holder.Name == a.record.Name {
			continue
		}
		if done, err := a.reclaim(holder); done || err != nil {
			return cmp.Or(err, errAgain)
		}
		if a.mayBeGoing(holder) {
			full = passing{full}
		}
	}
	return full
}

func (a *addition) leaseAddresses() error {
	r := a.record
	if r.LeaseDir == "" {
		return nil
	}
	leases, err := a.leasesIn(r.LeaseDir, true)
	if err != nil {
		return err
	}
	for _, addr := range r.Addresses {
		if err := leases.Put(addr.Prefix.Addr(), r.Key); err != nil {
			return err
		}
		set := slices.IndexFunc(a.request.IPAM.Ranges, func(s config.RangeSet) bool { _, ok := s.Find(addr.Prefix.Addr()); return ok })
		if err := leases.Advance(set, addr.Prefix.Addr()); err != nil {
			return err
		}
	}
	return nil
}

// unreused returns old, less the leases that next takes over.
func unreused(old, next *state.Record) *state.Record {
	rest := *old
	if old.LeaseDir == next.LeaseDir {
		rest.Addresses = slices.DeleteFunc(slices.Clone(old.Addresses), func(a state.Address) bool { return next.Holds(a.Prefix.Addr()) })
	}
	return &rest
}

func (h *Host) releaseAddresses(r *state.Record) error {
	if r.Delegate != nil {
		netns := ""
		if r.Origin == h.links.Origin && sandboxMounted(r) {
			netns = r.Sandbox.Path
		}
		_, err := ipam.Call(r.Delegate, "DEL", r.Key, netns)
		return err
	}
	if r.LeaseDir == "" {
		return nil
	}
	return h.writing(func() error {
		leases, err := h.leasesIn(r.LeaseDir, false)
		for _, addr := range r.Addresses {
			if err == nil {
				err = leases.Release(addr.Prefix.Addr(), r.Key)
			}
		}
		return err
	})
}
