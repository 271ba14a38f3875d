package nat

import (
	"net/netip"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// On a bridge that gangway did not make, the subnet also holds other programs'
// machines. The rules of such a network look its containers' addresses up in a set.

const memberKind = "containers"

func memberSets(n *kernel.Network) []nft.Set {
	var sets []nft.Set
	for _, f := range families {
		if n.Shared() {
			sets = append(sets, nft.Set{Name: nameFor(n.Network, memberKind+f.Suffix()), Network: n.Name, Key: nft.Type{f.AddrType}, Owned: true})
		}
	}
	return sets
}

// isMember says that field is the address of one of n's containers.
func isMember(n *kernel.Network, f family, field nft.Field) nft.Phrase {
	if n.Shared() {
		return nft.In(nameFor(n.Network, memberKind+f.Suffix()), field)
	}
	return inSubnets(n, f, field, is)
}

// MemberElements returns the elements that make r's addresses a container's.
// Only a network that is Shared has sets for them.
func MemberElements(r *kernel.Attachment) []Element {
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
	if !strings.HasPrefix(e.set, memberKind) {
		return netip.Addr{}, false
	}
	return netip.AddrFromSlice([]byte(e.key))
}
