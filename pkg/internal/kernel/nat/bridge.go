package nat

import (
	"net"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Bridge is the table that judges the frames of containers.
var Bridge = ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: "gangway"}

// checkedSet holds the veths that are held to their MAC, and macSet each with that MAC.
const (
	checkedSet = "checked"
	macSet     = "macs"
)

// bridgeSets returns the sets of Bridge. Their elements belong to attachments.
func bridgeSets() []nft.Set {
	sets := append([]nft.Set{
		{Name: checkedSet, Key: nft.Type{nftables.TypeIFName}},
		{Name: macSet, Key: nft.Type{nftables.TypeIFName, nftables.TypeEtherAddr}},
	}, ipSpoofSets()...)
	for i := range sets {
		sets[i].Owned = true
	}
	return sets
}

func bridgeTable(networks []*kernel.Network) nft.Table {
	if !slices.ContainsFunc(networks, func(n *kernel.Network) bool { return n.OwnsLinks() }) {
		return nft.Table{ID: Bridge}
	}
	const bridgePrerouting = 0
	return nft.Table{ID: Bridge, Provides: "the spoof checks", Sets: bridgeSets(), Chains: append([]nft.Chain{
		{Name: "macspoofchk", Type: "filter", Hook: bridgePrerouting, Priority: -300, Rules: []nft.Rule{
			nft.NewRule("macspoofchk", nft.In(checkedSet, nft.IIFName), nft.NotIn(macSet, nft.IIFName, nft.EtherSaddr), nft.Drop()),
			nft.NewRule("ipspoofchk", nft.In(ipCheckedSet, nft.IIFName), nft.Jump(ipSpoofChain)),
		}},
	}, ipSpoofChains()...)}
}

// SpoofElements returns the elements that hold r to its MAC, and to its addresses,
// if it asks for that. Adding them is all that it takes, so a running container
// can be given them too.
func SpoofElements(r *kernel.Attachment) []Element {
	mac, err := net.ParseMAC(r.MAC)
	if !r.SpoofCheck && !r.IPSpoofCheck || err != nil {
		return nil
	}
	veth := nft.Ifname(r.Name)
	slots := []Slot{{checkedSet, string(veth)}, {macSet, nft.Concat(veth, mac)}}
	if r.IPSpoofCheck {
		slots = append(ipSpoofSlots(r, mac), slots...) // a fault is named for the first
	}
	var elements []Element
	for _, slot := range slots {
		elements = append(elements, Element{Slot: slot, Owner: r.Name})
	}
	return elements
}

// SpoofedMAC returns the MAC that e holds its owner to, if it is such an element.
func (e Element) SpoofedMAC() (net.HardwareAddr, bool) {
	if e.set != macSet || len(e.key) < unix.IFNAMSIZ+6 {
		return nil, false
	}
	return net.HardwareAddr(e.key[unix.IFNAMSIZ : unix.IFNAMSIZ+6]), true
}
