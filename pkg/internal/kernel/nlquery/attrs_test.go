package nlquery

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func TestAttrsAgreeWithTheLibrary(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		var ours Attrs
		var list []netlink.Attribute
		for kind := range uint16(1 + dice.IntN(6)) {
			value := bytes.Repeat([]byte{byte(dice.Uint32())}, dice.IntN(11))
			ours, list = ours.Put(kind, value...), append(list, netlink.Attribute{Type: kind, Data: value})
		}
		if theirs, err := netlink.MarshalAttributes(list); err != nil || !bytes.Equal(ours, theirs) {
			t.Fatalf("got %x, want %x (%v)", []byte(ours), theirs, err)
		}
		nested := Attrs{}.PutText(1, "first").Nest(2, ours)
		for _, a := range list {
			if got := nested.Get(2, a.Type); got == nil || !bytes.Equal(got, a.Data) {
				t.Fatalf("attribute %d of %x is %x, want %x", a.Type, []byte(nested), []byte(got), a.Data)
			}
		}
		if got := nested.Get(2, 99); got != nil {
			t.Fatalf("an absent attribute is %x", []byte(got))
		}
	}
}

func TestValues(t *testing.T) {
	a := Attrs{}.PutText(1, "filter").Put(2|unix.NLA_F_NET_BYTEORDER, 0x1f, 0x90).Put(3, 0, 0, 0, 1, 0, 0, 0, 0)
	if a.Get(1).Text() != "filter" || a.Get(2).Number() != 8080 || a.Get(3).Number() != 1<<32 || a.Get(4).Number() != 0 || a.Get(4).Text() != "" {
		t.Errorf("%x was misread", []byte(a))
	}
}

func FuzzAttrs(f *testing.F) {
	f.Add([]byte(Attrs{}.Nest(1, Attrs{}.PutText(2, "x")).PutNative(3, 7)))
	f.Add([]byte{0xff, 0xff, 1, 0})
	f.Add([]byte{0, 0, 1, 0, 5, 0, 1, 0, 9})
	f.Fuzz(func(t *testing.T, data []byte) {
		size := 0
		for kind, value := range Attrs(data).All() {
			size += unix.NLA_HDRLEN + len(value)
			if again := (Attrs{}).Put(kind, value...).Get(kind); !bytes.Equal(again, value) || again.Number() != value.Number() {
				t.Fatalf("%x reads back as %x", []byte(value), []byte(again))
			}
		}
		if size > len(data) {
			t.Fatalf("%d bytes of attributes in %d", size, len(data))
		}
	})
}
