package ipconv

import (
	"net/netip"
	"slices"
)

// Merge returns the fewest prefixes that hold the same addresses, in order.
func Merge(prefixes []netip.Prefix) []netip.Prefix {
	sorted := make([]netip.Prefix, len(prefixes))
	for i, p := range prefixes {
		sorted[i] = p.Masked()
	}
	slices.SortFunc(sorted, netip.Prefix.Compare)
	var merged []netip.Prefix
	for _, p := range sorted {
		if len(merged) > 0 && merged[len(merged)-1].Contains(p.Addr()) {
			continue
		}
		// Two halves make a whole, which may be a half again.
		for len(merged) > 0 && p.Bits() > 0 {
			last, whole := merged[len(merged)-1], netip.PrefixFrom(p.Addr(), p.Bits()-1).Masked()
			if last.Bits() != p.Bits() || last.Addr() != whole.Addr() {
				break
			}
			merged, p = merged[:len(merged)-1], whole
		}
		merged = append(merged, p)
	}
	return merged
}
