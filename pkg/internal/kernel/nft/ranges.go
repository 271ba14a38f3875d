package nft

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
)

// PrefixSet returns the declared set of those prefixes that are of f's family.
// They may overlap.
func (f Family) PrefixSet(name string, prefixes []netip.Prefix) Set {
	var ranges []Element
	for _, p := range prefixes {
		if p.Addr().Is6() == f.IPv6 {
			ranges = append(ranges, Range(p))
		}
	}
	return Set{Name: name, Key: Type{f.AddrType}, Interval: true, Declared: true, Elements: Merge(ranges)}
}

// Range returns the element that covers p.
func Range(p netip.Prefix) Element {
	first := p.Masked().Addr().AsSlice()
	last := slices.Clone(first)
	for i := range last {
		last[i] |= 0xff >> min(max(p.Bits()-8*i, 0), 8)
	}
	return Element{Key: string(first), End: string(last)}
}

// Prefixes returns the fewest prefixes that cover ranges of addresses.
func Prefixes(ranges []Element) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, r := range ranges {
		for first, more := r.Key, true; more && first <= r.End; {
			addr, ok := netip.AddrFromSlice([]byte(first))
			if !ok || len(first) != len(r.End) {
				break
			}
			widest := netip.PrefixFrom(addr, addr.BitLen())
			for bits := addr.BitLen() - 1; bits >= 0; bits-- {
				wider := netip.PrefixFrom(addr, bits)
				if span := Range(wider); span.Key != first || span.End > r.End {
					break
				}
				widest = wider
			}
			prefixes = append(prefixes, widest)
			first, more = step(Range(widest).End, 1)
		}
	}
	return prefixes
}

// Merge sorts ranges of one big-endian field, and joins those that overlap or touch.
func Merge(ranges []Element) []Element {
	var merged []Element
	for _, r := range slices.SortedFunc(slices.Values(ranges), func(a, b Element) int { return strings.Compare(a.Key, b.Key) }) {
		if len(merged) > 0 {
			last := &merged[len(merged)-1]
			if after, ok := step(last.End, 1); !ok || r.Key <= after {
				last.End = max(last.End, r.End)
				continue
			}
		}
		merged = append(merged, r)
	}
	return merged
}

// step adds 1 or -1 to a big-endian key. It reports false if the key wraps round.
func step(key string, by int) (string, bool) {
	digits := []byte(key)
	for i := len(digits) - 1; i >= 0; i-- {
		sum := int(digits[i]) + by
		digits[i] = byte(sum)
		if sum == int(digits[i]) {
			return string(digits), true
		}
	}
	return string(digits), false
}

// joinRanges gives each of starts its End. limits holds the key after each
// range, bar one that runs to the highest key.
func joinRanges(starts []Element, limits []string) []Element {
	slices.SortFunc(starts, func(a, b Element) int { return cmp.Compare(a.Key, b.Key) })
	slices.Sort(limits)
	for i, start := range starts {
		for len(limits) > 0 && limits[0] <= start.Key {
			limits = limits[1:]
		}
		limit := strings.Repeat("\x00", len(start.Key))
		if len(limits) > 0 {
			limit = limits[0]
		}
		starts[i].End, _ = step(limit, -1)
	}
	return starts
}
