package mesh

import (
	"net/netip"
	"slices"
)

// cover returns sorted prefixes, at most limit of each family, that hold all of
// the given ones. They hold nothing else unless the limit demands it, and then
// the closest neighbours are joined first.
func cover(prefixes []netip.Prefix, limit int) []netip.Prefix {
	var all []netip.Prefix
	for _, ipv6 := range []bool{false, true} {
		family := slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return p.Addr().Is6() != ipv6 })
		slices.SortFunc(family, netip.Prefix.Compare)
		family = join(family, 128)
		for bits := 127; len(family) > limit; bits-- {
			family = join(family, bits)
		}
		all = append(all, family...)
	}
	return all
}

// join replaces neighbours by their common prefix where that adds no address, or has at least bits.
func join(sorted []netip.Prefix, bits int) []netip.Prefix {
	var out []netip.Prefix
	for _, p := range sorted {
		for len(out) > 0 {
			last := out[len(out)-1]
			both := common(last, p)
			halves := last.Bits() == p.Bits() && both.Bits() == p.Bits()-1
			if !last.Overlaps(p) && !halves && both.Bits() < bits {
				break
			}
			out, p = out[:len(out)-1], both
		}
		out = append(out, p)
	}
	return out
}

// common returns the longest prefix that holds a and b, which are of one family.
func common(a, b netip.Prefix) netip.Prefix {
	both := netip.PrefixFrom(a.Addr(), min(a.Bits(), b.Bits()))
	for !both.Contains(b.Addr()) {
		both = netip.PrefixFrom(a.Addr(), both.Bits()-1)
	}
	return both.Masked()
}
