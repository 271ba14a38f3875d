package model

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// proposeNetwork works out what the request makes of its network.
func (a *admission) proposeNetwork() {
	r := a.request
	if !r.Network.Parts.Has(store.Networked) {
		return
	}
	a.Networks = clone(a.state.Networks)
	n := store.Find(a.Networks, r.Record.Network)
	if n == nil {
		n = &store.Network{Network: r.Record.Network}
		a.Networks = append(a.Networks, n)
	}
	n.Network, n.Retired = n.Merge(r.Network), false
	switch {
	case r.MakesLink():
		n.LeaseDir, n.Ranges = r.IPAM.LeaseDir, slices.Concat(r.IPAM.Ranges...)
		if !r.AwaitsGrant() {
			setSubnets(n, append(kernel.SubnetsIn(r.IPAM.Ranges), kernel.SubnetsOf(r.Granted)...))
		}
	case !n.OwnsLinks():
		setSubnets(n, kernel.SubnetsOf(r.Record.Addresses))
	}
	a.Network, a.Changed = n, store.Digest(n) != store.Digest(a.planned())
}

// planned returns the request's network as the state has it, or nil.
func (a *admission) planned() *store.Network {
	return store.Find(a.state.Networks, a.request.Record.Network)
}

// setSubnets makes current n's subnets, and retires the others. A subnet of one
// address is its container's alone, so it is retired from the start.
func setSubnets(n *store.Network, current []kernel.Subnet) {
	for _, s := range current {
		if !slices.ContainsFunc(n.Subnets, s.Is) {
			n.Subnets = append(n.Subnets, s)
		}
	}
	for i, s := range n.Subnets {
		n.Subnets[i].Retired = !slices.ContainsFunc(current, s.Is) || s.Prefix.IsSingleIP()
	}
}

// admitNetwork checks that the host has room for a network that is new or changed.
func (a *admission) admitNetwork() []Conflict {
	n, live := a.Network, a.facts.Live(a.state.Records)
	if !a.request.MakesLink() {
		return nil
	}
	if a.unsafeOnLAN() && !slices.ContainsFunc(live, func(r *store.Record) bool { return r.On(n.Network) && r.OwnsLink() && !r.Network.Link.Deliberate }) {
		return refuseConfig("bridge %q has the port %s, so it may be the LAN; write out isGateway, ipMasq and ingressPolicy, or pick another bridge",
			n.Bridge, a.facts.Links[n.Bridge].Uplink)
	}
	if a.state.Whole && len(a.state.Newer) == 0 && len(dropUnusedSubnets(n, append(live, a.withGrant()))) > 0 {
		a.Changed = true
	}
	if !a.Changed {
		return nil
	}
	if refusals := slices.Concat(a.refuseAbsentSNAT(), a.refuseOtherLink(), a.refuseHeldGateway(live), a.refuseUnruledSubnet()); len(refusals) > 0 {
		return refusals
	}
	conflicts, freed := a.takeSubnets(live)
	if !slices.ContainsFunc(conflicts, func(c Conflict) bool { return c.Action == Refuse }) {
		conflicts = append(conflicts, a.refuseHostAddresses(freed)...)
	}
	a.noteNewAddresses()
	return conflicts
}

// withGrant returns the record with what an IPAM plugin has given it.
func (a *admission) withGrant() *store.Record {
	r := *a.Record
	r.Addresses = a.request.Granted
	return &r
}

// unsafeOnLAN reports whether the request leaves gangway's defaults in force on a
// bridge that has an uplink. Only a network that had containers there first may.
func (a *admission) unsafeOnLAN() bool {
	asked := a.request.Network
	return !asked.Link.Deliberate && a.facts.Links[asked.Bridge].Uplink != ""
}

// refuseAbsentSNAT refuses a new address in snatAddresses that is not the host's. One
// that goes later, as a floating address does, keeps no container from starting.
func (a *admission) refuseAbsentSNAT() []Conflict {
	for _, addr := range a.Network.Egress.SNATAddresses {
		if old := a.planned(); old != nil && slices.Contains(old.Egress.SNATAddresses, addr) {
			continue
		}
		if !slices.ContainsFunc(a.facts.Uses, func(u link.Use) bool { return !u.Router && u.Prefix.Addr() == addr }) {
			return refuseConfig("snatAddresses has %s, which the host does not have; add it to a link, or use one that `ip addr` lists", addr)
		}
	}
	return nil
}

func (a *admission) refuseOtherLink() []Conflict {
	if kind := a.facts.Links[a.Network.Bridge].Type; kind != "" && kind != "bridge" {
		return refuseConfig("bridge %q: the host has a link of that name, of type %s; pick another name", a.Network.Bridge, kind)
	}
	return nil
}

// refuseHeldGateway refuses to give the bridge a live container's address.
func (a *admission) refuseHeldGateway(live []*store.Record) []Conflict {
	for _, s := range a.Network.Subnets {
		for _, r := range live {
			if a.Network.Link.Gateway && !s.Retired && r.On(a.Network.Network) && r.Holds(s.Gateway) {
				return refuseConfig("ipam gateway %s is the address of %s; stop it, or pick another gateway", s.Gateway, r)
			}
		}
	}
	return nil
}

// refuseUnruledSubnet refuses a new subnet to a network whose rules must stay as they are.
func (a *admission) refuseUnruledSubnet() []Conflict {
	if !Describe(a.Network, a.facts).Spared {
		return nil
	}
	for _, s := range a.Network.Subnets {
		if !slices.ContainsFunc(a.planned().Subnets, func(old kernel.Subnet) bool { return old.Prefix == s.Prefix }) {
			return refuseConfig("network %s has lost some of its settings, and cannot take the new subnet %s; stop its older containers first", a.Network.Name, s.Prefix)
		}
	}
	return nil
}

// contested returns the subnets of other that n cannot have beside it. Networks may
// share a subnet only on one bridge, with ranges that keep apart.
func contested(n, other *store.Network) []kernel.Subnet {
	same := other.Name == n.Name && other.Bridge == n.Bridge
	if same && other.Link.Gateway && other.HostLink() != n.HostLink() {
		return slices.Clone(other.Subnets) // its gateways would leave their VLAN
	}
	if same || !other.OwnsLinks() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(other.Subnets), func(theirs kernel.Subnet) bool {
		if !slices.ContainsFunc(n.Subnets, func(ours kernel.Subnet) bool { return !ours.Retired && ours.Prefix.Overlaps(theirs.Prefix) }) {
			return true
		}
		if n.HostLink() != other.HostLink() {
			return !n.Link.Gateway || !other.Link.Gateway
		}
		return n.LeaseDir == other.LeaseDir ||
			!slices.ContainsFunc(n.Ranges, func(r config.Range) bool { return theirs.Retired || slices.ContainsFunc(other.Ranges, r.Overlaps) })
	})
}

// takeSubnets takes each subnet that another network has and does not use, as when
// this one or its bridge was renamed. The rest of that network goes with its last
// container. It returns the conflicts over the others, and the gateways that would go.
func (a *admission) takeSubnets(live []*store.Record) (conflicts []Conflict, freed []link.Use) {
	for _, other := range a.state.Networks {
		for _, s := range contested(a.Network, other) {
			inOthersUse := slices.ContainsFunc(a.facts.Others[other.Bridge], s.Prefix.Contains)
			if a.state.Undo.Added(other.HostLink(), s.GatewayAddress()) && !inOthersUse {
				freed = append(freed, link.Use{Link: other.HostLink(), Prefix: s.GatewayAddress()})
			}
			users := slices.DeleteFunc(slices.Clone(live), func(r *store.Record) bool { return !r.InPrefix(other.Network, s.Prefix) })
			if len(users)+len(a.state.Newer) > 0 {
				conflicts = append(conflicts, a.subnetConflict(other, s, users))
			} else if loser := store.Find(a.Networks, other.Network); loser != a.Network {
				loser.Retired, loser.Subnets = true, slices.DeleteFunc(loser.Subnets, s.Is)
			}
		}
	}
	return conflicts, freed
}

func (a *admission) subnetConflict(other *store.Network, s kernel.Subnet, users []*store.Record) Conflict {
	refusal := func(why string) error {
		return cnierr.New(types.ErrInvalidNetworkConfig, "subnet %s belongs to network %s on bridge %s, %s, or pick another subnet", s.Prefix, other.Name, other.HostLink(), why)
	}
	if len(users) == 0 {
		return Conflict{Action: Refuse, Refusal: refusal("which a newer gangway's " + a.state.Newer[0] + " may use; stop that")}
	}
	c := Conflict{Action: Wait, Refusal: refusal(fmt.Sprintf("which still has %d attached, such as %s; stop those", len(users), users[0]))}
	if slices.ContainsFunc(users, func(r *store.Record) bool { return !a.facts.mayBeEnding(r) }) {
		c.Action = Refuse
	}
	return c
}

// refuseHostAddresses refuses a network that would take an address that the host
// depends on, and would still do so without those in freed.
func (a *admission) refuseHostAddresses(freed []link.Use) []Conflict {
	n := Describe(a.Network, a.facts)
	uses := slices.DeleteFunc(slices.Clone(a.facts.Uses), func(u link.Use) bool {
		return slices.Contains(freed, link.Use{Link: u.Link, Prefix: u.Prefix})
	})
	added := func(p netip.Prefix) bool { return a.state.Undo.Added(n.HostLink(), p) }
	if err := cmp.Or(refuseGateway(n, uses, added), refuseOverlap(n, uses, !a.request.strict())); err != nil {
		return refuse(err)
	}
	return nil
}

// noteNewAddresses notes the gateways that the link lacks, and the subnets that begin with their bridge.
func (a *admission) noteNewAddresses() {
	n, old := a.Network, a.planned()
	for _, gateway := range Describe(n, a.facts).Gateways() {
		present := slices.ContainsFunc(a.facts.Uses, func(u link.Use) bool { return !u.Router && u.Link == n.HostLink() && u.Prefix == gateway })
		if !present && (old == nil || !slices.Contains(Describe(old, a.facts).Gateways(), gateway)) {
			a.Gateways = append(a.Gateways, gateway)
		}
	}
	if old == nil && a.facts.Links[n.Bridge].Type == "" {
		n.Unused = map[netip.Prefix]netip.Addr{}
		for _, s := range n.Subnets {
			n.Unused[s.Prefix] = s.Prefix.Addr()
		}
	}
}
