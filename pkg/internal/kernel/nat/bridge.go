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
	bridges := onEachBridge(networks)
	if len(bridges) == 0 {
		return nft.Table{ID: Bridge}
	}
	data := nft.L4Proto.Between([]byte{unix.IPPROTO_TCP}, []byte{unix.IPPROTO_UDP})
	sets, rules := bridgeSets(), []nft.Rule{
		nft.NewRule("TCP and UDP claim nothing", data, nft.NotIn(checkedSet, nft.IIFName), nft.Accept()),
		nft.NewRule("macspoofchk", nft.In(checkedSet, nft.IIFName), nft.NotIn(macSet, nft.IIFName, nft.EtherSaddr), nft.Drop()),
		nft.NewRule("ipspoofchk", nft.In(ipCheckedSet, nft.IIFName), nft.Jump(ipSpoofChain)),
		nft.NewRule("nor do they after a check", data, nft.Accept()),
	}
	for _, n := range bridges {
		sets, rules = append(sets, claimSets(n)...), append(rules, claimRules(n)...)
	}
	const bridgePrerouting = 0
	base := nft.Chain{Name: "macspoofchk", Type: "filter", Hook: bridgePrerouting, Priority: -300, Rules: rules}
	return nft.Table{ID: Bridge, Provides: "the spoof checks", Sets: sets, Chains: slices.Concat([]nft.Chain{base}, ipSpoofChains(), claimChains())}
}

// SpoofElements returns the elements that hold r to its MAC, and to its addresses,
// if it asks for that. ClaimElements say which addresses those are.
func SpoofElements(r *kernel.Attachment) []Element {
	mac, err := net.ParseMAC(r.MAC)
	if !r.SpoofCheck && !r.IPSpoofCheck || err != nil {
		return nil
	}
	veth := nft.Ifname(r.Name)
	slots := []Slot{{checkedSet, string(veth)}, {macSet, nft.Concat(veth, mac)}}
	if r.IPSpoofCheck {
		slots = append(slots, Slot{ipCheckedSet, string(veth)}, Slot{ndMACSet, nft.Concat(veth, nft.Hash(mac, macSeed))})
	}
	return ownedBy(r.Name, slots)
}

// SpoofedMAC returns the MAC that e holds its owner to, if it is such an element.
func (e Element) SpoofedMAC() (net.HardwareAddr, bool) {
	if e.set != macSet || len(e.key) < unix.IFNAMSIZ+6 {
		return nil, false
	}
	return net.HardwareAddr(e.key[unix.IFNAMSIZ : unix.IFNAMSIZ+6]), true
}
