package inventory

import (
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// rebuild makes records for the live attachments that lost picks, from what the
// kernel still has: the veth's alias, and the elements that name it.
func (tx *Tx) rebuild(links []netlink.Link, lost func(name string) bool) ([]*store.Record, error) {
	if !tx.HasNftables() {
		return nil, nil
	}
	elements, err := tx.Tables.Elements()
	if err != nil {
		return nil, err
	}
	owned := map[string][]nat.Element{}
	for _, e := range elements {
		if kernel.IsName(e.Owner) && lost(e.Owner) {
			owned[e.Owner] = append(owned[e.Owner], e)
		}
	}

	var rebuilt []*store.Record
	for _, veth := range slices.Backward(links) { // the newest has its network's current subnets
		if name := veth.Attrs().Name; kernel.IsName(name) && veth.Type() == "veth" && lost(name) {
			alias := link.Owner(veth)
			r := &store.Record{Attachment: alias.Attachment, WorkloadLost: alias.WorkloadLost, Parts: config.AllParts}
			if err := tx.Links.RecoverPort(&r.Attachment, veth); err != nil {
				return nil, err
			}
			if err := tx.rebuildNetwork(r, veth, links); err != nil {
				return nil, err
			}
			if err := rebuildKey(r); err != nil {
				return nil, err
			}
			rebuilt = append(rebuilt, tx.complete(r, owned[name]))
			delete(owned, name)
		}
	}
	if len(owned) == 0 {
		return rebuilt, nil
	}
	// Ports that lead to another plugin's link have no veth to vouch for them.
	// They are kept if gangway published them in this boot, and not a saved ruleset.
	if handle, err := tx.NewTable(); err != nil || handle != 0 {
		return rebuilt, err
	}
	for name, elements := range owned {
		if r := tx.rebuildFromPorts(name, elements); r != nil {
			rebuilt = append(rebuilt, tx.complete(r, elements))
		}
	}
	return rebuilt, nil
}

func (tx *Tx) rebuildNetwork(r *store.Record, veth netlink.Link, links []netlink.Link) error {
	bridge := veth.Attrs().MasterIndex
	if at := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().Index == bridge }); at >= 0 {
		r.Network.Bridge = links[at].Attrs().Name
	}
	routed := bridge
	onVLAN := config.Network{Bridge: r.Network.Bridge, Link: config.Link{GatewayVLAN: r.VLANs.Native}}.HostLink()
	if at := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().Name == onVLAN }); at >= 0 {
		routed = links[at].Attrs().Index
	}
	gateways, err := tx.gatewaysOn(routed)
	if err != nil {
		return err
	}
	n := tx.likeliest(r.Network)
	if n != nil {
		gateways = slices.Concat(n.Subnets, gateways)
	}
	for i, a := range r.Addresses {
		if at := slices.IndexFunc(gateways, func(s kernel.Subnet) bool { return s.Prefix == a.Prefix.Masked() }); at >= 0 {
			r.Addresses[i].Gateway = gateways[at].Gateway
		}
	}
	switch {
	case n != nil:
		r.Network, r.LeaseDir = n.Network, n.LeaseDir
	case r.Network.Name != "" && r.Network.Bridge != "":
		r.Network, r.LeaseDir = config.Defaults(r.Network.Name, r.Network.Bridge)
		if routed != bridge {
			r.Network.Link.GatewayVLAN = r.VLANs.Native
		}
		found, err := tx.readLink(r.Network.Bridge)
		if err != nil {
			return err
		}
		// On the LAN the host has an address whether or not it is the containers' router.
		r.Network.Link.Gateway = slices.ContainsFunc(r.Addresses, func(a kernel.Address) bool {
			return a.Gateway.IsValid() && (found.Uplink == "" || link.Forwards(r.Network.HostLink(), a.Gateway.Is6()))
		})
		if err := tx.standIn(&r.Network, links); err != nil {
			return err
		}
		tx.Plan.Networks = model.Restore(tx.Plan.Networks, []*store.Record{r})
	}
	return nil
}

// standIn makes the default settings stand in for a network's lost ones. Its rules
// stay as they are, so these count only once the rules are lost too. Even then they
// open no port that was under conditions, and no firewall that was left shut.
func (tx *Tx) standIn(n *config.Network, links []netlink.Link) error {
	n.Lost = store.Networked
	ruled, err := tx.Tables.HasRules(n.Name)
	if err != nil {
		return err
	}
	if ruled && !firewall.HasRules(tx.Ruleset, n.Name) {
		n.Firewall.Backend = config.BackendNone
	}
	for nobody, conditions := range map[netip.Addr]*config.Conditions{
		netip.IPv4Unspecified(): &n.Publish.ConditionsV4, netip.IPv6Unspecified(): &n.Publish.ConditionsV6,
	} {
		if has, err := tx.Tables.HasConditions(*n, nobody.Is6()); err != nil {
			return err
		} else if has {
			conditions.Source.CIDRs = []netip.Prefix{ipconv.Single(nobody)}
		}
	}
	return tx.Links.RecallPorts(n, links)
}

// RecallLoopback notes, in a plan that has had no diff, the links whose route_localnet
// a lost plan may have turned on. Their guards would otherwise go while it stays on.
// On the LAN the setting may be the operator's.
func (tx *Tx) RecallLoopback() error {
	if tx.Plan.Stamp.Release != "" || !tx.HasNftables() {
		return nil
	}
	guarded, err := tx.Tables.GuardedLinks()
	for _, name := range guarded {
		l, err := tx.readLink(name)
		if err != nil {
			return err
		}
		if undo := &tx.Plan.Undo; (l.Made || l.Type == "bridge" && l.Uplink == "" || link.OpenedLoopback(name)) && !slices.Contains(undo.Loopback, name) {
			undo.Loopback = append(undo.Loopback, name)
		}
	}
	return err
}

// likeliest returns the planned network with want's name and bridge, or failing
// that with either: the alias may have lost the one, and the veth the other.
func (tx *Tx) likeliest(want config.Network) *store.Network {
	if n := store.Find(tx.Plan.Networks, want); n != nil && n.OwnsLinks() {
		return n
	}
	for _, n := range tx.Plan.Networks {
		if n.OwnsLinks() && (want.Bridge == "" && n.Name == want.Name || want.Name == "" && n.Bridge == want.Bridge) {
			return n
		}
	}
	return nil
}

// gatewaysOn returns the subnets that a bridge has an address in.
func (tx *Tx) gatewaysOn(bridge int) ([]kernel.Subnet, error) {
	if bridge == 0 {
		return nil, nil
	}
	addresses, err := tx.Links.Addresses(bridge)
	var subnets []kernel.Subnet
	for _, a := range addresses {
		if a.Prefix.Addr().IsGlobalUnicast() {
			subnets = append(subnets, kernel.Subnet{Prefix: a.Prefix.Masked(), Gateway: a.Prefix.Addr()})
		}
	}
	return subnets, err
}

// rebuildKey takes from a lease an ID that the alias had no room for.
func rebuildKey(r *store.Record) error {
	if r.ContainerID != "" || r.LeaseDir == "" || len(r.Addresses) == 0 {
		return nil
	}
	lease, _, err := store.Folder(r.LeaseDir).Get(r.Addresses[0].Prefix.Addr())
	if lease.Key().Name() == r.Name {
		r.Key = lease.Key()
	}
	return err
}

func (tx *Tx) rebuildFromPorts(name string, elements []nat.Element) *store.Record {
	r := &store.Record{Attachment: kernel.Attachment{Name: name}}
	for _, e := range elements {
		b, _ := e.Binding()
		for _, n := range tx.Plan.Networks {
			for _, s := range n.Subnets {
				if addr := b.Target.Addr(); !n.OwnsLinks() && s.Prefix.Contains(addr) && !r.Holds(addr) {
					r.Parts, r.Network = n.Parts, n.Network
					r.Addresses = append(r.Addresses, kernel.Address{Prefix: netip.PrefixFrom(addr, s.Prefix.Bits()), Gateway: s.Gateway})
				}
			}
		}
	}
	if len(r.Addresses) == 0 {
		return nil
	}
	return r
}

// complete fills in what r's elements say, and dates it now.
func (tx *Tx) complete(r *store.Record, elements []nat.Element) *store.Record {
	r.Created, r.Origin, r.Epoch = time.Now().UTC(), tx.Links.Origin, tx.Plan.Epoch
	_, ipv4 := r.Addr(false)
	_, ipv6 := r.Addr(true)
	var ports []config.Port
	wildcards := map[config.Port][]netip.Addr{}
	for _, e := range elements {
		if mac, ok := e.SpoofedMAC(); ok {
			r.MAC, r.SpoofCheck = mac.String(), true
		} else if e.ChecksAddresses() {
			r.IPSpoofCheck = true
		} else if b, ok := e.Binding(); ok && !b.Host.Addr().IsUnspecified() {
			ports = append(ports, b.Port())
		} else if ok {
			port := b.Port()
			port.HostIP = netip.Addr{}
			wildcards[port] = append(wildcards[port], b.Host.Addr())
		}
	}
	for port, families := range wildcards {
		if ipv4 && ipv6 && len(families) == 1 {
			port.HostIP = families[0]
		}
		ports = append(ports, port)
	}
	r.Ports = kernel.FoldPorts(ports)
	return r
}
