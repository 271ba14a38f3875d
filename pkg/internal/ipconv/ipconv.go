// Package ipconv converts between netip, which gangway uses throughout, and the
// older types of the CNI and netlink libraries.
package ipconv

import (
	"net"
	"net/netip"
)

// Addr converts ip, and returns the zero address for nil.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// Prefix converts n, keeping its host bits.
func Prefix(n net.IPNet) netip.Prefix {
	ones, _ := n.Mask.Size()
	return netip.PrefixFrom(Addr(n.IP), ones)
}

// IPNet is the reverse of Prefix.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
