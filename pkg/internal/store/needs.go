package store

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// Networked is the parts that need a network set up. An address alone does not.
const Networked = config.PartLink | config.PartFirewall | config.PartPorts

// OwnsLink reports whether gangway made r's veth.
func (r *Record) OwnsLink() bool { return r.Parts.Has(config.PartLink) }

// IsNetworked reports whether r is more than a lease.
func (r *Record) IsNetworked() bool { return r.Parts.Has(Networked) }

// OwnsLinks reports whether gangway makes the veths of n's containers.
func (n *Network) OwnsLinks() bool { return n.Parts.Has(config.PartLink) }

// On reports whether r is on n. A lease alone names no bridge.
func (r *Record) On(n *Network) bool {
	return r.Network.Name == n.Name && (r.Network.Bridge == n.Bridge || !r.IsNetworked())
}

// InPrefix reports whether r is on n with an address in prefix.
func (r *Record) InPrefix(n *Network, prefix netip.Prefix) bool {
	return r.On(n) && slices.ContainsFunc(r.Addresses, func(a Address) bool { return prefix.Contains(a.Prefix.Addr()) })
}

// InSubnet is InPrefix, but tells one gateway from another where r says which it has.
func (r *Record) InSubnet(n *Network, s Subnet) bool {
	if !r.IsNetworked() {
		return r.InPrefix(n, s.Prefix)
	}
	return r.On(n) && slices.ContainsFunc(SubnetsOf(r.Addresses), s.Is)
}

// SubnetsOf returns the subnet of each address.
func SubnetsOf(addresses []Address) []Subnet {
	var subnets []Subnet
	for _, a := range addresses {
		subnets = append(subnets, a.Subnet())
	}
	return subnets
}

// LoneAddress returns addr as an address whose subnet is not known.
func LoneAddress(addr netip.Addr) Address {
	return Address{Prefix: netip.PrefixFrom(addr, addr.BitLen())}
}

// NeedsLoopback reports whether r has a port that answers on the host's loopback.
func (r *Record) NeedsLoopback(n *Network) bool {
	if _, ipv4 := r.Addr(false); !ipv4 || !n.Publish.SNAT {
		return false
	}
	return slices.ContainsFunc(r.Ports, func(run PortRun) bool {
		ip := run.HostIP
		return !ip.IsValid() || ip.Is4() && (ip.IsUnspecified() || ip.IsLoopback())
	})
}

// InRanges reports whether gangway could give addr out on n.
func (n *Network) InRanges(addr netip.Addr) bool {
	return slices.ContainsFunc(n.Ranges, func(in config.Range) bool { return in.Contains(addr) && addr != in.Gateway })
}

// HasGateway reports whether addr is a gateway of n, if only an old one.
func (n *Network) HasGateway(addr netip.Addr) bool {
	return slices.ContainsFunc(n.Subnets, func(s Subnet) bool { return s.Gateway == addr })
}
