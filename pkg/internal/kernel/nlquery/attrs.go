package nlquery

import (
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// Attrs is a run of netlink attributes, or the value of one. Reading an
// attribute that is absent yields zero.
type Attrs []byte

// All yields each attribute's type and value.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for rest := a; len(rest) >= unix.NLA_HDRLEN; {
			size := int(native.Uint16(rest))
			if size < unix.NLA_HDRLEN || size > len(rest) {
				return
			}
			kind := native.Uint16(rest[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if !yield(kind, rest[unix.NLA_HDRLEN:size]) {
				return
			}
			rest = rest[min(align(size), len(rest)):]
		}
	}
}

// Get returns the value at the end of a path of nested types, or nil.
func (a Attrs) Get(path ...uint16) Attrs {
	if len(path) == 0 {
		return a
	}
	for kind, value := range a.All() {
		if kind == path[0] {
			return value.Get(path[1:]...)
		}
	}
	return nil
}

// Text reads a string that ends at its first NUL.
func (a Attrs) Text() string { return unix.ByteSliceToString(a) }

// Number reads a big-endian integer of any width, as netfilter sends them.
func (a Attrs) Number() uint64 {
	var padded [8]byte
	copy(padded[max(8-len(a), 0):], a)
	return binary.BigEndian.Uint64(padded[:])
}

// Put appends an attribute.
func (a Attrs) Put(kind uint16, value ...byte) Attrs {
	a = native.AppendUint16(a, uint16(unix.NLA_HDRLEN+len(value)))
	return pad(append(native.AppendUint16(a, kind), value...))
}

// PutText appends a string attribute.
func (a Attrs) PutText(kind uint16, text string) Attrs {
	return a.Put(kind, append([]byte(text), 0)...)
}

// PutNative appends a 32-bit attribute in the machine's byte order.
func (a Attrs) PutNative(kind uint16, value uint32) Attrs {
	return a.Put(kind, native.AppendUint32(nil, value)...)
}

// Nest appends an attribute that holds others.
func (a Attrs) Nest(kind uint16, inner Attrs) Attrs { return a.Put(kind|unix.NLA_F_NESTED, inner...) }

// NetfilterHeader starts the body of a netfilter request.
func NetfilterHeader(family uint8) Attrs { return Attrs{family, unix.NFNETLINK_V0, 0, 0} }

// NetfilterAttrs returns what follows the header in a netfilter reply.
func NetfilterAttrs(reply []byte) Attrs { return reply[min(4, len(reply)):] }

func align(size int) int { return (size + 3) &^ 3 }

func pad(b []byte) []byte { return append(b, make([]byte, align(len(b))-len(b))...) }
