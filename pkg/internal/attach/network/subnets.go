package network

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// contested returns the subnets of other that n cannot have beside it. Networks may
// share a subnet only on one bridge, with ranges that keep apart.
func contested(n, other *store.Network) []store.Subnet {
	same := other.Name == n.Name && other.Bridge == n.Bridge
	if same && other.Link.Gateway && other.HostLink() != n.HostLink() {
		return slices.Clone(other.Subnets) // its gateways would leave their VLAN
	}
	if same || !other.OwnsLinks() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(other.Subnets), func(theirs store.Subnet) bool {
		if !slices.ContainsFunc(n.Subnets, func(ours store.Subnet) bool { return !ours.Retired && ours.Prefix.Overlaps(theirs.Prefix) }) {
			return true
		}
		if n.HostLink() != other.HostLink() {
			return !n.Link.Gateway || !other.Link.Gateway
		}
		return n.LeaseDir == other.LeaseDir ||
			!slices.ContainsFunc(n.Ranges, func(r config.Range) bool { return theirs.Retired || slices.ContainsFunc(other.Ranges, r.Overlaps) })
	})
}

// hostAddress is an address on one of the host's links.
type hostAddress struct {
	link   string
	prefix netip.Prefix
}

// claimSubnets returns a conflict for each subnet that another network has, as when
// this one or its bridge was renamed. It also returns the gateways that would go
// with those subnets.
func claimSubnets(tx *inventory.Tx, n *store.Network) (conflicts []inventory.Conflict, freed []hostAddress, err error) {
	for _, other := range tx.Plan.Networks {
		for _, s := range contested(n, other) {
			users, err := usersOf(tx, other, s)
			if err != nil {
				return nil, nil, err
			}
			conflicts = append(conflicts, subnetConflict(tx, other, s, users))
			if ownsGateway(tx, other, s) {
				freed = append(freed, hostAddress{other.HostLink(), s.GatewayAddress()})
			}
		}
	}
	return conflicts, freed, nil
}

func usersOf(tx *inventory.Tx, n *store.Network, s store.Subnet) ([]*store.Record, error) {
	live, err := tx.Live()
	return slices.DeleteFunc(live, func(r *store.Record) bool { return !r.InPrefix(n, s.Prefix) }), err
}

func subnetConflict(tx *inventory.Tx, other *store.Network, s store.Subnet, users []*store.Record) inventory.Conflict {
	refusal := func(why string) error {
		return cnierr.New(types.ErrInvalidNetworkConfig, "subnet %s belongs to network %s on bridge %s, %s, or pick another subnet", s.Prefix, other.Name, other.HostLink(), why)
	}
	if unreadable := tx.Unreadable(); len(users) == 0 && len(unreadable) > 0 {
		return inventory.Conflict{Standing: inventory.Firm, Refusal: refusal("which a newer gangway's " + unreadable[0] + " may use; stop that")}
	}
	if len(users) == 0 {
		return inventory.Conflict{Standing: inventory.Ended, Refusal: refusal("which keeps coming back; stop its workloads"), Evict: func() error {
			return tx.Update(func(tx *inventory.Tx) error { return surrender(tx, other.Network, s) })
		}}
	}
	c := inventory.Conflict{Standing: inventory.Ending, Refusal: refusal(fmt.Sprintf("which still has %d attached, such as %s; stop those", len(users), users[0]))}
	if slices.ContainsFunc(users, func(r *store.Record) bool { return !tx.MayBeEnding(r) }) {
		c.Standing = inventory.Firm
	}
	return c
}

// surrender takes a subnet from a network that still does not use it. The rest of
// the network goes with its last container.
func surrender(tx *inventory.Tx, from config.Network, s store.Subnet) error {
	n := tx.Plan.Find(from)
	if n == nil {
		return nil
	}
	users, err := usersOf(tx, n, s)
	if err != nil || len(users) > 0 {
		return err
	}
	n.Retired = true
	if err = tx.MarkDirty(); err == nil {
		err = removeSubnet(tx, n, s)
	}
	if err != nil {
		return fmt.Errorf("take subnet %s over from network %s: %w", s.Prefix, n.Name, err)
	}
	return nil
}

// refuseHeldGateway fails if the bridge would take a live container's address.
func (c *Change) refuseHeldGateway(tx *inventory.Tx) error {
	if c.before == nil || !c.Network.Link.Gateway {
		return nil
	}
	live, err := tx.Live()
	for _, s := range c.Network.Subnets {
		for _, r := range live {
			if !s.Retired && r.On(c.Network) && r.Holds(s.Gateway) {
				return cnierr.New(types.ErrInvalidNetworkConfig, "ipam gateway %s is the address of %s; stop it, or pick another gateway", s.Gateway, r)
			}
		}
	}
	return err
}

// refuseHostAddresses fails if n would take an address that the host depends on,
// and would still do so without those in freed.
func refuseHostAddresses(tx *inventory.Tx, n *store.Network, role config.Role, freed []hostAddress) error {
	if !n.Link.Gateway {
		return nil
	}
	uses, err := tx.Links.Uses()
	if err != nil {
		return err
	}
	uses = slices.DeleteFunc(uses, func(u link.Use) bool { return slices.Contains(freed, hostAddress{u.Link, u.Prefix}) })
	if err := link.RefuseGateway(n, uses, func(p netip.Prefix) bool { return addedGateway(tx.Plan, n.HostLink(), p) }); err != nil {
		return err
	}
	return link.RefuseOverlap(n, uses, role != config.RoleGangway)
}

// addedGateway reports whether gangway put that address on a link.
func addedGateway(plan *store.Plan, hostLink string, gateway netip.Prefix) bool {
	return slices.ContainsFunc(plan.Networks, func(n *store.Network) bool {
		return n.HostLink() == hostLink && n.Link.Gateway &&
			slices.ContainsFunc(n.Subnets, func(s store.Subnet) bool { return !s.Borrowed && s.GatewayAddress() == gateway })
	})
}
