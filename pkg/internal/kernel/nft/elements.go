package nft

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

func (b *batch) removeElements(table ruleset.Table, set Set, elements []Element) {
	keys := make([]Element, len(elements))
	for i, e := range elements {
		keys[i] = Element{Key: e.Key, End: e.End}
	}
	set.Data = nil
	b.queueElements(b.SetDeleteElements, table, set, keys)
}

func (b *batch) addElements(table ruleset.Table, set Set, elements []Element) {
	b.queueElements(b.SetAddElements, table, set, elements)
}

// queueElements queues a change in pieces. The library silently drops whatever
// takes one call past an attribute's 64 KiB.
func (b *batch) queueElements(queue func(*nftables.Set, []nftables.SetElement) error, table ruleset.Table, set Set, elements []Element) {
	const headers, mostBytes = 48, 60 << 10
	var piece []nftables.SetElement
	size := 0
	for i, e := range elements {
		piece = set.encode(piece, e)
		size += headers + len(e.Key) + len(e.End) + len(e.Value) + len(e.Verdict.Chain) + len(e.Comment)
		if size >= mostBytes || i == len(elements)-1 {
			b.expect(size)
			b.err = errors.Join(b.err, queue(&nftables.Set{Table: libraryTable(table), Name: set.Name}, piece))
			piece, size = piece[:0], 0
		}
	}
}

func (s Set) encode(to []nftables.SetElement, e Element) []nftables.SetElement {
	out := nftables.SetElement{Key: []byte(e.Key), Val: []byte(e.Value), Comment: e.Comment}
	if s.holdsVerdicts() {
		out.VerdictData = &e.Verdict
	}
	if !s.splitsRanges() {
		out.KeyEnd = []byte(e.End)
		return append(to, out)
	}
	if limit, ok := step(e.End, 1); ok {
		return append(to, out, nftables.SetElement{Key: []byte(limit), IntervalEnd: true})
	}
	return append(to, out)
}

// Elements returns what a set holds, sorted by key, and nothing if there is no such set.
func (c *Conn) Elements(table ruleset.Table, set Set) ([]Element, error) {
	// A dump that takes several reads skips elements if the kernel resizes the
	// hash table meanwhile, as it does after a large change, and does not say so.
	var before []Element
	for range 10 {
		found, err := c.dump(table, set)
		if err != nil || set.Interval || slices.Equal(before, found) {
			return found, err
		}
		before = found
	}
	return nil, fmt.Errorf("list set %s of table %s: %w", set.Name, table, ErrChanged)
}

func (c *Conn) dump(table ruleset.Table, set Set) ([]Element, error) {
	replies, err := c.reader.Dump(ruleset.Message(unix.NFT_MSG_GETSETELEM), setRequest(table, set.Name))
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("list set %s of table %s: %w", set.Name, table, err)
	}
	var elements []Element
	var limits []string
	for _, reply := range replies {
		for _, item := range nlquery.NetfilterAttrs(reply).Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			e := parseElement(item)
			if item.Get(unix.NFTA_SET_ELEM_FLAGS).Number()&unix.NFT_SET_ELEM_INTERVAL_END != 0 {
				limits = append(limits, e.Key)
				continue
			}
			if set.Interval && e.End == "" { // nft gives a single key no end
				e.End = e.Key
			}
			elements = append(elements, e)
		}
	}
	if set.splitsRanges() {
		return joinRanges(elements, limits), nil
	}
	slices.SortFunc(elements, func(a, b Element) int { return strings.Compare(a.Key, b.Key) })
	return slices.Compact(elements), nil
}

// Find returns the elements that have the given keys, in a set without ranges.
// It asks for each key, so its cost does not depend on what else the set holds.
func (c *Conn) Find(table ruleset.Table, set string, keys []string) ([]Element, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	var found []Element
	body := setRequest(table, set)
	start := len(body)
	err := c.reader.GetEach(ruleset.Message(unix.NFT_MSG_GETSETELEM), len(keys), func(i int) []byte {
		var value, key, item [64]byte
		body = body[:start].Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, nlquery.Attrs(item[:0]).Nest(unix.NFTA_LIST_ELEM,
			nlquery.Attrs(key[:0]).Nest(unix.NFTA_SET_ELEM_KEY, nlquery.Attrs(value[:0]).Put(unix.NFTA_DATA_VALUE, []byte(keys[i])...))))
		return body
	}, func(_ int, reply []byte) {
		_, elements := ParseElements(reply)
		found = append(found, elements...)
	})
	if err != nil {
		return nil, fmt.Errorf("look in set %s of table %s: %w", set, table, err)
	}
	return found, nil
}

func setRequest(table ruleset.Table, set string) nlquery.Attrs {
	return table.Request().PutText(unix.NFTA_SET_ELEM_LIST_SET, set)
}

// ParseElements reads a netlink message about elements.
func ParseElements(message []byte) (set string, elements []Element) {
	attrs := nlquery.NetfilterAttrs(message)
	for _, item := range attrs.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
		elements = append(elements, parseElement(item))
	}
	return attrs.Get(unix.NFTA_SET_ELEM_LIST_SET).Text(), elements
}

func parseElement(item nlquery.Attrs) Element {
	verdict := item.Get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VERDICT)
	return Element{
		Key:   string(item.Get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)),
		End:   string(item.Get(nftables.NFTA_SET_ELEM_KEY_END, unix.NFTA_DATA_VALUE)),
		Value: string(item.Get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)),
		Verdict: expr.Verdict{
			Kind:  expr.VerdictKind(int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number())),
			Chain: verdict.Get(unix.NFTA_VERDICT_CHAIN).Text(),
		},
		Comment: ruleset.Comment(item.Get(unix.NFTA_SET_ELEM_USERDATA)),
	}
}

// difference returns what only have holds, and what only want holds.
func difference(have, want []Element) (extra, missing []Element) {
	unclaimed := make(map[Element]bool, len(have))
	for _, e := range have {
		unclaimed[e] = true
	}
	for _, e := range want {
		if _, held := unclaimed[e]; !held {
			missing = append(missing, e)
		}
		unclaimed[e] = false
	}
	maps.DeleteFunc(unclaimed, func(_ Element, extra bool) bool { return !extra })
	return slices.Collect(maps.Keys(unclaimed)), missing
}
