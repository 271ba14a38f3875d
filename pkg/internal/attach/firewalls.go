package attach

import (
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/managers"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// requireFirewalls fails if the host lacks a firewall that the conflist names, unless
// the network is set up that way already. It may have to ask over D-Bus, and so comes
// before the host's lock.
func (a *addition) requireFirewalls() error {
	want := &kernel.Network{Network: a.request.Network, Subnets: kernel.SubnetsIn(a.request.IPAM.Ranges)}
	if !want.Firewall.NeedsIptables && want.Firewall.Backend != config.BackendFirewalld {
		return nil
	}
	if a.grant != nil {
		want.Subnets = kernel.SubnetsOf(a.grant.Addresses)
	} else if !want.OwnsLinks() {
		want.Subnets = kernel.SubnetsOf(ipam.InResult(a.request.Prev, a.call.Key.IfName))
	}
	plan, err := a.host.CurrentPlan()
	if err != nil {
		return err
	}
	for _, n := range plan.Networks {
		lacks := func(s kernel.Subnet) bool { return !slices.ContainsFunc(n.Subnets, s.Is) }
		if n.Name == want.Name && store.Digest(n.Firewall) == store.Digest(want.Firewall) && !slices.ContainsFunc(want.Subnets, lacks) {
			return nil
		}
	}
	return firewall.Require(want)
}

// openFirewalls does what is left to do outside the lock. The ADD fails only for what
// keeps its own network closed.
func (a *addition) openFirewalls() error {
	if a.plan.Stamp.FirewallsDue == 0 {
		return nil
	}
	name := a.request.Network.Name
	d := diffOutside(a.host, name, firewall.Quick)
	if err := d.blocking(name); err != nil && a.request.Network.Parts.Has(config.PartFirewall|config.PartPorts) {
		drift.Log(d.found)
		return err
	}
	d.log()
	return nil
}

// diffOutside is the outside half of a full diff. It tries again while what it has
// written may be out of date, or something fails that network depends on.
//
// If network is given, it does not wait behind another network's slow firewall unless it must.
func diffOutside(h *inventory.Host, network string, depth firewall.Depth) *diff {
	if h.ManagersDue {
		h.ManagersDue = false
		managers.Reload()
	}
	d := &diff{host: h, mend: true}
	for round, start := 1, time.Now(); ; round++ {
		zones, err := d.mendZones(network, depth)
		if !d.require(nil, err) {
			return d
		}
		again, err := d.mendIptables(network, depth, zones)
		if !d.require(nil, err) {
			return d
		}
		again = again || d.blocking(network) != nil && time.Since(start) < conflictWait
		if !again || round == mostRounds {
			return d
		}
		d = d.next()
	}
}

// zonesDiff is what became of firewalld's part of a diff.
type zonesDiff struct {
	// needless says that the host has no firewalld, or nothing for it.
	needless bool
	// due is the stamp's FirewallsDue that it has seen to. It is zero if that was left to another call.
	due int64
}

// mendZones has a lock of its own, since firewalld may be slow to answer. If network is
// given and needs no zone, it leaves the work to a call that does.
func (d *diff) mendZones(network string, depth firewall.Depth) (zonesDiff, error) {
	want, earlier, err := renderRules(d.host)
	if err != nil {
		return zonesDiff{}, err
	}
	wanted := len(earlier.Undo.Zoned) > 0 || slices.ContainsFunc(want.Networks, firewall.NeedsZone)
	if !wanted || !firewall.MayHaveFirewalld(d.host.Ruleset, want.Networks) {
		return zonesDiff{needless: true, due: earlier.Stamp.FirewallsDue}, nil
	}
	concerned := func(n *kernel.Network) bool { return n.Name == network && firewall.NeedsZone(n) }
	if network != "" && !slices.ContainsFunc(want.Networks, concerned) {
		return zonesDiff{}, nil
	}
	lock, err := store.LockFirewalld()
	if err != nil {
		return zonesDiff{}, err
	}
	defer lock.Unlock()

	if want, earlier, err = renderRules(d.host); err != nil {
		return zonesDiff{}, err
	}
	digest := want.FirewallsDigest()
	d.expected = earlier.Stamp.Zones != digest && earlier.Stamp.Firewalls != ""
	d.compareZones(want, earlier, depth)
	return zonesDiff{due: earlier.Stamp.FirewallsDue}, d.host.Update(func(tx *inventory.Tx) error {
		tx.Plan.Undo.Zoned, tx.Plan.Stamp.Zones = earlier.Undo.Zoned, digest
		return nil
	})
}

// mendIptables reports whether it should come again, since the inputs or the rules changed meanwhile.
func (d *diff) mendIptables(network string, depth firewall.Depth, zones zonesDiff) (again bool, err error) {
	lock, err := store.TryLockFirewalls()
	if store.IsBusy(err) {
		if network != "" && !iptablesDiffer(d.host, network) {
			return false, nil
		}
		lock, err = store.LockFirewalls()
	}
	if err != nil {
		return false, err
	}
	defer lock.Unlock()

	want, earlier, err := renderRules(d.host)
	if err != nil {
		return false, err
	}
	digest := want.FirewallsDigest()
	d.expected = earlier.Stamp.Firewalls != digest && earlier.Stamp.Firewalls != ""
	d.compareIptables(want, earlier, nil, depth)

	err = d.host.Update(func(tx *inventory.Tx) error {
		stamp := &tx.Plan.Stamp
		if stamp.Firewalls = digest; zones.needless {
			stamp.Zones = digest
		}
		again = stamp.FirewallsDue != earlier.Stamp.FirewallsDue
		if !d.wrote && len(d.failures) == 0 {
			if !again && zones.due == stamp.FirewallsDue {
				stamp.FirewallsDue = 0
			}
			again = false
			return nil
		}
		// iptables' commits count as another program's, and one of those may have been a flush.
		now, err := tx.Now()
		if err != nil || stamp.Due(now) != store.Rules {
			return err
		}
		if rulesDiffer(tx) {
			d.add(reconcile(tx))
		} else {
			tx.Stamp(now)
		}
		again = again || d.wrote
		return nil
	})
	return again, err
}

// renderRules returns what the host should have, as far as its rules go, and the plan that says so.
func renderRules(h *inventory.Host) (want model.Host, plan *store.Plan, err error) {
	err = h.Read(func(tx *inventory.Tx) error {
		state, facts, err := tx.StateOfRules()
		if plan = tx.Plan; err == nil {
			state.Policies = model.Policies{} // which the firewalls know nothing of
			want = model.Render(state, facts)
		}
		return err
	})
	return want, plan, err
}

// iptablesDiffer reports whether anything is amiss in iptables that concerns a network.
func iptablesDiffer(h *inventory.Host, network string) bool {
	want, _, err := renderRules(h)
	if err != nil {
		return true
	}
	faults, err := firewall.Verify(h.Ruleset, want.Networks, firewall.Quick)
	return err != nil || slices.ContainsFunc(faults, func(f drift.Fault) bool { return f.Network == "" || f.Network == network })
}
