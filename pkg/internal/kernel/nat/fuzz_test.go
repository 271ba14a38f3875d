package nat

import "testing"

// Someone may have made one of gangway's sets again, with another type.
func FuzzElement(f *testing.F) {
	for _, set := range []string{"ports4", "udp_address_ports6", macSet, memberKind} {
		f.Add(set, "\x06\x00\x00\x00\x1f\x90\x00\x00", "\xac\x16\x00\x02\x00\x50\x00\x00")
		f.Add(set, "", "\x01")
	}
	f.Fuzz(func(t *testing.T, set, key, value string) {
		stored := Slot{set, key}
		e := Element{Slot: stored.joined(), value: value}
		if !isAddressMap(set) && e.split() != stored {
			t.Errorf("%q would be removed as %q", stored, e.split())
		}
		if b, ok := e.Binding(); ok {
			b.wildcard()
		}
		if mac, ok := e.SpoofedMAC(); ok && len(mac) != 6 {
			t.Errorf("the MAC is %s", mac)
		}
		e.Member()
		_ = e.String()
	})
}

// This reader has only to return.
func FuzzFlow(f *testing.F) {
	f.Add([]byte(pattern{}.request(ip4, anyProtocol)))
	f.Fuzz(func(_ *testing.T, message []byte) {
		parseTuple(message)
	})
}
