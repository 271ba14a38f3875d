package policy

import (
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// The inet table judges each connection by address, and labels those that it allows:
//
//	forward_egress  ─┐
//	input_egress    ─┴─ saddr ─> egress_of_WORKLOAD  ─┬─> common
//	forward_ingress ─── daddr ─> ingress_of_WORKLOAD ─┼─> allow_DIRECTION_POLICY ─> ports_DIRECTION_HASH
//	                                                  ├─> refused_DIRECTION, which logs
//	                                                  └─> counter drop
//
// Each direction has a base chain of its own, so that an accept by the sender's
// policies ends only that chain, and the receiver's still have their say. The
// chains whose names start with reply_ do the same for the server's packets: see view.

const (
	commonChain  = "common"
	exemptChain  = "exempt"
	repliesChain = "only_replies"
	// priority follows gangway's ingressPolicy, and comes before the host's filter.
	priority = -9
)

// labels holds, by Direction, the conntrack label of the connections that a table
// has allowed. They pass unjudged until package nft takes it off again.
type labels [2]uint8

// allow accepts a packet and the rest of its connection.
func (t *builder) allow(v view) nft.Phrase {
	return slices.Concat(nft.SetCtLabel(t.labels[v.Direction]), nft.Accept())
}

func allowedChain(d Direction) string { return "allowed_" + d.String() }

func (t *builder) addAllowedChains() {
	for d, label := range t.labels {
		t.addChain(nft.Chain{Name: allowedChain(Direction(d)), Trusts: []uint8{label}, Rules: []nft.Rule{
			nft.NewRule("allowed under these policies", established(), nft.CtLabel(label), nft.Accept()),
		}})
	}
}

func established() nft.Phrase { return nft.CtState(expr.CtStateBitESTABLISHED) }

func (t *builder) addBaseChain(name string, hook uint32, v view, filter ...nft.Rule) {
	rules := append([]nft.Rule{nft.NewRule("judged already", nft.Jump(allowedChain(v.Direction)))}, filter...)
	for _, f := range nft.Families {
		rules = append(rules, nft.NewRule("limited workloads", f.Only(), nft.Vmap(t.set(dispatchMap(f, v)).Name, v.own(f))))
	}
	t.addChain(nft.Chain{Name: v.name(name + "_" + v.String()), Type: "filter", Hook: hook, Priority: priority, Rules: rules})
}

func (t *builder) addInetChains(exempt []uint8) {
	reply := nft.Ct(expr.CtKeyDIRECTION, 1).Compare(nft.Is, 1)
	expected := nft.NewRule("announced by another connection", nft.Ct(expr.CtKeySTATUS, 4).HasAny(nft.StatusExpected), nft.Accept())
	requests := []nft.Rule{
		nft.NewRule("the server's packets", reply, nft.Accept()),
		nft.NewRule("ICMP errors", nft.CtState(expr.CtStateBitRELATED), nft.Accept()),
		expected,
	}
	replies := nft.NewRule("the client's packets", nft.Jump(repliesChain))
	for _, d := range Directions {
		t.addBaseChain("forward", unix.NF_INET_FORWARD, view{d, false}, requests...)
		t.addBaseChain("forward", unix.NF_INET_FORWARD, view{d, true}, replies)
	}
	t.addBaseChain("input", unix.NF_INET_LOCAL_IN, view{Egress, false}, requests...)
	t.addBaseChain("output", unix.NF_INET_LOCAL_OUT, view{Egress, true}, replies)
	t.addAllowedChains()

	// Conntrack takes the first sender that it sees for the client. If it missed
	// the handshake, as during a flush, either end may be, so both must be allowed.
	const flagsOffset, syn = 13, 2
	midstream := slices.Concat(nft.CtState(expr.CtStateBitNEW), nft.Protocol(unix.IPPROTO_TCP),
		nft.Payload(expr.PayloadBaseTransportHeader, flagsOffset, 1).Masked([]byte{syn}, nft.Is, 0))
	// In SCTP only a heartbeat starts such an entry, and the packets before it are invalid.
	// Only an INIT has no verification tag. nft 0.9.8 would list a test of the chunk without its protocol.
	const tagOffset = 4
	midAssociation := slices.Concat(nft.CtState(expr.CtStateBitNEW|expr.CtStateBitINVALID), nft.Protocol(unix.IPPROTO_SCTP),
		nft.Payload(expr.PayloadBaseTransportHeader, tagOffset, 4).Compare(nft.IsNot, 0, 0, 0, 0))
	t.addChain(nft.Chain{Name: repliesChain, Rules: []nft.Rule{
		expected,
		nft.NewRule("a reply", reply, established(), nft.Return()),
		nft.NewRule("perhaps a reply", midstream, nft.Return()),
		nft.NewRule("perhaps a reply in SCTP", midAssociation, nft.Return()),
		nft.NewRule("no reply", nft.Accept()),
	}})

	var forged, rules []nft.Rule
	for _, f := range nft.Families {
		t.set(workloadsSet(f))
		forged = append(forged, nft.NewRule("a forged source", f.Only(), t.forged(f), nft.Drop()))
		rules = append(rules, nft.NewRule("a workload to itself", f.Only(), nft.In(t.set(selfSet(f)).Name, f.Src(), f.Dst()), nft.Accept()))
	}
	for _, label := range exempt {
		rules = append(rules, nft.NewRule("judged by another table", nft.CtLabel(label), nft.Accept()))
	}
	rules = append(rules, nft.NewRule("neighbour discovery", nft.IP6.Only(), neighbourDiscovery(), nft.Accept()))
	t.addChain(nft.Chain{Name: commonChain, Rules: slices.Concat(forged, rules)})
	// An audited workload has this in place of common, as it drops nothing.
	t.addChain(nft.Chain{Name: exemptChain, Rules: rules})
}

// forged matches a workload's address on a packet from another device than its own.
func (t *builder) forged(f nft.Family) nft.Phrase {
	return slices.Concat(nft.In(t.set(pinnedSet(f)).Name, f.Src()), nft.NotIn(t.set(originsSet(f)).Name, nft.IIFName, f.Src()))
}

// ICMPv6 types.
const (
	listenerQuery          = 130
	routerSolicitation     = 133
	routerAdvertisement    = 134
	neighbourSolicitation  = 135
	neighbourAdvertisement = 136
	listenerReport         = 143
)

// icmpv6 is "icmpv6 type first-last".
func icmpv6(first, last byte) nft.Phrase {
	kind := nft.Payload(expr.PayloadBaseTransportHeader, 0, 1)
	if first == last {
		return slices.Concat(nft.Protocol(unix.IPPROTO_ICMPV6), kind.Compare(nft.Is, first))
	}
	return slices.Concat(nft.Protocol(unix.IPPROTO_ICMPV6), kind.Between([]byte{first}, []byte{last}))
}

// neighbourDiscovery matches no packet that has been routed, since that lowers the hop limit.
func neighbourDiscovery() nft.Phrase {
	hopLimit := nft.Payload(expr.PayloadBaseNetworkHeader, 7, 1)
	return slices.Concat(hopLimit.Compare(nft.Is, 255), icmpv6(neighbourSolicitation, neighbourAdvertisement))
}

// dhcp matches what a DHCP client receives or sends.
func dhcp(d Direction) nft.Phrase {
	from, to := nft.Port(67), nft.Port(68)
	if d == Egress {
		from, to = to, from
	}
	return slices.Concat(nft.Protocol(unix.IPPROTO_UDP), nft.Sport.Compare(nft.Is, from...), nft.Dport.Compare(nft.Is, to...))
}
