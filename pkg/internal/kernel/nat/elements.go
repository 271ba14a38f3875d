package nat

import (
	"maps"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

func tableOf(set string) ruleset.Table {
	if isClaimSet(set) || slices.ContainsFunc(bridgeSets(), func(s nft.Set) bool { return s.Name == set }) {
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

func ownedBy(owner string, slots []Slot) []Element {
	elements := make([]Element, len(slots))
	for i, slot := range slots {
		elements[i] = Element{Slot: slot, Owner: owner}
	}
	return elements
}

// Distinct keeps the first of the elements that want one slot.
func Distinct(elements []Element) []Element {
	filled := make(map[Slot]bool, len(elements))
	return slices.DeleteFunc(elements, func(e Element) bool {
		taken := filled[e.Slot]
		filled[e.Slot] = true
		return taken
	})
}

func index(into map[Slot]Element, set string, elements []nft.Element) {
	for _, e := range elements {
		slot := Slot{set, e.Key}.joined()
		into[slot] = Element{slot, e.Value, e.Comment}
	}
}

// Holders returns what fills the slots of elements. It asks for each by its
// key, so its cost does not depend on what else is published.
func (t *Tables) Holders(elements []Element) (map[Slot]Element, error) {
	sets := stored(elements)
	held := map[Slot]Element{}
	for set, wanted := range sets {
		keys := make([]string, len(wanted))
		for i, e := range wanted {
			keys[i] = e.Key
		}
		found, err := t.Find(tableOf(set), set, keys)
		if err != nil {
			return nil, err
		}
		index(held, set, found)
	}
	return held, nil
}

// Elements returns the elements of every attachment that a lost record is rebuilt from.
func (t *Tables) Elements() (map[Slot]Element, error) {
	return t.list(append(portMaps(), macSet, ipCheckedSet)...)
}

func (t *Tables) list(sets ...string) (map[Slot]Element, error) {
	all := map[Slot]Element{}
	for _, set := range sets {
		for _, part := range append([]string{set}, partsOf(set)...) {
			found, err := t.Conn.Elements(tableOf(part), nft.Set{Name: part})
			if err != nil {
				return nil, err
			}
			index(all, part, found)
		}
	}
	return all, nil
}

// Owners returns the owner of each element in a message about one of gangway's
// sets. It is empty for an element that belongs to no attachment. The notes of
// UDP traffic are left out.
func Owners(message []byte) []string {
	set, elements := nft.ParseElements(message)
	if set == seenSet || set == blockSet {
		return nil
	}
	var owners []string
	for _, e := range elements {
		owners = append(owners, e.Comment)
	}
	return owners
}

// stored returns elements as the kernel keeps them, by set.
func stored(elements []Element) map[string][]nft.Element {
	sets := map[string][]nft.Element{}
	for _, e := range elements {
		slot := e.split()
		sets[slot.set] = append(sets[slot.set], nft.Element{Key: slot.key, Value: e.value, Comment: e.Owner})
	}
	return sets
}

// joined is the reverse of stored.
func joined(sets map[string][]nft.Element) []Element {
	var all []Element
	for _, set := range slices.Sorted(maps.Keys(sets)) {
		for _, e := range sets[set] {
			all = append(all, Element{Slot{set, e.Key}.joined(), e.Value, e.Comment})
		}
	}
	return all
}

// Part returns the part of gangway's tables that holds elements.
func Part(elements []Element) []nft.Table {
	inet, bridge := nft.Table{ID: Inet}, nft.Table{ID: Bridge}
	for name, held := range stored(elements) {
		table := &inet
		if tableOf(name) == Bridge {
			table = &bridge
		}
		table.Sets = append(table.Sets, nft.Set{Name: name, Owned: true, Elements: held})
	}
	return []nft.Table{inet, bridge}
}

// String says what e is for.
func (e Element) String() string {
	if b, ok := e.Binding(); ok {
		return "host port " + b.Port().String()
	}
	if addr, ok := e.Member(); ok {
		return "the entry for address " + addr.String()
	}
	switch {
	case strings.HasPrefix(e.set, conditionalKind):
		return "an entry in the set " + e.set
	case e.set == checkedSet || e.set == macSet:
		return "macspoofchk"
	case e.set == ipCheckedSet || e.set == ndMACSet:
		return "ipspoofchk"
	default:
		return "the guard of the addresses"
	}
}
