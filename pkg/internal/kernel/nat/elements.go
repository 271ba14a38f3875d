package nat

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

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
		slot := Slot{set, e.Key}.joined()
		into[slot] = Element{slot, e.Value, e.Comment}
	}
}

// Holders returns what fills the slots of elements. It asks for each by its
// key, so its cost does not depend on what else is published.
func (t *Tables) Holders(elements []Element) (map[Slot]Element, error) {
	sets, err := t.stored(elements)
	if err != nil {
		return nil, err
	}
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

// Elements returns the elements of every attachment.
func (t *Tables) Elements() (map[Slot]Element, error) {
	names := portMaps()
	for _, set := range bridgeSets() {
		names = append(names, set.Name)
	}
	sets, err := t.reader.SetsOf(Inet)
	if err != nil {
		return nil, err
	}
	for _, set := range sets {
		if isMemberSet(set.Name) {
			names = append(names, set.Name)
		}
	}
	return t.list(names...)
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

// Change deletes elements that exist and adds ones that then do not, in one
// transaction. A port that leads into one of networks comes and goes with that
// network's conditions.
func (t *Tables) Change(remove, add []Element, networks ...*store.Network) error {
	remove, add, err := t.withConditionals(remove, add, networks)
	if err != nil {
		return err
	}
	removals, err := t.stored(remove)
	if err != nil {
		return err
	}
	additions, err := t.stored(add)
	if err != nil {
		return err
	}
	var edits []nft.Edit
	for set, elements := range removals {
		edits = append(edits, nft.Edit{Table: tableOf(set), Set: nft.Set{Name: set}, Remove: elements})
	}
	for set, elements := range additions {
		edits = append(edits, nft.Edit{Table: tableOf(set), Set: nft.Set{Name: set}, Add: elements})
	}
	return t.Edit(edits...)
}

// stored returns elements as the kernel keeps them, by set.
func (t *Tables) stored(elements []Element) (map[string][]nft.Element, error) {
	split := slices.ContainsFunc(elements, func(e Element) bool { return isAddressMap(e.set) })
	if split {
		old, err := t.hasOldLayout()
		if err != nil {
			return nil, err
		}
		split = !old
	}
	sets := map[string][]nft.Element{}
	for _, e := range elements {
		if split {
			e.Slot = e.split()
		}
		sets[e.set] = append(sets[e.set], e.described())
	}
	return sets, nil
}

func (e Element) described() nft.Element {
	return nft.Element{Key: e.key, Value: e.value, Comment: e.Owner}
}
