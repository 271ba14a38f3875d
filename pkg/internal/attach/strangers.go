package attach

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// distrustOtherLeases keeps the bridge's other networks from going by their leases
// alone, if this attachment takes an address out of their ranges.
func (a *addition) distrustOtherLeases() {
	r := a.record
	for _, n := range a.plan.Networks {
		if n.Bridge != r.Network.Bridge || n.LeaseDir == r.LeaseDir {
			continue
		}
		if slices.ContainsFunc(r.Addresses, func(own state.Address) bool { return inRanges(n, own.Prefix.Addr()) }) {
			delete(a.plan.LeaseStamps, n.LeaseDir)
		}
	}
}

func inRanges(n *state.Network, addr netip.Addr) bool {
	return slices.ContainsFunc(n.Ranges, func(in config.Range) bool { return in.Contains(addr) })
}

// strangers returns the attachments on the bridge that this ADD's leases know nothing
// of: another network's, those from before dataDir or ipam.type changed or, under a
// delegate, all of them.
func (a *addition) strangers() ([]*state.Record, error) {
	c, err := a.takeCensus()
	if err != nil {
		return nil, err
	}
	r := a.record
	return slices.DeleteFunc(c.sorted(), func(other *state.Record) bool {
		return other.Name == r.Name || !other.Parts.Has(config.PartLink) || other.Network.Bridge != r.Network.Bridge ||
			r.LeaseDir != "" && other.LeaseDir == r.LeaseDir || a.lifeOf(other) == Elsewhere
	}), nil
}

// displaceStrangers makes sure that none has the addresses. Even a dead one must
// go, or its ports would lead to this container.
func (a *addition) displaceStrangers() error {
	strangers, err := a.strangers()
	for _, holder := range strangers {
		for _, own := range a.record.Addresses {
			if addr := own.Prefix.Addr(); holder.Holds(addr) {
				return a.evict(holder, fmt.Sprintf("address %s is held by", addr), "ask for another")
			}
		}
	}
	return err
}

// strangersAddresses returns the addresses in the ranges that live strangers have.
// While any stranger has one, the usual ADD cannot go by the leases alone.
func (a *addition) strangersAddresses() (live []netip.Addr, err error) {
	if a.call.Role != config.RoleGangway {
		return nil, nil
	}
	strangers, err := a.strangers()
	for _, holder := range strangers {
		for _, held := range holder.Addresses {
			addr := held.Prefix.Addr()
			if !inRanges(a.network, addr) {
				continue
			}
			if delete(a.plan.LeaseStamps, a.record.LeaseDir); a.lifeOf(holder) == Alive {
				live = append(live, addr)
			}
		}
	}
	return live, err
}
