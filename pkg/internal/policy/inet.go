package policy

import (
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// The inet table judges the first packet of each flow, by address:
//
//	forward_egress  ─┐
//	input           ─┴─ saddr ─> egress_of_WORKLOAD  ─┬─> common
//	forward_ingress ─── daddr ─> ingress_of_WORKLOAD ─┼─> allow_DIRECTION_POLICY ─> ports_HASH
//	                                                  └─> counter drop
//
// Each direction has a base chain of its own, so that an accept by the sender's
// policies ends only that chain, and the receiver's still have their say.

const (
	commonChain = "common"
	// priority follows gangway's ingressPolicy, and comes before the host's filter.
	priority = -9
)

func (t *builder) addInetChains() {
	for _, base := range []struct {
		name string
		hook uint32
		d    Direction
	}{
		{"forward_egress", unix.NF_INET_FORWARD, Egress},
		{"forward_ingress", unix.NF_INET_FORWARD, Ingress},
		{"input_egress", unix.NF_INET_LOCAL_IN, Egress},
	} {
		rules := []nft.Rule{nft.NewRule("known flows", nft.Known(), nft.Accept())}
		for _, f := range nft.Families {
			own := f.Src()
			if base.d == Ingress {
				own = f.Dst()
			}
			rules = append(rules, nft.NewRule("limited workloads", f.Only(), nft.Vmap(t.set(dispatchMap(f, base.d)).Name, own)))
		}
		t.addChain(nft.Chain{Name: base.name, Type: "filter", Hook: base.hook, Priority: priority, Rules: rules})
	}

	var rules []nft.Rule
	for _, f := range nft.Families {
		t.set(workloadsSet(f))
		rules = append(rules,
			nft.NewRule("a forged source", f.Only(), t.forged(f), nft.Drop()),
			nft.NewRule("a workload to itself", f.Only(), nft.In(t.set(selfSet(f)).Name, f.Src(), f.Dst()), nft.Accept()))
	}
	rules = append(rules, nft.NewRule("neighbour discovery", nft.IP6.Only(), neighbourDiscovery(), nft.Accept()))
	t.addChain(nft.Chain{Name: commonChain, Rules: rules})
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
