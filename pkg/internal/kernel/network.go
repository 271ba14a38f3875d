// Package kernel has the descriptions that the packages below it take: a network,
// an attachment, and their pieces. Those packages read facts from Linux, and
// compare it with a description. None of them knows what gangway has stored.
package kernel

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// RunDir holds what gangway keeps for one boot.
const RunDir = "/run/gangway"

// BridgeKind says whose bridge a network is on.
type BridgeKind int

// The kinds of bridge.
const (
	// NoBridge is for another plugin's links that stand alone, such as ptp's and macvlan's.
	NoBridge BridgeKind = iota
	// OwnBridge is one that gangway made, or is about to.
	OwnBridge
	// ReferenceBridge is one that the reference plugin or Nomad made for containers alone.
	ReferenceBridge
	// SharedBridge is another program's, and may have other machines on it.
	SharedBridge
	// LANBridge is another program's, and has an uplink.
	LANBridge
)

// Network describes a network: its settings, and what follows from them on this host.
type Network struct {
	config.Network
	Subnets []Subnet
	// Ranges are where gangway itself allocates.
	Ranges []config.Range
	Kind   BridgeKind
	// HostRoutes says that the host is its router: by isGateway, or because the
	// operator has put a gateway's address on the bridge.
	HostRoutes bool
	// HostAddresses are the host's own in its subnets, on a bridge that is the LAN.
	HostAddresses []netip.Addr
	// Opened are the addresses that need an opening of their own in the host's firewalls.
	Opened []netip.Addr `json:"-"`
	// NameServer is the one that gangway gives its containers, or zero.
	NameServer netip.Addr `json:",omitzero"`
	// Unguarded says that a read-only /proc/sys has left the bridge's accept_ra on.
	Unguarded bool
	// Spared says that its settings are lost, and that its rules in nftables stay as they are.
	Spared bool `json:"-"`
	// Transit4 and Transit6 are the same for all of a host's networks.
	Transit4, Transit6 Transit
}

// Transit is what the host routes for others in one family, because someone other than gangway has asked for that.
type Transit struct {
	All bool
	// Links are those whose packets it routes although All is false.
	Links []string `json:"-"`
}

// Transit returns that of one family.
func (n *Network) Transit(ipv6 bool) Transit {
	if ipv6 {
		return n.Transit6
	}
	return n.Transit4
}

// Forwards reports whether gangway turns forwarding on for n in one family.
func (n *Network) Forwards(ipv6 bool) bool { return n.Link.Gateway && len(n.Prefixes(ipv6)) > 0 }

// LAN reports whether n's bridge has an uplink.
func (n *Network) LAN() bool { return n.Kind == LANBridge }

// Shared reports whether gangway's containers are on a bridge that it did not make,
// so that an address in the subnet may be another program's.
func (n *Network) Shared() bool { return n.OwnsLinks() && n.Kind >= ReferenceBridge }

// ByAddress reports whether the host's firewalls are opened for one container at a
// time. Opening them for the whole network would let a LAN or a hypervisor's VMs through.
func (n *Network) ByAddress() bool {
	if n.Kind == NoBridge { // such as a macvlan on the LAN
		return n.Parts.Has(config.PartFirewall)
	}
	return n.Kind >= SharedBridge
}

// Openings returns what the host's firewalls are opened for in one family: n's
// subnets unless it goes by address, and then the addresses in Opened.
func (n *Network) Openings(ipv6 bool) []netip.Prefix {
	var subnets, prefixes []netip.Prefix
	if !n.ByAddress() {
		subnets = n.Prefixes(ipv6)
	}
	for _, addr := range n.Opened {
		prefixes = append(prefixes, ipconv.Single(addr))
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Concat(subnets, OfFamily(slices.Compact(prefixes), ipv6))
}

// Prefixes returns n's subnets of one family, each once.
func (n *Network) Prefixes(ipv6 bool) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, s := range n.Subnets {
		if s.Prefix.Addr().Is6() == ipv6 && !slices.Contains(prefixes, s.Prefix) {
			prefixes = append(prefixes, s.Prefix)
		}
	}
	return prefixes
}

// InSubnets reports whether one of subnets holds addr.
func InSubnets(subnets []Subnet, addr netip.Addr) bool {
	return slices.ContainsFunc(subnets, func(s Subnet) bool { return s.Prefix.Contains(addr) })
}

// OfFamily returns the prefixes of one family.
func OfFamily(prefixes []netip.Prefix, ipv6 bool) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return p.Addr().Is6() != ipv6 })
}

// Gateways returns the addresses that n's link should have.
func (n *Network) Gateways() []netip.Prefix {
	var all []netip.Prefix
	for _, s := range n.Subnets {
		if n.Link.Gateway && s.Gateway.IsValid() {
			all = append(all, s.GatewayAddress())
		}
	}
	return all
}

// Subnet is one subnet of a network.
type Subnet struct {
	Prefix  netip.Prefix `json:"prefix"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	// Retired subnets are no longer in the conflist, and go with their last container.
	Retired bool `json:"retired,omitzero"`
}

// Is reports whether s and other are one subnet with one gateway.
func (s Subnet) Is(other Subnet) bool { return s.Prefix == other.Prefix && s.Gateway == other.Gateway }

// GatewayAddress returns the gateway as the bridge holds it.
func (s Subnet) GatewayAddress() netip.Prefix { return netip.PrefixFrom(s.Gateway, s.Prefix.Bits()) }

// SubnetsOf returns the subnet of each address.
func SubnetsOf(addresses []Address) []Subnet {
	var subnets []Subnet
	for _, a := range addresses {
		subnets = append(subnets, Subnet{Prefix: a.Prefix.Masked(), Gateway: a.Gateway})
	}
	return subnets
}

// SubnetsIn returns the subnet of each range.
func SubnetsIn(sets []config.RangeSet) []Subnet {
	var subnets []Subnet
	for _, r := range slices.Concat(sets...) {
		subnets = append(subnets, Subnet{Prefix: r.Subnet, Gateway: r.Gateway})
	}
	return subnets
}

// ZoneSource is a source in a firewalld zone.
type ZoneSource struct {
	Zone   string       `json:"zone"`
	Source netip.Prefix `json:"source"`
}
