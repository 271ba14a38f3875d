package store

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// The host's firewalls are opened for a whole network where only its containers
// can be in it. Elsewhere that would let a LAN or a hypervisor's VMs through too,
// so they are opened for one address at a time.

// OnReferenceBridge reports whether n's bridge has the name that the reference
// plugin or Nomad gives a bridge for containers alone, and no uplink.
func (n *Network) OnReferenceBridge() bool {
	return !n.LAN && (n.Bridge == "cni0" || n.Bridge == "nomad")
}

// AmongOthers reports whether n's bridge or subnets may hold other machines than its containers.
func (n *Network) AmongOthers() bool {
	if n.Bridge == "" { // such as a macvlan on the LAN
		return n.Parts.Has(config.PartFirewall)
	}
	return (n.Shared || !n.OwnsLinks()) && !n.OnReferenceBridge()
}

// SetOpenings works out ByAddress and Opened from the live attachments.
func (n *Network) SetOpenings(live []*Record) {
	n.ByAddress, n.Opened = n.AmongOthers(), nil
	for _, r := range live {
		n.Open(r)
	}
}

// Open brings r's entry in Opened up to date, and reports whether that changed it.
func (n *Network) Open(r *Record) bool {
	var addrs []netip.Addr
	if r.On(n) && r.Parts.Has(config.PartFirewall|config.PartPorts) {
		addrs = n.toOpen(r)
	}
	if slices.Equal(addrs, n.Opened[r.Name]) {
		return false
	}
	opened := map[string][]netip.Addr{} // clones of n share the old one
	maps.Copy(opened, n.Opened)
	opened[r.Name] = addrs
	if len(addrs) == 0 {
		delete(opened, r.Name)
	}
	n.Opened = opened
	return true
}

// toOpen returns the addresses of r that need an opening of their own.
func (n *Network) toOpen(r *Record) (addrs []netip.Addr) {
	if r.Parts.Has(config.PartFirewall) {
		addrs = slices.Clone(r.Later)
	}
	if !n.ByAddress {
		return slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
			return slices.ContainsFunc(n.Prefixes(addr.Is6()), func(p netip.Prefix) bool { return p.Contains(addr) })
		})
	}
	for _, a := range r.Addresses {
		addrs = append(addrs, a.Prefix.Addr())
	}
	return append(addrs, r.Targets...)
}

// Openings returns what the host's firewalls are opened for in one family: n's
// subnets unless it goes by address, and then the addresses in Opened.
func (n *Network) Openings(ipv6 bool) []netip.Prefix {
	var subnets, prefixes []netip.Prefix
	if !n.ByAddress {
		subnets = n.Prefixes(ipv6)
	}
	for _, addrs := range n.Opened {
		for _, addr := range addrs {
			prefixes = append(prefixes, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Concat(subnets, OfFamily(slices.Compact(prefixes), ipv6))
}
