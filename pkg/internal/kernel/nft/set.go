package nft

import (
	"cmp"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Type is the type of a key or a value: one field, or several for a concatenation.
type Type []nftables.SetDatatype

// Set describes a named set, or with Data a map.
type Set struct {
	Name string
	// Network is empty for a set that all networks need.
	Network   string
	Key, Data Type
	// Interval says that each element is a range. Ranges must not overlap.
	Interval bool
	// Dynamic says that rules add to the set, up to Size elements.
	Dynamic bool
	Size    uint32
	// Expires says that the elements have timeouts.
	Expires bool
	// Declared says that Elements is all that the set may hold. Another set may have more.
	Declared bool
	// Owned says that each element's comment names its owner, and that the caller words their faults.
	Owned bool
	// Minor says that wrong elements cut no container off.
	Minor bool
	// Transient says that the set comes with its first element, and goes with its last.
	Transient bool
	Elements  []Element
}

// Element is an entry in a set. Key, End and Value hold the kernel's bytes: see Concat.
type Element struct {
	Key string
	// End is the last key of a range. Every element of an interval set has one.
	End   string
	Value string
	// Verdict is the value in a map of nftables.TypeVerdict.
	Verdict expr.Verdict
	Comment string
}

// Concat encodes the fields of a concatenation, each of which is padded to 4 bytes.
func Concat(fields ...[]byte) string {
	var key []byte
	for _, field := range fields {
		key = append(append(key, field...), make([]byte, -len(field)&3)...)
	}
	return string(key)
}

func (t Type) library() nftables.SetDatatype {
	if len(t) == 1 {
		return t[0]
	}
	return nftables.MustConcatSetType(t...)
}

func (s Set) holdsVerdicts() bool { return len(s.Data) == 1 && s.Data[0] == nftables.TypeVerdict }

// splitsRanges reports whether the kernel keeps each range as two elements:
// its first key, and the key after its last.
func (s Set) splitsRanges() bool { return s.Interval && len(s.Key) == 1 }

func (s Set) library(table ruleset.Table) *nftables.Set {
	out := &nftables.Set{
		Table: libraryTable(table), Name: s.Name, KeyType: s.Key.library(),
		Interval: s.Interval, Concatenation: s.Interval && len(s.Key) > 1, Dynamic: s.Dynamic, HasTimeout: s.Expires, Size: s.Size,
	}
	if s.Data != nil {
		out.IsMap, out.DataType = true, s.Data.library()
	}
	// nft needs the byte order to list the elements.
	switch out.KeyType {
	case nftables.TypeIFName, nftables.TypeIFIndex, nftables.TypeMark:
		out.KeyByteOrder = binaryutil.NativeEndian
	case nftables.TypeInetService, nftables.TypeIPAddr, nftables.TypeIP6Addr, nftables.TypeEtherAddr:
		out.KeyByteOrder = binaryutil.BigEndian
	}
	return out
}

// outline is s as the kernel would report it.
func (s Set) outline() ruleset.Set {
	out := ruleset.Set{Name: s.Name, KeyType: s.Key.number(), Size: s.Size}
	if s.Interval {
		out.Flags |= unix.NFT_SET_INTERVAL
	}
	if s.Expires {
		out.Flags |= unix.NFT_SET_TIMEOUT
	}
	if s.Data != nil {
		out.Flags |= unix.NFT_SET_MAP
		out.DataType = s.Data.number()
	}
	return out
}

func (s Set) matches(have ruleset.Set) bool {
	want := s.outline()
	want.Size = cmp.Or(want.Size, have.Size)
	// The other flags depend on which release of nft has reloaded the set.
	have.Flags &= unix.NFT_SET_INTERVAL | unix.NFT_SET_MAP | unix.NFT_SET_CONSTANT | unix.NFT_SET_TIMEOUT
	return have == want
}

func (t Type) number() uint32 {
	if t == nil { // a part need not give the types of the sets that it adds to
		return 0
	}
	datatype := t.library()
	if datatype == nftables.TypeVerdict {
		return unix.NFT_DATA_VERDICT
	}
	return datatype.GetNFTMagic()
}
