package nat

import (
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// The kernel notes each local UDP port that a flow goes to, so that the ADD of any
// other port need not look for flows. A port is noted by itself until seenSet is
// full, and then as one of a block of 256. So a scan cannot grow the ruleset far.
// Flows that begin from a local port are not noted, as they would soon fill seenSet.
const (
	seenChain = "note_udp"
	seenSet   = "udp_seen"
	blockSet  = "udp_seen_blocks"
	seenSize  = 1024
	blockMask = 0xff00
)

func seenSets() []nft.Set {
	port := nft.Type{nftables.TypeInetService}
	return []nft.Set{{Name: seenSet, Key: port, Dynamic: true, Size: seenSize}, {Name: blockSet, Key: port, Dynamic: true, Size: 256}}
}

// noteUDP is seenChain. A rule whose set is full goes no further, and the next one runs.
func noteUDP() []nft.Rule {
	return []nft.Rule{
		nft.NewRule("the port, if there is room", nft.Protocol(unix.IPPROTO_UDP), nft.Add(seenSet, nft.Dport), nft.Return()),
		nft.NewRule("or else its block", nft.Protocol(unix.IPPROTO_UDP), nft.AddMasked(blockSet, nft.Dport, nft.Port(blockMask))),
	}
}

func portSlot(port uint16) Slot  { return Slot{seenSet, string(nft.Port(port))} }
func blockSlot(port uint16) Slot { return Slot{blockSet, string(nft.Port(port & blockMask))} }

// notes returns an element in each slot that ports have.
func notes(ports []uint16, slotOf func(uint16) Slot) []Element {
	var elements []Element
	have := map[Slot]bool{}
	for _, port := range ports {
		if slot := slotOf(port); !have[slot] {
			have[slot] = true
			elements = append(elements, Element{Slot: slot})
		}
	}
	return elements
}

// mayHaveFlows returns those of some published UDP ports that have been noted.
func (t *Tables) mayHaveFlows(published []Element) ([]Element, error) {
	ports := make([]uint16, len(published))
	for i, e := range published {
		b, _ := e.Binding()
		ports[i] = b.Host.Port()
	}
	seen, err := t.Holders(slices.Concat(notes(ports, portSlot), notes(ports, blockSlot)))
	var used []Element
	for i, port := range ports {
		_, alone := seen[portSlot(port)]
		if _, inBlock := seen[blockSlot(port)]; alone || inBlock {
			used = append(used, published[i])
		}
	}
	return used, err
}

// noteFlows notes ports whose flows began before the table. It goes by blocks,
// which always have room.
func (t *Tables) noteFlows(ports []uint16) error {
	d, err := t.DiffPart(nil, Part(notes(ports, blockSlot)))
	if err != nil {
		return err
	}
	return d.Mend()
}
