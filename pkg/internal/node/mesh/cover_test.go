package mesh

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func prefixes(text string) []netip.Prefix {
	var all []netip.Prefix
	for word := range strings.FieldsSeq(text) {
		all = append(all, netip.MustParsePrefix(word))
	}
	return all
}

func TestCover(t *testing.T) {
	for _, c := range []struct {
		in    string
		limit int
		want  string
	}{
		{"", 2, ""},
		{"10.0.3.0/24 10.0.0.0/24 10.0.2.0/24 10.0.1.0/24", 4, "10.0.0.0/22"},
		{"10.0.1.0/24 10.0.2.0/24 10.0.2.7/32 10.0.1.0/24", 2, "10.0.1.0/24 10.0.2.0/24"},
		{"10.0.1.0/24 10.0.2.0/24 172.16.0.0/24", 2, "10.0.0.0/22 172.16.0.0/24"},
		{"fd00:0:0:1::/64 10.0.1.0/24 fd00::/64", 1, "10.0.1.0/24 fd00::/63"},
		{"10.0.0.1/32 192.0.2.1/32", 1, "0.0.0.0/0"},
	} {
		if got := cover(prefixes(c.in), c.limit); !slices.Equal(got, prefixes(c.want)) {
			t.Errorf("cover(%s, %d) = %v, want %s", c.in, c.limit, got, c.want)
		}
	}
}

func TestCoverHoldsAllAndStaysInThePool(t *testing.T) {
	r, pool := rand.New(rand.NewPCG(1, 2)), netip.MustParsePrefix("10.64.0.0/11")
	for range 50 {
		var in []netip.Prefix
		for range r.IntN(500) {
			in = append(in, netip.MustParsePrefix(fmt.Sprintf("10.%d.%d.0/24", 64+r.IntN(32), r.IntN(256))))
		}
		out := cover(in, maxRanges)
		if len(out) > maxRanges || slices.ContainsFunc(out, func(p netip.Prefix) bool { return p.Bits() < pool.Bits() || !pool.Overlaps(p) }) {
			t.Fatalf("%v is too long, or leaves %s", out, pool)
		}
		for _, p := range in {
			if !slices.ContainsFunc(out, func(o netip.Prefix) bool { return o.Bits() <= p.Bits() && o.Overlaps(p) }) {
				t.Fatalf("%v lacks %s", out, p)
			}
		}
	}
}
