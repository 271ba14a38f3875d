package nft

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// PrefixSet returns the declared set of those prefixes that are of f's family.
// They may overlap.
func (f Family) PrefixSet(name string, prefixes []netip.Prefix) Set {
	return f.AddrSet(name, ipconv.Set(prefixes))
}

// AddrSet returns the declared set of those addresses that are of f's family.
func (f Family) AddrSet(name string, addrs *netipx.IPSet) Set {
	set := Set{Name: name, Key: Type{f.AddrType}, Interval: true, Declared: true}
	for _, r := range addrs.Ranges() {
		if r.From().Is6() == f.IPv6 {
			set.Elements = append(set.Elements, Element{Key: string(r.From().AsSlice()), End: string(r.To().AsSlice())})
		}
	}
	return set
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
