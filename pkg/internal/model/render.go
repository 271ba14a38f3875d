package model

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Host is everything that the host should have.
type Host struct {
	// Networks give the bridges, their addresses and sysctls, and the host's firewalls.
	Networks []*kernel.Network
	// Parts has the part of each live attachment.
	Parts []Part
	// Tables are gangway's own, with every part in them. The policies' are left out
	// while those are not known or are in place, and unless the state is whole.
	Tables []nft.Table
	// Netfilter says that the traffic within the bridges must meet the policies.
	Netfilter bool
	// Denied names what attachments ask for and cannot have.
	Denied []drift.Fault
}

// Part is what one attachment adds to the host. It follows from its own record and its network.
type Part struct {
	Record  *store.Record
	Network *kernel.Network
	// Ports are the elements that publish it, and Guards its other elements in gangway's tables.
	Ports, Guards []nat.Element
	// Loopback has the links that must take packets from 127.0.0.1. Others may need them too.
	Loopback []string
	// Opened are its addresses that need an opening of their own in the host's firewalls.
	Opened []netip.Addr

	// asker is its share of the table that names describes, if the host has one.
	asker nat.Asker
	names *nat.Names
}

// Render returns what the host should have: the host's part, and that of each live
// attachment. Unless the state is whole, the tables may hold other attachments too.
func Render(s State, f Facts) Host {
	h := Host{Netfilter: s.Policies.Active()}
	for _, n := range s.Networks {
		described := Describe(n, f)
		described.NameServer, h.Networks = nameServer(s, described), append(h.Networks, described)
	}
	// The rules must not depend on which network came first.
	slices.SortFunc(h.Networks, func(a, b *kernel.Network) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Bridge, b.Bridge))
	})
	spared := slices.Clone(s.Newer)
	for _, r := range s.Records {
		n, presence := h.Network(r.Network), f.Presence[r.Name]
		switch {
		case presence.Life == Dead && presence.Busy: // its DEL is seeing to it
			spared = append(spared, r.Name)
		case presence.Life == Alive && n != nil:
			part := renderPart(s, f, r, n)
			n.Opened, h.Parts = append(n.Opened, part.Opened...), append(h.Parts, part)
		}
	}
	h.Denied = sharePorts(h.Parts)

	var elements []nat.Element
	for _, n := range h.Networks {
		elements = append(elements, nat.HostElements(n)...)
	}
	for _, part := range h.Parts {
		elements = append(elements, part.elements()...)
	}
	remotes := s.Cluster.Remotes()
	// Two VLANs of one bridge may have the same address.
	h.Tables = slices.Concat(nat.Describe(h.Networks, nat.Distinct(elements), s.Whole, spared), policyTables(s, f, remotes), clusterTables(s, h.Networks, remotes),
		namesTables(s, h.Parts, spared))
	return h
}

// NeedsRecords reports whether the networks' rules depend on attachments or other clients, so that
// Render cannot give them from less than a whole state.
func NeedsRecords(s State, f Facts) bool {
	return OnCluster(s.Networks) || slices.ContainsFunc(s.Networks, func(n *store.Network) bool {
		return Describe(n, f).ByAddress() || n.Firewall.AcceptFirst
	})
}

// Network returns the one with want's name and bridge, or nil.
func (h Host) Network(want config.Network) *kernel.Network {
	for _, n := range h.Networks {
		if n.Name == want.Name && n.Bridge == want.Bridge {
			return n
		}
	}
	return nil
}

// Attachments returns the attachment of each part.
func (h Host) Attachments() []*kernel.Attachment {
	all := make([]*kernel.Attachment, len(h.Parts))
	for i, part := range h.Parts {
		all[i] = &part.Record.Attachment
	}
	return all
}

// FirewallsDigest changes whenever what the host's firewalls should have does.
func (h Host) FirewallsDigest() string {
	var inputs []any
	for _, n := range h.Networks {
		inputs = append(inputs, n, n.Opened)
	}
	return store.Digest(inputs...)
}

// RenderPart returns r's part alone, as if r were alive and had its ports to itself.
func RenderPart(s State, f Facts, r *store.Record) Part {
	n := store.Find(s.Networks, r.Network)
	if n == nil {
		n = &store.Network{Network: r.Network}
	}
	return renderPart(s, f, r, Describe(n, f))
}

func renderPart(s State, f Facts, r *store.Record, n *kernel.Network) Part {
	part := Part{Record: r, Network: n, Ports: nat.PortElements(&r.Attachment), Loopback: loopbackLinks(r, n, f), Opened: opened(r, n)}
	part.addNames(s)
	if !r.OwnsLink() {
		return part
	}
	checked := r.Attachment
	checked.IPSpoofCheck = checked.IPSpoofCheck || s.Policies.enforcing() // policy goes by addresses
	part.Guards = append(nat.SpoofElements(&checked), nat.ClaimElements(&checked)...)
	if n.Shared() {
		part.Guards = append(part.Guards, nat.MemberElements(&r.Attachment)...)
	}
	return part
}

func (p Part) elements() []nat.Element {
	return slices.Concat(p.Ports, nat.ConditionElements(p.Ports, p.Network.Network), p.Guards)
}

// Tables returns p's share of gangway's tables and of the policies'.
func (p Part) Tables(policies Policies) []nft.Table {
	return slices.Concat(nat.Part(p.elements()), policies.part(p.Record), p.namesPart())
}

// PortTables is Tables for p's ports alone.
func (p Part) PortTables() []nft.Table {
	p.Guards = nil
	return nat.Part(p.elements())
}

// loopbackLinks returns the links by which r's ports answer on the host's loopback.
func loopbackLinks(r *store.Record, n *kernel.Network, f Facts) []string {
	onLoopback := slices.ContainsFunc(r.Ports, func(run kernel.PortRun) bool {
		ip := run.HostIP
		return !ip.IsValid() || ip.Is4() && (ip.IsUnspecified() || ip.IsLoopback())
	})
	_, ipv4 := r.Addr(false)
	switch own := f.Presence[r.Name].Link; {
	case !onLoopback, !ipv4, !n.Publish.SNAT:
		return nil
	case n.Bridge == "" && own == "":
		return nil
	case n.Bridge == "":
		return []string{own}
	case n.HostLink() != n.Bridge && !n.Shared():
		// With br_netfilter on, a VLAN's replies to 127.0.0.1 are routed as if they came from the bridge.
		return []string{n.HostLink(), n.Bridge}
	default:
		return []string{n.HostLink()}
	}
}

// opened returns the addresses of r that an opening for n's subnets does not cover.
func opened(r *store.Record, n *kernel.Network) (addrs []netip.Addr) {
	if !r.Parts.Has(config.PartFirewall | config.PartPorts) {
		return nil
	}
	if r.Parts.Has(config.PartFirewall) {
		addrs = slices.Clone(r.Later)
	}
	if n.ByAddress() {
		return slices.Concat(addrs, kernel.Addrs(r.Addresses), r.Targets)
	}
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		return kernel.InSubnets(n.Subnets, addr)
	})
}

// Forwards reports whether any network needs forwarding in one family.
func (h Host) Forwards(ipv6 bool) bool {
	return slices.ContainsFunc(h.Networks, func(n *kernel.Network) bool { return n.Forwards(ipv6) })
}

// HasGateway reports whether any network has that address on a link.
func (h Host) HasGateway(hostLink string, gateway netip.Prefix) bool {
	return slices.ContainsFunc(h.Networks, func(n *kernel.Network) bool {
		return n.HostLink() == hostLink && slices.Contains(n.Gateways(), gateway)
	})
}
