package nft

import (
	"net/netip"
	"slices"
	"testing"

	"go4.org/netipx"
)

func TestPrefixesMergeAndComeBack(t *testing.T) {
	for given, want := range map[string]string{
		"":                                       "",
		"10.1.0.0/16 10.0.0.0/8 10.0.0.0/8":      "10.0.0.0/8",
		"10.0.1.0/24 10.0.0.0/24":                "10.0.0.0/23",
		"10.0.1.0/24 10.0.2.0/24 10.0.3.0/32":    "10.0.1.0/24 10.0.2.0/24 10.0.3.0/32",
		"128.0.0.0/1 255.255.255.255/32":         "128.0.0.0/1",
		"128.0.0.0/1 0.0.0.0/1 ::/0 fd00::/8":    "0.0.0.0/0 ::/0",
		"fd00::1/128 fd00::3/128 192.0.2.255/32": "192.0.2.255/32 fd00::1/128 fd00::3/128",
	} {
		prefixes := parsePrefixes(given)
		got := prefixesIn(slices.Concat(IP4.PrefixSet("", prefixes).Elements, IP6.PrefixSet("", prefixes).Elements))
		if !slices.Equal(got, parsePrefixes(want)) {
			t.Errorf("%s: got %v, want %s", given, got, want)
		}
	}
}

// prefixesIn returns the fewest prefixes that cover ranges of addresses.
func prefixesIn(ranges []Element) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, r := range ranges {
		first, _ := netip.AddrFromSlice([]byte(r.Key))
		last, _ := netip.AddrFromSlice([]byte(r.End))
		prefixes = netipx.IPRangeFrom(first, last).AppendPrefixes(prefixes)
	}
	return prefixes
}
