package network

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// unneeded returns whether nothing needs n, and if something does, the old subnets
// that nothing needs. An idle network is needed, so that its next ADD is a usual one.
func unneeded(n *store.Network, live []*store.Record, hasBridge bool) (all bool, subnets []store.Subnet) {
	idle := !slices.ContainsFunc(live, func(r *store.Record) bool { return r.On(n) })
	spent := len(n.Subnets) > 0 && !slices.ContainsFunc(n.Subnets, func(s store.Subnet) bool { return !s.Retired })
	if idle && (n.Retired || spent || n.Bridge != "" && !hasBridge) {
		return true, nil
	}
	return false, slices.DeleteFunc(slices.Clone(n.Subnets), func(s store.Subnet) bool {
		return !s.Retired || slices.ContainsFunc(live, func(r *store.Record) bool { return r.InSubnet(n, s) })
	})
}

// VerifyNeeded finds the networks, subnets and bridges that nothing needs.
func VerifyNeeded(tx *inventory.Tx) ([]drift.Fault, error) {
	live, err := tx.Live()
	if err != nil || len(tx.Unreadable()) > 0 {
		return nil, err
	}
	var faults []drift.Fault
	fault := func(piece drift.Piece, text string, mend func() error) {
		faults = append(faults, drift.Fault{Piece: piece, Minor: true, Text: text, Mend: mend})
	}
	for _, n := range tx.Plan.Networks {
		all, subnets := unneeded(n, live, tx.Links.Exists(n.Bridge))
		if all {
			fault(drift.Link, fmt.Sprintf("network %s is no longer in use", n.Name), func() error { return remove(tx, n) })
		}
		for _, s := range subnets {
			fault(drift.Address, fmt.Sprintf("the old subnet %s of network %s is no longer in use", s.Prefix, n.Name),
				func() error { return removeSubnet(tx, n, s) })
		}
	}
	links, err := tx.Links.Links()
	for _, bridge := range links {
		name, index := bridge.Attrs().Name, bridge.Attrs().Index
		if !link.Own(bridge) || slices.ContainsFunc(tx.Plan.Networks, func(n *store.Network) bool { return n.Bridge == name }) {
			continue
		}
		if !slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().MasterIndex == index }) {
			fault(drift.Link, fmt.Sprintf("bridge %s has no owner", name), func() error { return tx.Links.Delete(name) })
		}
	}
	return faults, err
}

// DropExtras stops paying for what no live attachment asks for any longer.
func DropExtras(tx *inventory.Tx) error {
	live, err := tx.Live()
	if err != nil || len(tx.Unreadable()) > 0 {
		return err
	}
	for _, n := range tx.Plan.Networks {
		n.SpoofCheck = tx.Plan.Policy.Active && n.OwnsLinks() || slices.ContainsFunc(live, func(r *store.Record) bool { return r.On(n) && r.SpoofCheck })
		if !slices.ContainsFunc(live, func(r *store.Record) bool { return r.On(n) && r.NeedsLoopback(n) }) {
			err = errors.Join(err, closeLoopback(tx, n))
		}
	}
	return err
}

// Leave asks for a repair if r, which is going, may be the last to need something.
func Leave(tx *inventory.Tx, r *store.Record) {
	n := tx.Plan.Find(r.Network)
	retired := n != nil && (n.Retired || slices.ContainsFunc(n.Subnets, func(s store.Subnet) bool { return s.Retired && r.InSubnet(n, s) }))
	if retired || r.SpoofCheck {
		_ = tx.MarkDirty() // a DEL goes on with a full /run
	}
}

// RemoveAll takes every network away. The containers in live, which are other
// plugins', keep the gateways that they use.
func RemoveAll(tx *inventory.Tx, live []*store.Record) error {
	_ = tx.MarkDirty() // a full /run is no reason to stay installed
	for _, n := range tx.Plan.Networks {
		for i, s := range n.Subnets {
			n.Subnets[i].Borrowed = s.Borrowed || slices.ContainsFunc(live, func(r *store.Record) bool { return r.InSubnet(n, s) })
		}
		if err := remove(tx, n); err != nil {
			return err
		}
	}
	return nil
}

// remove takes n out of the plan, and so its rules, after what they guard.
func remove(tx *inventory.Tx, n *store.Network) error {
	err := closeLoopback(tx, n)
	for _, s := range n.Subnets {
		err = errors.Join(err, removeSubnet(tx, n, s))
	}
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(slices.Clone(tx.Plan.Networks), func(other *store.Network) bool { return other == n })
	if n.Bridge != "" && !slices.ContainsFunc(others, func(other *store.Network) bool { return other.Bridge == n.Bridge }) {
		if err := removeBridge(tx, n.Bridge); err != nil {
			return err
		}
	}
	tx.Plan.Networks = others
	return nil
}

func removeSubnet(tx *inventory.Tx, n *store.Network, s store.Subnet) error {
	at := slices.IndexFunc(n.Subnets, s.Is)
	if at < 0 {
		return nil
	}
	before := n.Subnets
	s, n.Subnets = before[at], slices.Delete(slices.Clone(before), at, at+1)
	if plansGateway(tx.Plan, n.HostLink(), s.GatewayAddress()) || !ownsGateway(tx, n, s) {
		return nil
	}
	routed, err := tx.Links.Link(n.HostLink())
	if routed != nil {
		err = tx.Links.RemoveAddress(routed, s.GatewayAddress())
	}
	if err != nil {
		n.Subnets = before
	}
	return err
}

// ownsGateway reports whether gangway put s's gateway on the bridge, and no other
// plugin's container may use it, as after a node went back to the reference plugins.
func ownsGateway(tx *inventory.Tx, n *store.Network, s store.Subnet) bool {
	if !n.OwnsLinks() || !n.Link.Gateway || s.Borrowed || !s.Gateway.IsValid() {
		return false
	}
	held, err := tx.OthersAddresses(n.Bridge)
	return err == nil && !slices.ContainsFunc(held, s.Prefix.Contains)
}
