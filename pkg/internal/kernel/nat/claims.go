package nat

import (
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// A container may use any address that nobody on its bridge holds. claimChain marks a
// frame with the hash of the address that it claims, unless that is the sender's own,
// and each bridge has a set of the hashes that are held.

const (
	claimChain = "claims"
	tagChain   = "tagged"

	// The kinds of a bridge's sets.
	vethKind = "veths"
	heldKind = "held"

	heldSeed = 1
)

func setOn(bridge, kind string) string {
	return nameFor(config.Network{Name: "on", Bridge: bridge}, kind)
}

func isClaimSet(name string) bool {
	return strings.HasPrefix(name, vethKind+"_") || strings.HasPrefix(name, heldKind+"_")
}

// onEachBridge returns one network for each bridge that gangway puts veths on.
func onEachBridge(networks []*kernel.Network) (first []*kernel.Network) {
	for _, n := range networks {
		if n.OwnsLinks() && !slices.ContainsFunc(first, func(other *kernel.Network) bool { return other.Bridge == n.Bridge }) {
			first = append(first, n)
		}
	}
	return first
}

func claimSets(n *kernel.Network) []nft.Set {
	return []nft.Set{
		{Name: setOn(n.Bridge, vethKind), Network: n.Name, Key: nft.Type{nftables.TypeIFName}, Owned: true},
		{Name: setOn(n.Bridge, heldKind), Network: n.Name, Key: nft.Type{nftables.TypeMark}, Owned: true},
	}
}

// claimRules go by the veth, since a rule cannot ask for the bridge's name on every kernel.
func claimRules(n *kernel.Network) []nft.Rule {
	onBridge := nft.In(setOn(n.Bridge, vethKind), nft.IIFName)
	marked := slices.Concat(nft.Mark.Compare(isNot, nft.Word(0)...), onBridge)
	return []nft.Rule{
		of(n, "look for a claim", onBridge, nft.Jump(claimChain)),
		of(n, "the address is held", marked, nft.In(setOn(n.Bridge, heldKind), nft.Mark), nft.Drop()),
		of(n, "the address is free", marked, nft.SetMark(0)), // a packet has no mark when it leaves a container
	}
}

// claimChains keep each test of a protocol apart from the rule that marks. Were they
// together, nft would load a saved ruleset with a test that a VLAN tag gets round.
func claimChains() []nft.Chain {
	const arpChain, icmpChain, icmp6Chain, targetChain = "claim_arp", "claim_icmp", "claim_icmpv6", "claim_target"
	const icmpRedirect = 5
	own4, own6 := sourceSet+ip4.Suffix(), sourceSet+ip6.Suffix()
	claims := func(field nft.Field) nft.Rule { return nft.NewRule("not its own", nft.MarkWithHash(field, heldSeed)) }

	dispatch := append(toTagChain(),
		nft.NewRule("ARP", etherType(unix.ETH_P_ARP), nft.Goto(arpChain)),
		nft.NewRule("ICMP", nft.Protocol(unix.IPPROTO_ICMP), nft.Goto(icmpChain)),
		nft.NewRule("ICMPv6", nft.Protocol(unix.IPPROTO_ICMPV6), nft.Goto(icmp6Chain)))

	ownTarget := etherType(unix.ETH_P_IPV6)
	for _, seed := range targetSeeds {
		ownTarget = slices.Concat(ownTarget, nft.MarkWithHash(ndTarget, seed), nft.In(ndTargetSet, nft.IIFName, ip6.Src(), nft.Mark))
	}
	return []nft.Chain{
		{Name: tagChain, Rules: secondTag()},
		{Name: arpChain, Rules: []nft.Rule{
			nft.NewRule("its own", etherType(unix.ETH_P_ARP), nft.In(own4, nft.IIFName, arpSender), nft.Return()),
			claims(arpSender),
		}},
		{Name: icmpChain, Rules: []nft.Rule{
			nft.NewRule("no redirect", icmpType.Compare(isNot, icmpRedirect), nft.Return()),
			nft.NewRule("its own", etherType(unix.ETH_P_IP), nft.In(own4, nft.IIFName, ip4.Src()), nft.Return()),
			claims(ip4.Src()),
		}},
		{Name: targetChain, Rules: []nft.Rule{
			nft.NewRule("its own", ownTarget, nft.SetMark(0), nft.Return()),
			claims(ndTarget),
		}},
		{Name: icmp6Chain, Rules: []nft.Rule{
			nft.NewRule("no neighbour discovery", icmpType.Compare(expr.CmpOpLt, routerSolicitation), nft.Return()),
			nft.NewRule("no neighbour discovery either", icmpType.Compare(expr.CmpOpGt, redirect), nft.Return()),
			nft.NewRule("an advertisement claims its target", icmpType.Compare(is, neighborAdvertisement), nft.Goto(targetChain)),
			nft.NewRule("its own", etherType(unix.ETH_P_IPV6), nft.In(own6, nft.IIFName, ip6.Src()), nft.Return()),
			claims(ip6.Src()),
		}},
		{Name: claimChain, Rules: dispatch},
	}
}

var vlanTags = []uint16{unix.ETH_P_8021Q, unix.ETH_P_8021AD}

func toTagChain() (rules []nft.Rule) {
	for _, tag := range vlanTags {
		rules = append(rules, nft.NewRule("a VLAN tag", nft.Payload(expr.PayloadBaseLLHeader, 12, 2).Compare(is, nft.Port(tag)...), nft.Jump(tagChain)))
	}
	return rules
}

// secondTag drops what no rule could judge. Rules see behind one tag, and a receiver takes off any number for VLAN 0.
func secondTag() (rules []nft.Rule) {
	for _, tag := range vlanTags {
		rules = append(rules, nft.NewRule("a second tag, for VLAN 0", nft.Payload(expr.PayloadBaseLLHeader, 16, 2).Compare(is, nft.Port(tag)...),
			nft.Payload(expr.PayloadBaseNetworkHeader, 0, 2).Masked([]byte{0x0f, 0xff}, is, 0, 0), nft.Drop()))
	}
	return rules
}

// ClaimElements returns the elements that say which addresses are r's. They keep r's
// neighbours from claiming those, and r from claiming theirs.
func ClaimElements(r *kernel.Attachment) []Element {
	veth, addresses := nft.Ifname(r.Name), kernel.Addrs(r.Addresses)
	if mac, err := net.ParseMAC(r.MAC); err == nil {
		addresses = append(addresses, linkLocal(mac))
	}
	slots := []Slot{{setOn(r.Network.Bridge, vethKind), string(veth)}}
	for _, addr := range addresses {
		slots = append(slots, heldSlot(r.Network.Bridge, addr), Slot{sourceSet + nft.FamilyOf(addr).Suffix(), nft.Concat(veth, addr.AsSlice())})
		for _, seed := range targetSeeds {
			if addr.Is6() {
				slots = append(slots, Slot{ndTargetSet, nft.Concat(veth, addr.AsSlice(), nft.Hash(addr.AsSlice(), seed))})
			}
		}
	}
	return Distinct(ownedBy(r.Name, slots))
}

// HostElements returns the elements that keep containers from passing as the host. They have no owner.
func HostElements(n *kernel.Network) []Element {
	var slots []Slot
	for _, addr := range n.HostAddresses {
		slots = append(slots, heldSlot(n.Bridge, addr))
	}
	for _, s := range n.Subnets {
		if n.HostRoutes && s.Gateway.IsValid() {
			slots = append(slots, heldSlot(n.Bridge, s.Gateway))
		}
	}
	return ownedBy("", slots)
}

func heldSlot(bridge string, addr netip.Addr) Slot {
	return Slot{setOn(bridge, heldKind), string(nft.Hash(addr.AsSlice(), heldSeed))}
}
