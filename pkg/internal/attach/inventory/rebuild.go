package inventory

import (
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// rebuild makes records for the live attachments that lost picks, from what the
// kernel still has: the veth's alias, and the elements that name it.
func (tx *Tx) rebuild(links []netlink.Link, lost func(name string) bool) ([]*store.Record, error) {
	elements, err := tx.Elements()
	if err != nil {
		return nil, err
	}
	owned := map[string][]nat.Element{}
	for _, e := range elements {
		if store.IsName(e.Owner) && lost(e.Owner) {
			owned[e.Owner] = append(owned[e.Owner], e)
		}
	}

	var rebuilt []*store.Record
	for _, veth := range slices.Backward(links) { // the newest has its network's current subnets
		if name := veth.Attrs().Name; store.IsName(name) && veth.Type() == "veth" && lost(name) {
			r := link.Owner(veth)
			if err := tx.Links.RecoverPort(r, veth); err != nil {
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
		if at := slices.IndexFunc(gateways, func(s store.Subnet) bool { return s.Prefix == a.Prefix.Masked() }); at >= 0 {
			r.Addresses[i].Gateway = gateways[at].Gateway
		}
	}
	if n == nil {
		n = &store.Network{}
		n.Network, n.LeaseDir = config.Defaults(r.Network.Name, r.Network.Bridge)
		if routed != bridge {
			n.Link.GatewayVLAN = r.VLANs.Native
		}
		addSubnets(n, r, false)
		if r.Network.Name == "" || r.Network.Bridge == "" {
			n.Parts, n.LeaseDir = 0, ""
		} else if err := tx.restore(n, links); err != nil {
			return err
		}
	}
	r.Parts, r.Network, r.LeaseDir = config.AllParts, n.Network, n.LeaseDir
	return nil
}

// likeliest returns the planned network with want's name and bridge, or failing
// that with either: the alias may have lost the one, and the veth the other.
func (tx *Tx) likeliest(want config.Network) *store.Network {
	if n := tx.Plan.Find(want); n != nil && n.OwnsLinks() {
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
func (tx *Tx) gatewaysOn(bridge int) ([]store.Subnet, error) {
	if bridge == 0 {
		return nil, nil
	}
	addresses, err := tx.Links.Addresses(bridge)
	var subnets []store.Subnet
	for _, a := range addresses {
		if a.Prefix.Addr().IsGlobalUnicast() {
			subnets = append(subnets, store.Subnet{Prefix: a.Prefix.Masked(), Gateway: a.Prefix.Addr()})
		}
	}
	return subnets, err
}

// rebuildKey takes from a lease an ID that the alias had no room for.
func rebuildKey(r *store.Record) error {
	if r.ContainerID != "" || r.LeaseDir == "" || len(r.Addresses) == 0 {
		return nil
	}
	lease, _, err := ipam.Folder(r.LeaseDir).Get(r.Addresses[0].Prefix.Addr())
	if lease.Key().Name() == r.Name {
		r.Key = lease.Key()
	}
	return err
}

func (tx *Tx) rebuildFromPorts(name string, elements []nat.Element) *store.Record {
	r := &store.Record{Name: name}
	for _, e := range elements {
		b, _ := e.Binding()
		for _, n := range tx.Plan.Networks {
			for _, s := range n.Subnets {
				if addr := b.Target.Addr(); !n.OwnsLinks() && s.Prefix.Contains(addr) && !r.Holds(addr) {
					r.Parts, r.Network = n.Parts, n.Network
					r.Addresses = append(r.Addresses, store.Address{Prefix: netip.PrefixFrom(addr, s.Prefix.Bits()), Gateway: s.Gateway})
				}
			}
		}
	}
	if r.Parts == 0 {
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
	r.Ports = store.FoldPorts(ports)
	return r
}
