package nflog

import (
	"net/netip"
	"slices"
	"testing"
)

func TestParse(t *testing.T) {
	addr := func(text string) []byte { return netip.MustParseAddr(text).AsSlice() }
	ports := []byte{0x9c, 0x40, 0, 53}
	ip4 := func(words, fragment, protocol byte) []byte {
		return slices.Concat([]byte{0x40 | words, 0, 0, 0, 0, 0, 0x40, fragment, 64, protocol, 0, 0}, addr("10.0.0.1"), addr("10.0.0.2"), make([]byte, (words-5)*4), ports)
	}
	options := slices.Concat([]byte{0x60, 0, 0, 0, 0, 0, 60, 64}, addr("fd00::1"), addr("fd00::2"), []byte{17, 0, 0, 0, 0, 0, 0, 0}, ports)
	for name, c := range map[string]struct {
		data                []byte
		protocol            uint8
		source, destination string
	}{
		"TCP":              {ip4(5, 0, 6), 6, "10.0.0.1:40000", "10.0.0.2:53"},
		"IPv4 options":     {ip4(7, 0, 132), 132, "10.0.0.1:40000", "10.0.0.2:53"},
		"ICMP":             {ip4(5, 0, 1), 1, "10.0.0.1:0", "10.0.0.2:0"},
		"a later fragment": {ip4(5, 9, 17), 17, "10.0.0.1:0", "10.0.0.2:0"},
		"IPv6 options":     {options, 17, "[fd00::1]:40000", "[fd00::2]:53"},
	} {
		if p := parse(c.data); p.Protocol != c.protocol || p.Source.String() != c.source || p.Destination.String() != c.destination {
			t.Errorf("%s: got %+v", name, p)
		}
		for size := range len(c.data) - len(ports) {
			if p := parse(c.data[:size]); p.Destination.Port() != 0 {
				t.Errorf("%s, cut to %d bytes: got %+v", name, size, p)
			}
		}
	}
}
