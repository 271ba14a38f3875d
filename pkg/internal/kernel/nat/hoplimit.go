package nat

import (
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// A job's packets leave with a hop limit that no host starts at. It outlasts a
// masquerade, and so tells the receiver that the packet is not the client's own.
// Either client may not have heard of the other yet, so there are two.
const (
	// toClient is for a packet to a known client or an allocation, and counts whatever its source. It is
	// less than what a trip across the internet leaves of toAnyone, since the sender may be another cluster.
	toClient = 16
	// toAnyone is for the rest, and counts from a known client. It is enough for such a
	// trip, and less than what a client's own packets have left at another.
	toAnyone = 48
	// offCluster is added for a job off the cluster's bridge, which puts both as far below 128.
	offCluster = 64
)

// The conntrack labels of the flows from a job that policy cannot name.
const (
	// MasqueradedLabel is for a flow with a job's hop limit, which any machine can give its packets.
	MasqueradedLabel = 110
	// JobLabel is for those of them that come from a known client, and for a flow from one of OtherBridges.
	JobLabel = 109
)

// hopLimitChains mark what leaves, and judge what arrives. One cluster job's call to
// another is dropped until the caller's client can translate it. The rest get
// MasqueradedLabel, and policy decides.
func (c Cluster) hopLimitChains() []nft.Chain {
	const leavingChain, othersChain, arrivingChain = "leaving", "others_leaving", "arriving"
	// The tunnel would take it for the client's, and believe the packet inside.
	noTunnel := nft.NewRule("no job's packet to a tunnel", c.ToTunnel, nft.Drop())
	leaving, others := []nft.Rule{noTunnel}, []nft.Rule{noTunnel}
	var arriving []nft.Rule
	for _, f := range families {
		// Raising it at every turn would keep a packet in a routing loop for ever.
		others = append(others, nft.NewRule("raised before", f.Only(), f.hopLimit().Between([]byte{offCluster + 1}, []byte{offCluster + toAnyone}), nft.Goto(leavingChain)))
		leaving, others = append(leaving, f.leaving(0)...), append(others, f.leaving(offCluster)...)
		arriving = append(arriving, c.arriving(f)...)
	}
	forward := []nft.Rule{
		nft.NewRule("replies", nft.CtReply(), nft.Accept()),
		nft.NewRule("from a job", nft.From(is, c.Bridge), nft.To(isNot, c.Bridge), nft.Goto(leavingChain)),
		nft.NewRule("from elsewhere", nft.From(isNot, c.Bridge), nft.Jump(arrivingChain)),
	}
	for _, bridge := range c.OtherBridges {
		if !slices.ContainsFunc(c.Networks, func(n *kernel.Network) bool { return n.Bridge == bridge }) {
			forward = append(forward, nft.NewRule("a job that has no name here either", nft.From(is, bridge), nft.SetCtLabel(JobLabel)))
		}
	}
	for _, link := range c.otherLinks() {
		forward = append(forward, nft.NewRule("from a job off the cluster", nft.From(is, link), nft.To(isNot, link), nft.Goto(othersChain)))
	}
	for _, f := range families {
		for _, from := range c.otherVeths(f) {
			forward = append(forward, nft.NewRule("from a job off the cluster", f.Only(), from, nft.Goto(othersChain)))
		}
	}
	return []nft.Chain{
		{Name: leavingChain, Rules: leaving},
		{Name: othersChain, Rules: others},
		{Name: arrivingChain, Rules: arriving},
		{Name: "forward", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: -11, Rules: forward},
	}
}

// leaving marks a job's packets. A lower hop limit stays, so that traceroute works.
func (f family) leaving(offset uint8) []nft.Rule {
	leave := func(purpose string, to nft.Phrase, hops uint8) nft.Rule {
		return nft.NewRule(purpose, f.Only(), to, f.hopLimit().Compare(expr.CmpOpGt, hops), f.setHopLimit(hops+offset), nft.Return())
	}
	return []nft.Rule{
		leave("to another client", nft.In(clientsSet(f), f.Dst()), toClient),
		leave("to an allocation", nft.In(rangesSet(f), f.Dst()), toClient),
		leave("to anyone", nil, toAnyone),
	}
}

func (c Cluster) arriving(f family) []nft.Rule {
	rules := []nft.Rule{nft.NewRule("a job, as itself", f.Only(), nft.In(rangesSet(f), f.Src()), nft.NotIn(gatewaysSet(f), f.Src()), nft.Return())}
	local := c.otherVeths(f)
	for _, link := range c.otherLinks() {
		local = append(local, nft.From(is, link))
	}
	for _, from := range local { // a virtual machine on a shared bridge may be a client
		rules = append(rules, nft.NewRule("this client's job, as itself", f.Only(), from, nft.NotIn(clientsSet(f), f.Src()), nft.Return()))
	}
	add := func(purpose string, hops uint8, from nft.Phrase) {
		low := slices.Concat(f.Only(), f.hopLimit().Compare(expr.CmpOpLte, hops), from)
		high := slices.Concat(f.Only(), f.hopLimit().Between([]byte{offCluster + 1}, []byte{offCluster + hops}), from)
		rules = append(rules,
			nft.NewRule(purpose+", to a cluster job's port", low, nft.CtDNAT(), nft.To(is, c.Bridge), nft.Counter(), nft.Drop()),
			nft.NewRule(purpose, low, nft.SetCtLabel(MasqueradedLabel)),
			nft.NewRule(purpose+", off the cluster", high, nft.SetCtLabel(MasqueradedLabel)))
	}
	add("a job as its client", toClient, nil)
	add("a job whose client has not heard of this one", toAnyone, nft.In(clientsSet(f), f.Src()))
	for _, set := range []string{clientsSet(f), gatewaysSet(f)} {
		rules = append(rules, nft.NewRule("a known client's job", f.Only(), nft.CtLabel(MasqueradedLabel), nft.In(set, f.Src()), nft.SetCtLabel(JobLabel)))
	}
	return rules
}

// otherLinks returns the bridges of the jobs off the cluster's. A job on the LAN is one of its machines.
func (c Cluster) otherLinks() []string {
	links := slices.Clone(c.OtherBridges)
	for _, n := range c.Networks {
		if n.Bridge != "" && n.Bridge != c.Bridge && !n.LAN() {
			links = append(links, n.HostLink())
		}
	}
	slices.Sort(links)
	return slices.Compact(links)
}

// otherVeths returns phrases of which one matches what a job sends by another plugin's link, one a container.
func (c Cluster) otherVeths(f family) (phrases []nft.Phrase) {
	for _, n := range c.Networks {
		if n.Bridge != "" {
			continue
		}
		for _, subnet := range n.Prefixes(f.IPv6) {
			phrases = append(phrases, slices.Concat(nft.FromAny(is, "veth"), f.Saddr(is, subnet)))
		}
	}
	return phrases
}

// Where the IP headers have the hop limit, and IPv4's its checksum.
const hopLimitOffset4, hopLimitOffset6, checksumOffset = 8, 7, 10

// hopLimit is "ip ttl" or "ip6 hoplimit".
func (f family) hopLimit() nft.Field {
	if f.IPv6 {
		return nft.Payload(expr.PayloadBaseNetworkHeader, hopLimitOffset6, 1)
	}
	return nft.Payload(expr.PayloadBaseNetworkHeader, hopLimitOffset4, 1)
}

// setHopLimit is "ip ttl set hops" or "ip6 hoplimit set hops". A checksum follows only whole pairs of bytes.
func (f family) setHopLimit(hops uint8) nft.Phrase {
	write := &expr.Payload{OperationType: expr.PayloadWrite, SourceRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: hopLimitOffset6, Len: 1}
	if f.IPv6 {
		return nft.Phrase{&expr.Immediate{Register: 1, Data: []byte{hops}}, write}
	}
	write.Offset, write.Len, write.CsumType, write.CsumOffset = hopLimitOffset4, 2, expr.CsumTypeInet, checksumOffset
	return nft.Phrase{
		nft.Payload(expr.PayloadBaseNetworkHeader, hopLimitOffset4, 2).Load(1),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 2, Mask: []byte{0, 0xff}, Xor: []byte{hops, 0}},
		write,
	}
}
