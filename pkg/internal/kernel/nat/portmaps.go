package nat

import (
	"strings"

	"github.com/google/nftables"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// The Slot of a port on one host address has a key of address, protocol and port.
// nft 0.9.8 cannot load a map whose key has more fields than its value, so the
// kernel has that map in three parts, one for each protocol.

var protocols = []config.Protocol{config.TCP, config.UDP, config.SCTP}

// portMap names the map of f's ports that have, or lack, a host address.
func (f family) portMap(withAddress bool) string {
	switch {
	case withAddress && f.IPv6:
		return "address_ports6"
	case withAddress:
		return "address_ports4"
	case f.IPv6:
		return "ports6"
	default:
		return "ports4"
	}
}

func portMaps() []string {
	return []string{ip4.portMap(false), ip4.portMap(true), ip6.portMap(false), ip6.portMap(true)}
}

func isAddressMap(set string) bool { return set == ip4.portMap(true) || set == ip6.portMap(true) }

func partOf(set string, protocol config.Protocol) string { return protocol.String() + "_" + set }

func partsOf(set string) []string {
	var parts []string
	for _, protocol := range protocols {
		if isAddressMap(set) {
			parts = append(parts, partOf(set, protocol))
		}
	}
	return parts
}

// split returns s as the kernel has it.
func (s Slot) split() Slot {
	at := len(s.key) - 8
	if !isAddressMap(s.set) || at < 0 {
		return s
	}
	return Slot{partOf(s.set, config.Protocol(s.key[at])), s.key[:at] + s.key[at+4:]}
}

// joined is the reverse of split.
func (s Slot) joined() Slot {
	name, set, _ := strings.Cut(s.set, "_")
	at := len(s.key) - 4
	for _, protocol := range protocols {
		if isAddressMap(set) && name == protocol.String() && at >= 0 {
			return Slot{set, s.key[:at] + nft.Concat([]byte{uint8(protocol)}) + s.key[at:]}
		}
	}
	return s
}

// storedPortMaps describes the port maps.
func storedPortMaps() []nft.Set {
	var sets []nft.Set
	for _, f := range families {
		endpoint := nft.Type{f.AddrType, nftables.TypeInetService}
		sets = append(sets, nft.Set{Name: f.portMap(false), Key: nft.Type{nftables.TypeInetProto, nftables.TypeInetService}, Data: endpoint, Owned: true})
		for _, part := range partsOf(f.portMap(true)) {
			sets = append(sets, nft.Set{Name: part, Key: endpoint, Data: endpoint, Owned: true})
		}
	}
	return sets
}
