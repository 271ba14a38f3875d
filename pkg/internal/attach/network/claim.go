// Package network decides which network may have which bridge and subnet, and
// finds the networks that nothing needs any longer.
package network

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Want is what one ADD asks of its network.
type Want struct {
	Request *config.Request
	// Record names the network. Where another plugin made the link, its addresses
	// give the subnets.
	Record *store.Record
	// Granted is what an IPAM plugin gave.
	Granted []store.Address
	// AwaitsGrant says that the plugin is yet to be asked, so that the subnets stay as they are.
	AwaitsGrant bool
	// IsolationChain is as in store.Network.
	IsolationChain string
}

func (w Want) makesLink() bool { return w.Request.Role.Parts().Has(config.PartLink) }

func (w Want) subnets() []store.Subnet {
	if !w.makesLink() {
		return store.SubnetsOf(w.Record.Addresses)
	}
	return append(Subnets(w.Request.IPAM.Ranges), store.SubnetsOf(w.Granted)...)
}

// Subnets returns the subnet of each range.
func Subnets(sets []config.RangeSet) []store.Subnet {
	var subnets []store.Subnet
	for _, r := range slices.Concat(sets...) {
		subnets = append(subnets, store.Subnet{Prefix: r.Subnet, Gateway: r.Gateway})
	}
	return subnets
}

// Change is a network as an ADD would leave it.
type Change struct {
	Network *store.Network
	// Differs says that the plan has it otherwise, or not at all.
	Differs bool

	// before is the network as planned, or nil, and by names the ADD.
	before *store.Network
	by     string
}

// propose works out what w makes of a planned network, which may be nil.
func propose(planned *store.Network, w Want) Change {
	c := Change{Network: &store.Network{Network: w.Record.Network}, by: w.Record.Name}
	if planned != nil {
		c.before, c.Network = planned.Clone(), planned.Clone()
		c.Network.Network = planned.Merge(w.Request.Network)
	}
	n := c.Network
	n.Retired = false
	n.SpoofCheck = n.SpoofCheck || w.Request.Interface.SpoofCheck
	if w.Request.Network.Parts.Has(config.PartFirewall) {
		n.IsolationChain = w.IsolationChain
	}
	if w.makesLink() {
		n.LeaseDir, n.Ranges = w.Request.IPAM.LeaseDir, slices.Concat(w.Request.IPAM.Ranges...)
	}
	if !w.AwaitsGrant && (w.makesLink() || !n.OwnsLinks()) {
		setSubnets(n, w.subnets())
	}
	c.Differs = planned == nil || !sameJSON(n, planned)
	return c
}

func sameJSON[T any](a, b T) bool {
	x, _ := json.Marshal(a)
	y, _ := json.Marshal(b)
	return bytes.Equal(x, y)
}

// setSubnets makes current n's subnets, and retires the others. A subnet of one
// address is its container's alone, so it is retired from the start.
func setSubnets(n *store.Network, current []store.Subnet) {
	for _, s := range current {
		if !slices.ContainsFunc(n.Subnets, s.Is) {
			n.Subnets = append(n.Subnets, s)
		}
	}
	for i, s := range n.Subnets {
		n.Subnets[i].Retired = !slices.ContainsFunc(current, s.Is) || s.Prefix.IsSingleIP()
	}
}

// Claim works out the network as w leaves it. If that is news, it checks that the
// host has room for it.
func Claim(tx *inventory.Tx, w Want) (Change, []inventory.Conflict, error) {
	c := propose(tx.Plan.Find(w.Record.Network), w)
	if !c.Differs || !w.makesLink() {
		return c, nil, nil
	}
	if err := c.inspectBridge(tx); err != nil {
		return c, nil, err
	}
	if err := c.refuseHeldGateway(tx); err != nil {
		return c, nil, err
	}
	conflicts, freed, err := claimSubnets(tx, c.Network)
	if err == nil && !slices.ContainsFunc(conflicts, func(c inventory.Conflict) bool { return c.Standing == inventory.Firm }) {
		err = refuseHostAddresses(tx, c.Network, w.Request.Role, freed)
	}
	return c, conflicts, err
}

// RequireFirewalls fails if the host lacks a firewall that the conflist names,
// unless the network is set up that way already. It may have to ask over D-Bus,
// and so comes before the host's lock.
func RequireFirewalls(h *inventory.Host, settings config.Network, subnets []store.Subnet) error {
	if !settings.Firewall.NeedsIptables && settings.Firewall.Backend != config.BackendFirewalld {
		return nil
	}
	plan, err := h.CurrentPlan()
	if err != nil {
		return err
	}
	for _, n := range plan.Networks {
		lacks := func(s store.Subnet) bool { return !slices.ContainsFunc(n.Subnets, s.Is) }
		if n.Name == settings.Name && sameJSON(n.Firewall, settings.Firewall) && !slices.ContainsFunc(subnets, lacks) {
			return nil
		}
	}
	return firewall.Require(&store.Network{Network: settings, Subnets: subnets})
}

// Apply writes the network down before anything is made for it. From then on,
// c.Network is the plan's own.
func (c *Change) Apply(tx *inventory.Tx) error {
	c.Network.LastAdd = c.by
	tx.Plan.Put(c.Network)
	c.Network = tx.Plan.Find(c.Network.Network)
	if !c.Differs {
		return nil
	}
	tx.DistrustLeases(c.Network.LeaseDir) // its ranges may now cover addresses that came from elsewhere
	if c.before == nil {
		return tx.BeginExtension()
	}
	return tx.MarkDirty()
}

// Follow makes c's Revert also take back an earlier change by the same ADD.
func (c *Change) Follow(earlier Change) {
	if earlier.Differs {
		c.before, c.Differs = earlier.before, true
	}
}

// Revert takes back what a failed ADD changed of its network.
func (c Change) Revert(tx *inventory.Tx) {
	if !c.Differs {
		return
	}
	if n := tx.Plan.Find(c.Network.Network); n != nil && c.revert(n) {
		_ = tx.MarkDirty() // a full /run may be why the ADD failed
	}
}

// revert reports whether it changed n. What is new is retired, and so goes unless
// another container has come to use it. Settings that a later ADD has asked for
// too, or has replaced, are no longer this one's to take back.
func (c Change) revert(n *store.Network) bool {
	switch {
	case c.before == nil:
		n.Retired = true
	case n.LastAdd != c.by:
		return false
	default:
		subnets := n.Subnets
		*n = *c.before.Clone()
		for _, s := range subnets {
			if at := slices.IndexFunc(n.Subnets, s.Is); at >= 0 {
				n.Subnets[at].Unused = s.Unused
			} else {
				s.Retired = true
				n.Subnets = append(n.Subnets, s)
			}
		}
	}
	return true
}
