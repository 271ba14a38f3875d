package ipconv

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestMerge(t *testing.T) {
	for list, want := range map[string]string{
		"":                                    "[]",
		"10.1.0.0/16 10.0.0.0/8 10.0.0.0/9":   "[10.0.0.0/8]",
		"10.0.0.3/32 10.0.0.0/31 10.0.0.2/32": "[10.0.0.0/30]",
		"10.0.0.1/32 10.0.0.2/32 10.0.0.1/32": "[10.0.0.1/32 10.0.0.2/32]",
		"::/0 128.0.0.0/1 0.0.0.1/1 ::1/128":  "[0.0.0.0/0 ::/0]",
	} {
		var prefixes []netip.Prefix
		for _, text := range strings.Fields(list) {
			prefixes = append(prefixes, netip.MustParsePrefix(text))
		}
		if got := fmt.Sprint(Merge(prefixes)); got != want {
			t.Errorf("%s: got %s, want %s", list, got, want)
		}
	}
}
