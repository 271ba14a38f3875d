package network

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat/reference"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// VerifyLoopback checks that 127.0.0.1 can reach n's bridge, if a port needs that.
// Mend it only once n's rules, with their guard, are in place.
func VerifyLoopback(n *store.Network) []drift.Fault {
	if !n.Loopback || n.Bridge == "" {
		return nil
	}
	faults := link.VerifyLoopback(n.Name, n.HostLink())
	if loopsByBridge(n) {
		faults = append(faults, link.VerifyLoopback(n.Name, n.Bridge)...)
	}
	return faults
}

// loopsByBridge reports whether the bridge under n's VLAN gets route_localnet too.
// With br_netfilter on, replies to 127.0.0.1 are routed as if they came from there.
func loopsByBridge(n *store.Network) bool { return n.Link.GatewayVLAN != 0 && !n.Shared }

// VerifyOwnLoopback is VerifyLoopback for a container that has a link of its own
// in place of a bridge.
func VerifyOwnLoopback(tx *inventory.Tx, r *store.Record, n *store.Network) []drift.Fault {
	if addr, _ := r.Addr(false); n.Bridge == "" && r.NeedsLoopback(n) {
		if by := tx.Links.LinkTo(addr.Prefix.Addr()); by != nil {
			return link.VerifyLoopback(n.Name, by.Attrs().Name)
		}
	}
	return nil
}

// WantLoopback notes that a port of n answers on 127.0.0.1.
func WantLoopback(plan *store.Plan, n *store.Network) {
	if other := loopbackUser(plan, n); other != nil {
		n.LoopbackBorrowed = other.LoopbackBorrowed
	} else {
		n.LoopbackBorrowed = n.LAN && len(link.VerifyLoopback(n.Name, n.HostLink())) == 0
	}
	n.Loopback = true
}

// loopbackUser returns a network that needs route_localnet on n's link, or nil.
func loopbackUser(plan *store.Plan, n *store.Network) *store.Network {
	for _, other := range plan.Networks {
		if other.Loopback && other.HostLink() == n.HostLink() {
			return other
		}
	}
	return nil
}

// closeLoopback turns route_localnet off, unless someone else on the bridge may need it.
func closeLoopback(tx *inventory.Tx, n *store.Network) error {
	if !n.Loopback {
		return nil
	}
	n.Loopback = false
	if loopsByBridge(n) && !slices.ContainsFunc(tx.Plan.Networks, func(other *store.Network) bool { return other.Bridge == n.Bridge && other.Loopback }) {
		if err := link.CloseLoopback(n.Bridge); err != nil {
			return err
		}
	}
	if n.Bridge == "" || n.LoopbackBorrowed || loopbackUser(tx.Plan, n) != nil {
		return nil
	}
	others, err := tx.OthersPorts(n.Bridge)
	if err != nil {
		return err
	}
	if len(others) > 0 && (!n.LAN && n.OwnsLinks() || referencePublishes(tx)) {
		return nil
	}
	return link.CloseLoopback(n.HostLink())
}

func referencePublishes(tx *inventory.Tx) bool {
	found, _ := reference.Find(tx.Ruleset, config.PartPorts) // the step that removes them reports a failure
	return len(found) > 0
}
