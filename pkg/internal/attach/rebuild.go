package attach

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// rebuild makes records for the live attachments that lost picks, from what the
// kernel still has: the veth's alias, and the elements that name it.
func (h *Host) rebuild(lost func(name string) bool) ([]*state.Record, error) {
	links, err := h.links.Links()
	if err != nil {
		return nil, err
	}
	elements, err := h.elements()
	if err != nil {
		return nil, err
	}
	owned := map[string][]nat.Element{}
	for _, e := range elements {
		if state.IsName(e.Owner) && lost(e.Owner) {
			owned[e.Owner] = append(owned[e.Owner], e)
		}
	}

	var records []*state.Record
	for _, veth := range links {
		if name := veth.Attrs().Name; state.IsName(name) && veth.Type() == "veth" && lost(name) {
			r := link.Owner(veth)
			if err := h.rebuildNetwork(r, veth, links); err != nil {
				return nil, err
			}
			if err := h.rebuildKey(r); err != nil {
				return nil, err
			}
			records = append(records, h.complete(r, owned[name]))
			delete(owned, name)
		}
	}
	// Ports that lead to another plugin's link have no veth to vouch for them.
	// They are kept if gangway published them in this boot, and not a saved ruleset.
	for name, elements := range owned {
		if table, err := h.reader.Table(nat.Inet); err != nil || table.Handle != h.plan.TableHandle {
			return records, err
		}
		if r := h.rebuildForeign(name, elements); r != nil {
			records = append(records, h.complete(r, elements))
		}
	}
	return records, nil
}

// elements is every attachment's elements, of which a kernel with no nf_tables has none.
func (h *Host) elements() (map[nat.Slot]nat.Element, error) {
	if _, err := h.reader.Generation(); err == ruleset.ErrNoNftables { //nolint:errorlint // it is returned bare
		return nil, nil
	}
	return h.tables.Elements()
}

func (h *Host) rebuildNetwork(r *state.Record, veth netlink.Link, links []netlink.Link) error {
	if at := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().Index == veth.Attrs().MasterIndex }); at >= 0 {
		r.Network.Bridge = links[at].Attrs().Name
	}
	var n *state.Network
	for _, planned := range h.plan.Networks {
		sameName, sameBridge := planned.Name == r.Network.Name, planned.Bridge == r.Network.Bridge
		if planned.Parts.Has(config.PartLink) && (sameName && sameBridge || n == nil && (sameName || sameBridge)) {
			n = planned
		}
	}
	if n == nil {
		// The plan is lost too. The defaults hold until the network's next ADD,
		// but the operator's drops must not lapse.
		n = &state.Network{}
		n.Network, n.LeaseDir = config.Defaults(r.Network.Name, r.Network.Bridge)
		n.Firewall.AdminChain = cmp.Or(firewall.StandingAdminChain(h.reader, n.Network), n.Firewall.AdminChain)
		onBridge, err := h.links.Addresses(veth.Attrs().MasterIndex)
		if err != nil {
			return err
		}
		for _, a := range onBridge {
			if a.Index == veth.Attrs().MasterIndex && a.Prefix.Addr().IsGlobalUnicast() {
				n.Subnets = append(n.Subnets, state.Subnet{Prefix: a.Prefix.Masked(), Gateway: a.Prefix.Addr()})
			}
		}
		if r.Network.Name == "" || r.Network.Bridge == "" {
			n.Parts, n.LeaseDir = 0, ""
		}
	}
	r.Parts, r.Network, r.LeaseDir = config.AllParts, n.Network, n.LeaseDir
	for i, a := range r.Addresses {
		if at := slices.IndexFunc(n.Subnets, func(s state.Subnet) bool { return s.Prefix == a.Prefix.Masked() }); at >= 0 {
			r.Addresses[i].Gateway = n.Subnets[at].Gateway
		}
	}
	return nil
}

// rebuildKey takes from a lease an ID that the alias had no room for.
func (h *Host) rebuildKey(r *state.Record) error {
	if r.ContainerID != "" || r.LeaseDir == "" || len(r.Addresses) == 0 {
		return nil
	}
	leases, err := h.leasesIn(r.LeaseDir, false)
	if err != nil {
		return err
	}
	lease, _, err := leases.Get(r.Addresses[0].Prefix.Addr())
	if lease.Key().Name() == r.Name {
		r.Key = lease.Key()
	}
	return err
}

func (h *Host) rebuildForeign(name string, elements []nat.Element) *state.Record {
	r := &state.Record{Name: name}
	for _, e := range elements {
		b, _ := e.Binding()
		for _, n := range h.plan.Networks {
			for _, s := range n.Subnets {
				if addr := b.Target.Addr(); !n.Parts.Has(config.PartLink) && s.Prefix.Contains(addr) && !r.Holds(addr) {
					r.Parts, r.Network = n.Parts, n.Network
					r.Addresses = append(r.Addresses, state.Address{Prefix: netip.PrefixFrom(addr, s.Prefix.Bits()), Gateway: s.Gateway})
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
func (h *Host) complete(r *state.Record, elements []nat.Element) *state.Record {
	r.Created, r.Origin, r.Epoch = time.Now().UTC(), h.links.Origin, h.plan.Epoch
	_, ipv4 := r.Addr(false)
	_, ipv6 := r.Addr(true)
	var ports []config.Port
	wildcards := map[config.Port][]netip.Addr{}
	for _, e := range elements {
		if mac, ok := e.SpoofedMAC(); ok {
			r.MAC, r.SpoofCheck = mac.String(), true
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
	r.Ports = state.FoldPorts(ports)
	return r
}
