package inventory

import (
	"cmp"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// replan puts back into the plan whatever live attachments need and it lacks, as
// after /run was emptied. The newest record of a network has its settings.
func (tx *Tx) replan(live []*store.Record, links []netlink.Link) error {
	for _, r := range slices.Backward(live) {
		settings := r.Network
		settings.Parts &= r.Parts // a plugin of the chain that failed, or had its DEL, needs nothing
		if !settings.Parts.Has(store.Networked) {
			continue
		}
		n := tx.Plan.Find(settings)
		if n == nil {
			n = &store.Network{Network: config.Network{Name: settings.Name, Bridge: settings.Bridge}.Merge(settings), LeaseDir: r.LeaseDir}
			addSubnets(n, r, false)
			if err := tx.restore(n, links); err != nil {
				return err
			}
		}
		n.Network = n.Merge(settings).Merge(n.Network)
		n.SpoofCheck = n.SpoofCheck || r.SpoofCheck
		n.Loopback = n.Loopback || r.NeedsLoopback(n)
		addSubnets(n, r, true)
		n.Open(r)
	}
	return nil
}

func addSubnets(n *store.Network, r *store.Record, retired bool) {
	borrowed := slices.ContainsFunc(n.Subnets, func(s store.Subnet) bool { return s.Borrowed })
	for _, s := range store.SubnetsOf(r.Addresses) {
		if !slices.ContainsFunc(n.Subnets, s.Is) {
			s.Retired, s.Borrowed = retired, borrowed
			n.Subnets = append(n.Subnets, s)
		}
	}
}

// restore puts a network back into a plan that lost it. The kernel's copy of its
// settings overrides n's, which are the defaults or those of some earlier ADD, so
// that no restriction lapses.
func (tx *Tx) restore(n *store.Network, links []netlink.Link) error {
	if at := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().Name == n.Bridge }); at >= 0 && !link.Own(links[at]) {
		uplink, err := tx.Uplink(links[at])
		if err != nil {
			return err
		}
		n.LAN, n.Shared = uplink != nil, true
		for i := range n.Subnets {
			n.Subnets[i].Borrowed = true // when unsure, never remove
		}
	}
	if n.Parts.Has(config.PartFirewall) {
		n.Firewall.AdminChain = cmp.Or(firewall.StandingAdminChain(tx.Ruleset, n.Network), n.Firewall.AdminChain)
	}
	if tx.HasNftables() {
		if err := tx.Tables.Recall(n); err != nil {
			return err
		}
	}
	if err := tx.Links.RecallPorts(n, links); err != nil {
		return err
	}
	n.SetOpenings(nil)
	tx.Plan.Put(n)
	return nil
}
