package nat

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

const (
	// seenSet holds each local UDP port that a flow has gone to.
	seenSet = "udp_seen"
	// checkedSet holds the veths under macspoofchk, and macSet each with its MAC.
	checkedSet = "checked"
	macSet     = "macs"
)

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

func setsOf(table ruleset.Table) []*nftables.Set {
	t := libraryTable(table)
	if table == Bridge {
		return []*nftables.Set{
			{Table: t, Name: checkedSet, KeyType: nftables.TypeIFName, KeyByteOrder: binaryutil.NativeEndian},
			{Table: t, Name: macSet, KeyType: nftables.MustConcatSetType(nftables.TypeIFName, nftables.TypeEtherAddr)},
		}
	}
	sets := []*nftables.Set{{Table: t, Name: seenSet, KeyType: nftables.TypeInetService, KeyByteOrder: binaryutil.BigEndian, Dynamic: true, Size: 1 << 16}}
	for _, f := range families {
		target := nftables.MustConcatSetType(f.addrType, nftables.TypeInetService)
		sets = append(sets,
			&nftables.Set{Table: t, Name: f.portMap(false), IsMap: true, DataType: target,
				KeyType: nftables.MustConcatSetType(nftables.TypeInetProto, nftables.TypeInetService)},
			&nftables.Set{Table: t, Name: f.portMap(true), IsMap: true, DataType: target,
				KeyType: nftables.MustConcatSetType(f.addrType, nftables.TypeInetProto, nftables.TypeInetService)})
	}
	return sets
}

func tableOf(set string) ruleset.Table {
	if set == checkedSet || set == macSet {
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

// SpoofElements returns the elements that hold r to its MAC, if it asks for that.
func SpoofElements(r *state.Record) []Element {
	mac, err := net.ParseMAC(r.MAC)
	if !r.SpoofCheck || err != nil {
		return nil
	}
	veth := string(ifname(r.Name))
	return []Element{
		{Slot: Slot{checkedSet, veth}, Owner: r.Name},
		{Slot: Slot{macSet, veth + string(mac) + "\x00\x00"}, Owner: r.Name},
	}
}

// SpoofedMAC returns the MAC that e holds its owner to, if it is such an element.
func (e Element) SpoofedMAC() (net.HardwareAddr, bool) {
	if e.set != macSet || len(e.key) < unix.IFNAMSIZ+6 {
		return nil, false
	}
	return net.HardwareAddr(e.key[unix.IFNAMSIZ : unix.IFNAMSIZ+6]), true
}

// Holders returns what fills the slots of elements. It asks for each by its
// key, so its cost does not depend on what else is published.
func (t *Tables) Holders(elements []Element) (map[Slot]Element, error) {
	held := map[Slot]Element{}
	var set string
	var body nlquery.Attrs
	var start int
	err := t.reader.GetEach(ruleset.Message(unix.NFT_MSG_GETSETELEM), len(elements), func(i int) []byte {
		if e := elements[i]; e.set != set {
			set, body = e.set, setRequest(e.set)
			start = len(body)
		}
		var value, key, item [64]byte
		body = body[:start].Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, nlquery.Attrs(item[:0]).Nest(unix.NFTA_LIST_ELEM,
			nlquery.Attrs(key[:0]).Nest(unix.NFTA_SET_ELEM_KEY, nlquery.Attrs(value[:0]).Put(unix.NFTA_DATA_VALUE, []byte(elements[i].key)...))))
		return body
	}, func(i int, reply []byte) { parseElements(elements[i].set, reply, held) })
	if err != nil {
		return nil, fmt.Errorf("look up published ports: %w", err)
	}
	return held, nil
}

// Elements returns the elements of every attachment.
func (t *Tables) Elements() (map[Slot]Element, error) {
	return t.list(ip4.portMap(false), ip4.portMap(true), ip6.portMap(false), ip6.portMap(true), checkedSet, macSet)
}

func (t *Tables) list(sets ...string) (map[Slot]Element, error) {
	all := map[Slot]Element{}
	for _, set := range sets {
		// A dump that takes several reads skips elements if the kernel resizes the
		// hash table meanwhile, as it does after a large change, and does not say so.
		var before, found map[Slot]Element
		for tries := 0; tries < 10 && (before == nil || !maps.Equal(before, found)); tries++ {
			before, found = found, map[Slot]Element{}
			replies, err := t.reader.Dump(ruleset.Message(unix.NFT_MSG_GETSETELEM), setRequest(set))
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return nil, fmt.Errorf("list set %s: %w", set, err)
			}
			for _, reply := range replies {
				parseElements(set, reply, found)
			}
			if len(found) == 0 {
				break
			}
		}
		maps.Copy(all, found)
	}
	return all, nil
}

func setRequest(set string) nlquery.Attrs {
	return tableOf(set).Request().PutText(unix.NFTA_SET_ELEM_LIST_SET, set)
}

func parseElements(set string, reply []byte, into map[Slot]Element) {
	for _, item := range nlquery.NetfilterAttrs(reply).Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
		slot := Slot{set, string(item.Get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE))}
		into[slot] = Element{slot, string(item.Get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)), ruleset.Comment(item.Get(unix.NFTA_SET_ELEM_USERDATA))}
	}
}

// Owners returns the owner of each element in a message about one of gangway's
// sets. The notes of UDP traffic are nobody's, and are left out.
func Owners(message []byte) []string {
	set, elements := nlquery.NetfilterAttrs(message).Get(unix.NFTA_SET_ELEM_LIST_SET).Text(), map[Slot]Element{}
	if set != seenSet {
		parseElements(set, message, elements)
	}
	var owners []string
	for _, e := range elements {
		owners = append(owners, e.Owner)
	}
	return owners
}

// Change deletes elements that exist and adds ones that then do not, in one transaction.
func (t *Tables) Change(remove, add []Element) error {
	if len(remove)+len(add) == 0 {
		return nil
	}
	return t.transact(func(b *batch) error {
		bare := make([]Element, len(remove))
		for i, e := range remove {
			bare[i].Slot = e.Slot
		}
		return errors.Join(b.elements(b.SetDeleteElements, bare), b.elements(b.SetAddElements, add))
	})
}

// elements queues a change in pieces. The library silently drops whatever
// takes one call past an attribute's 64 KiB.
func (b *batch) elements(queue func(*nftables.Set, []nftables.SetElement) error, elements []Element) error {
	const largest = 96 // bytes of an element with IPv6 on both sides
	bySet := map[string][]nftables.SetElement{}
	for _, e := range elements {
		bySet[e.set] = append(bySet[e.set], nftables.SetElement{Key: []byte(e.key), Val: []byte(e.value), Comment: e.Owner})
	}
	for name, all := range bySet {
		set := &nftables.Set{Table: libraryTable(tableOf(name)), Name: name}
		for piece := range slices.Chunk(all, 60<<10/largest) {
			b.replies++
			b.size += 128 + largest*len(piece)
			if err := queue(set, piece); err != nil {
				return err
			}
		}
	}
	return nil
}
