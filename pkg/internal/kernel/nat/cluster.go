package nat

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// ClusterTable keeps a job's identity at the ports that a cluster's other clients publish.
//
// The caller's client translates such a port straight to its allocation, so both
// policies see the real ends. A job's packet to a port that it has not heard of yet is
// masqueraded, and would pass for the client's own. So such packets leave with a low
// hop limit, and no published port takes those.
var ClusterTable = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway_cluster"}

// Either client may not have heard of the other yet, so there are two hop limits.
const (
	// toClient is for a packet to a known client, and is refused whatever its source. It is
	// less than what a trip across the internet leaves of the usual 64.
	toClient = 24
	// toAnyone is for the rest, and is refused from a known client. It is enough for such a
	// trip, and less than what a client's own packets have left at another.
	toAnyone = 40
)

func (f family) remotePorts(p config.Protocol) nft.Set {
	endpoint := nft.Type{f.AddrType, nftables.TypeInetService}
	return nft.Set{Name: p.String() + "_ports" + f.Suffix(), Key: endpoint, Data: endpoint}
}

// ClusterPart returns the part of ClusterTable that holds some ports.
func ClusterPart(ports []Binding) nft.Table {
	table := nft.Table{ID: ClusterTable}
	for _, f := range families {
		for _, p := range protocols {
			set := f.remotePorts(p)
			for _, b := range ports {
				if b.Protocol == p && b.Host.Addr().Is6() == f.IPv6 {
					set.Elements = append(set.Elements, nft.Element{Key: endpointKey(b.Host), Value: endpointKey(b.Target)})
				}
			}
			table.Sets = append(table.Sets, set)
		}
	}
	return table
}

func endpointKey(e netip.AddrPort) string { return nft.Concat(e.Addr().AsSlice(), nft.Port(e.Port())) }

// DescribeCluster returns ClusterTable for the jobs on bridge. clients are the other
// clients' addresses, and whole says that they publish no more than ports.
//
// The agent guards the tunnel too, but a flush may come while it is stopped.
func DescribeCluster(bridge string, toTunnel nft.Phrase, clients []netip.Addr, ports []Binding, whole bool) nft.Table {
	table := ClusterPart(ports)
	for i := range table.Sets {
		table.Sets[i].Declared = whole
	}
	from, original := nft.From(is, bridge), nft.Ct(expr.CtKeyDIRECTION, 1).Compare(is, 0)
	const leavingChain, arrivingChain = "leaving", "arriving"
	var translate, leaving, arriving, input []nft.Rule
	for _, f := range families {
		set := nft.Set{Name: "clients" + f.Suffix(), Key: nft.Type{f.AddrType}, Declared: true}
		for _, addr := range clients {
			if addr.Is6() == f.IPv6 {
				set.Elements = append(set.Elements, nft.Element{Key: string(addr.AsSlice())})
			}
		}
		table.Sets = append(table.Sets, set)
		for _, p := range protocols {
			translate = append(translate, nft.NewRule("other clients' "+p.String()+" ports",
				from, f.Only(), nft.Protocol(uint8(p)), f.DNATByMap(f.remotePorts(p).Name, f.Dst(), nft.Dport)))
		}
		atMost := func(hops uint8) nft.Phrase { return slices.Concat(f.Only(), f.hopLimit().Compare(expr.CmpOpLte, hops)) }
		input = append(input, nft.NewRule("the tunnel is for clients", f.Only(), toTunnel, nft.NotIn(set.Name, f.Src()), nft.Drop()))
		leaving = append(leaving,
			nft.NewRule("no job's packet to a tunnel", f.Only(), toTunnel, nft.In(set.Name, f.Dst()), nft.Drop()),
			nft.NewRule("to another client", f.Only(), nft.In(set.Name, f.Dst()), f.lowerHopLimit(toClient)),
			nft.NewRule("to anyone", f.Only(), f.lowerHopLimit(toAnyone)))
		arriving = append(arriving,
			nft.NewRule("a job that would pass for its client", atMost(toClient), nft.Counter(), nft.Drop()),
			nft.NewRule("a job whose client has not heard of this one", atMost(toAnyone), nft.In(set.Name, f.Src()), nft.Counter(), nft.Drop()))
	}
	forward := []nft.Rule{
		nft.NewRule("from a job", from, nft.To(isNot, bridge), original, nft.Goto(leavingChain)),
		nft.NewRule("to a published port", nft.CtDNAT(), original, nft.To(is, bridge), nft.From(isNot, bridge), nft.Goto(arrivingChain)),
	}
	table.Provides = "jobs' identity at other clients' ports"
	table.Chains = []nft.Chain{
		{Name: leavingChain, Rules: leaving},
		{Name: arrivingChain, Rules: arriving},
		{Name: "prerouting", Type: "nat", Hook: unix.NF_INET_PRE_ROUTING, Priority: DNATPriority + 1, Rules: translate},
		{Name: "forward", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: -11, Rules: forward},
		{Name: "input", Type: "filter", Hook: unix.NF_INET_LOCAL_IN, Priority: -11, Rules: input},
	}
	return table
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

func (f family) lowerHopLimit(hops uint8) nft.Phrase {
	return slices.Concat(f.hopLimit().Compare(expr.CmpOpGt, hops), f.setHopLimit(hops))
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

// ForgetRemote ends the flows that a change on other clients has outdated: those of
// the addresses that are gone, and those from subnets that miss one of the new ports.
func (t *Tables) ForgetRemote(gone []netip.Addr, ports []Binding, subnets []netip.Prefix) error {
	addrs, ended, targets := slices.Clone(gone), map[netip.Addr]bool{}, map[netip.AddrPort][]netip.AddrPort{}
	for _, addr := range gone {
		ended[addr] = true
	}
	for _, b := range ports {
		addrs, targets[b.Host] = append(addrs, b.Host.Addr()), append(targets[b.Host], b.Target)
	}
	return t.forget(anyProtocol, familiesAmong(addrs), nil, func(f flow) bool {
		if right, published := targets[f.to]; published && ipconv.Contains(subnets, f.from.Addr()) {
			return !slices.Contains(right, f.target)
		}
		return ended[f.from.Addr()] || ended[f.target.Addr()]
	})
}
