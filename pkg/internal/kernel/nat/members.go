package nat

import (
	"net/netip"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// On a bridge that gangway did not make, the subnet also holds other programs'
// machines. The rules of such a network look its containers' addresses up in a set.

const memberKind = "containers"

func isMemberSet(name string) bool { return strings.HasPrefix(name, memberKind) }

func memberSets(n *store.Network) []nft.Set {
	var sets []nft.Set
	for _, f := range families {
		if n.Shared {
			sets = append(sets, nft.Set{Name: nameFor(n.Network, memberKind+f.Suffix()), Network: n.Name, Key: nft.Type{f.AddrType}})
		}
	}
	return sets
}

// isMember says that field is the address of one of n's containers.
func isMember(n *store.Network, f family, field nft.Field) nft.Phrase {
	if n.Shared {
		return nft.In(nameFor(n.Network, memberKind+f.Suffix()), field)
	}
	return inSubnets(n, f, field, is)
}

// MemberElements returns the elements that make r's addresses a container's.
// Only a network that is Shared has sets for them.
func MemberElements(r *store.Record) []Element {
	var elements []Element
	for _, a := range r.Addresses {
		elements = append(elements, Element{Slot: memberSlot(r.Network, a.Prefix.Addr()), Owner: r.Name})
	}
	return elements
}

func memberSlot(n config.Network, addr netip.Addr) Slot {
	return Slot{nameFor(n, memberKind+familyOf(addr).Suffix()), string(addr.AsSlice())}
}

// Member returns the address that e makes a container's, if it is such an element.
func (e Element) Member() (netip.Addr, bool) {
	if !isMemberSet(e.set) {
		return netip.Addr{}, false
	}
	return netip.AddrFromSlice([]byte(e.key))
}

// PrepareMembers fills the sets of a network that has become Shared before its
// rules turn to them, so that its running containers are never left out.
func (t *Tables) PrepareMembers(n *store.Network, live []*store.Record) error {
	if table, err := t.reader.Table(Inet); !table.Exists {
		return err
	}
	sets := memberSets(n)
	for i, set := range sets {
		for _, r := range live {
			for _, e := range MemberElements(r) {
				if e.set == set.Name {
					sets[i].Elements = append(sets[i].Elements, e.described())
				}
			}
		}
	}
	return t.Amend(nft.Amendment{After: nft.Table{ID: Inet, Sets: sets}})
}
