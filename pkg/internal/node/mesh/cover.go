package mesh

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// cover returns sorted prefixes, at most limit of each family, that hold all of
// the given ones. They hold nothing else unless the limit demands it, and then
// the closest neighbours are joined first.
func cover(prefixes []netip.Prefix, limit int) []netip.Prefix {
	var all []netip.Prefix
	for _, ipv6 := range []bool{false, true} {
		family := slices.DeleteFunc(ipconv.Merge(prefixes), func(p netip.Prefix) bool { return p.Addr().Is6() != ipv6 })
		for bits := 127; len(family) > limit; bits-- {
			family = join(family, bits)
		}
		all = append(all, family...)
	}
	return all
}

// join replaces neighbours by their common prefix, where that has at least bits.
func join(disjoint []netip.Prefix, bits int) []netip.Prefix {
	for i := 1; i < len(disjoint); i++ {
		if both := ipconv.Common(disjoint[i-1], disjoint[i]); both.Bits() >= bits {
			disjoint[i] = both
		}
	}
	return ipconv.Merge(disjoint)
}
