package nft

import (
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/google/nftables/expr"
)

const hashModulus = math.MaxUint32

// MarkWithHash is "meta mark set jhash field mod 4294967295 seed seed". The
// kernel would take a seed of 0 to mean a random one.
func MarkWithHash(f Field, seed uint32) Phrase {
	return Phrase{
		f.Load(2),
		&expr.Hash{SourceRegister: 2, DestRegister: 1, Length: f.Size, Modulus: hashModulus, Seed: seed, Type: expr.HashTypeJenkins},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

// SetMark is "meta mark set value".
func SetMark(value uint32) Phrase {
	return Phrase{&expr.Immediate{Register: 1, Data: Word(value)}, &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1}}
}

// Hash returns the mark that MarkWithHash sets for a field that holds data, which
// is not empty. It is Bob Jenkins's lookup3, scaled as the kernel scales it.
func Hash(data []byte, seed uint32) []byte {
	start := 0xdeadbeef + uint32(len(data)) + seed
	v := [3]uint32{start, start, start}
	for ; len(data) > 12; data = data[12:] {
		for i := range v {
			v[i] += binary.NativeEndian.Uint32(data[4*i:])
		}
		for round, turn := range []int{4, 6, 8, 16, 19, 4} {
			a, b, c := round%3, (round+1)%3, (round+2)%3
			v[a] = (v[a] - v[c]) ^ bits.RotateLeft32(v[c], turn)
			v[c] += v[b]
		}
	}
	for i, b := range data {
		v[i/4] += uint32(b) << (i % 4 * 8)
	}
	for round, turn := range []int{14, 11, 25, 16, 4, 14, 24} {
		a, b := (round+2)%3, (round+1)%3
		v[a] = (v[a] ^ v[b]) - bits.RotateLeft32(v[b], turn)
	}
	return Word(uint32(uint64(v[2]) * hashModulus >> 32))
}
