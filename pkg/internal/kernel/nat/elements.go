package nat

import (
	"slices"

	"github.com/google/nftables"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// seenSet holds each local UDP port that a flow has gone to.
const seenSet = "udp_seen"

// portMap names the map of f's ports that have, or lack, a host address.
func (f family) portMap(withAddress bool) string {
	switch {
	case withAddress && f.ipv6:
		return "address_ports6"
	case withAddress:
		return "address_ports4"
	case f.ipv6:
		return "ports6"
	default:
		return "ports4"
	}
}

func portMaps() []nft.Set {
	var sets []nft.Set
	for _, f := range families {
		target := nft.Type{f.AddrType, nftables.TypeInetService}
		sets = append(sets,
			nft.Set{Name: f.portMap(false), Key: nft.Type{nftables.TypeInetProto, nftables.TypeInetService}, Data: target},
			nft.Set{Name: f.portMap(true), Key: nft.Type{f.AddrType, nftables.TypeInetProto, nftables.TypeInetService}, Data: target})
	}
	return sets
}

func inetSets() []nft.Set {
	return append([]nft.Set{{Name: seenSet, Key: nft.Type{nftables.TypeInetService}, Dynamic: true, Size: 1 << 16}}, portMaps()...)
}

// attachmentSets returns the sets of both tables whose elements belong to attachments.
func attachmentSets() []string {
	var names []string
	for _, set := range slices.Concat(portMaps(), bridgeSets()) {
		names = append(names, set.Name)
	}
	return names
}

func tableOf(set string) ruleset.Table {
	if slices.ContainsFunc(bridgeSets(), func(s nft.Set) bool { return s.Name == set }) {
		return Bridge
	}
	return Inet
}

// Slot is a key in one of the sets. At most one element fills it.
type Slot struct{ set, key string }

// Element is one attachment's entry in a set.
type Element struct {
	Slot
	value string
	// Owner is the attachment's name, kept as the element's comment. The value
	// could not stand in for it, since addresses are reused.
	Owner string
}

func index(into map[Slot]Element, set string, elements []nft.Element) {
	for _, e := range elements {
		slot := Slot{set, e.Key}
		into[slot] = Element{slot, e.Value, e.Comment}
	}
}

// Holders returns what fills the slots of elements. It asks for each by its
// key, so its cost does not depend on what else is published.
func (t *Tables) Holders(elements []Element) (map[Slot]Element, error) {
	keys := map[string][]string{}
	for _, e := range elements {
		keys[e.set] = append(keys[e.set], e.key)
	}
	held := map[Slot]Element{}
	for set := range keys {
		found, err := t.Find(tableOf(set), set, keys[set])
		if err != nil {
			return nil, err
		}
		index(held, set, found)
	}
	return held, nil
}

// Elements returns the elements of every attachment.
func (t *Tables) Elements() (map[Slot]Element, error) { return t.list(attachmentSets()...) }

func (t *Tables) list(sets ...string) (map[Slot]Element, error) {
	all := map[Slot]Element{}
	for _, set := range sets {
		found, err := t.Conn.Elements(tableOf(set), nft.Set{Name: set})
		if err != nil {
			return nil, err
		}
		index(all, set, found)
	}
	return all, nil
}

// Owners returns the owner of each element in a message about one of gangway's
// sets. It is empty for an element that belongs to no attachment. The notes of
// UDP traffic are left out.
func Owners(message []byte) []string {
	set, elements := nft.ParseElements(message)
	if set == seenSet {
		return nil
	}
	var owners []string
	for _, e := range elements {
		owners = append(owners, e.Comment)
	}
	return owners
}

// Change deletes elements that exist and adds ones that then do not, in one transaction.
func (t *Tables) Change(remove, add []Element) error {
	var edits []nft.Edit
	for set, elements := range bySet(remove) {
		edits = append(edits, nft.Edit{Table: tableOf(set), Set: nft.Set{Name: set}, Remove: elements})
	}
	for set, elements := range bySet(add) {
		edits = append(edits, nft.Edit{Table: tableOf(set), Set: nft.Set{Name: set}, Add: elements})
	}
	return t.Edit(edits...)
}

func bySet(elements []Element) map[string][]nft.Element {
	sets := map[string][]nft.Element{}
	for _, e := range elements {
		sets[e.set] = append(sets[e.set], nft.Element{Key: e.key, Value: e.value, Comment: e.Owner})
	}
	return sets
}
