package ipconv

import (
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// Set returns the addresses that are in one of prefixes and in none of except.
// A zero prefix holds nothing.
func Set(prefixes []netip.Prefix, except ...netip.Prefix) *netipx.IPSet {
	var b netipx.IPSetBuilder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	for _, p := range except {
		b.RemovePrefix(p)
	}
	set, _ := b.IPSet() // it only reports the zero prefixes
	return set
}

// Merge returns the fewest prefixes that hold the same addresses, in order.
func Merge(prefixes []netip.Prefix) []netip.Prefix { return Set(prefixes).Prefixes() }

// Common returns the longest prefix that holds a and b, which are of one family.
func Common(a, b netip.Prefix) netip.Prefix {
	both := netip.PrefixFrom(a.Addr(), min(a.Bits(), b.Bits()))
	for !both.Contains(b.Addr()) {
		both = netip.PrefixFrom(a.Addr(), both.Bits()-1)
	}
	return both.Masked()
}

// Single returns the prefix that holds addr alone.
func Single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// Contains reports whether one of prefixes holds addr.
func Contains(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}
