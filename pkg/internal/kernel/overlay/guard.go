package overlay

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// GuardTable names the table that Guard describes.
var GuardTable = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway_nodes"}

// PolicyTable names the inet table and the bridge table that hold NetworkPolicy.
const PolicyTable = "gangway_kube"

func removeTables(reader ruleset.Reader) error {
	conn := nft.New(reader)
	defer conn.Close()
	return conn.Apply(nft.Table{ID: GuardTable},
		nft.Table{ID: ruleset.Table{Family: unix.NFPROTO_INET, Name: PolicyTable}},
		nft.Table{ID: ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: PolicyTable}})
}

// NoticeMagic starts the payload of an ICMP echo in which one node tells another
// how it routes to it.
const NoticeMagic = "gangway1"

func nodeSet(f nft.Family) string          { return "nodes" + f.Suffix() }
func podSet(f nft.Family) string           { return "pods" + f.Suffix() }
func admittedSet(f nft.Family) string      { return "admitted" + f.Suffix() }
func unmasqueradedSet(f nft.Family) string { return "unmasqueraded" + f.Suffix() }

// Admits returns the sources that may reach the pods.
func (c Config) Admits(u Uplink) []netip.Prefix {
	return slices.Concat(c.NodeAddrs(), c.without(u.clashing).PodSubnets(), c.Admitted, c.Strays)
}

// Guard describes the table that lets only nodes use the tunnel, and only nodes,
// pods and c.Admitted reach the pods. It also makes this node one that the others admit.
func (c Config) Guard(u Uplink) nft.Table {
	const (
		beforeFilter = -10
		relayedChain = "relayed"
	)
	c.Cluster = c.without(u.clashing) // their machines are no pods
	nodes, pods, gateways, admitted := c.NodeAddrs(), c.PodSubnets(), c.Gateways(), c.Admits(u)
	var sets []nft.Set
	for _, f := range nft.Families {
		sets = append(sets, f.PrefixSet(nodeSet(f), nodes), f.PrefixSet(podSet(f), pods),
			f.PrefixSet(admittedSet(f), admitted), f.PrefixSet(unmasqueradedSet(f), c.Unmasqueraded), gatewayMap(f, gateways))
	}
	forward := slices.Concat([]nft.Rule{
		nft.NewRule("what may pass for a node's own", nft.L4Proto.Compare(nft.IsNot, unix.IPPROTO_TCP), nft.Jump(relayedChain)),
		nft.NewRule("known flows", nft.Known(), nft.Accept()),
		nft.NewRule("Services and hostPorts", nft.CtDNAT(), nft.Accept()),
	}, c.ingress())
	chains := append(c.sourceChains(u),
		nft.Chain{Name: relayedChain, Rules: c.relayed()},
		nft.Chain{Name: "input", Type: "filter", Hook: unix.NF_INET_LOCAL_IN, Priority: beforeFilter, Rules: c.input()},
		nft.Chain{Name: "forward", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: beforeFilter, Rules: forward})
	if u.room != 0 {
		chains = append(chains, nft.Chain{Name: "segments", Type: "filter", Hook: unix.NF_INET_POST_ROUTING, Priority: beforeFilter, Rules: clampMSS(u.room)})
	}
	return nft.Table{ID: GuardTable, Sets: sets, Chains: chains, Provides: "the limits on who reaches the tunnel and the pods"}
}

// ToTunnel matches the packets that a tunnel on port would take.
func ToTunnel(port uint16) nft.Phrase {
	const vniOffset = 8 + 4 // after the UDP header and VXLAN's flags
	return slices.Concat(nft.Protocol(unix.IPPROTO_UDP), nft.Dport.Compare(nft.Is, nft.Port(port)...),
		nft.Payload(expr.PayloadBaseTransportHeader, vniOffset, 3).Compare(nft.Is, 0, VNI>>8, VNI&0xff))
}

func (c Config) input() (rules []nft.Rule) {
	for _, bridge := range c.Bridges {
		rules = append(rules, nft.NewRule("no tunnel for pods", nft.From(nft.Is, bridge), ToTunnel(c.Port), nft.Drop()))
	}
	for _, f := range nft.Families {
		rules = append(rules, nft.NewRule("the tunnel is for nodes", f.Only(), ToTunnel(c.Port), nft.NotIn(nodeSet(f), f.Src()), nft.Drop()))
	}
	return rules
}

// relayed drops what, once masqueraded, would reach another node under this node's address.
func (c Config) relayed() (rules []nft.Rule) {
	const echoHeader = 8
	notice := nft.Payload(expr.PayloadBaseTransportHeader, echoHeader, uint32(len(NoticeMagic))).Compare(nft.Is, []byte(NoticeMagic)...)
	for _, f := range nft.Families {
		toNode := slices.Concat(f.Only(), ToTunnel(c.Port), nft.NotIn(podSet(f), f.Dst()))
		for _, bridge := range c.Bridges {
			rules = append(rules, nft.NewRule("no pod's packet to a tunnel", nft.From(nft.Is, bridge), toNode, nft.Drop()))
		}
		icmp := nft.Protocol(unix.IPPROTO_ICMP)
		if f.IPv6 {
			icmp = nft.Protocol(unix.IPPROTO_ICMPV6)
		}
		rules = append(rules,
			nft.NewRule("no Service's packet to a tunnel", nft.CtDNAT(), toNode, nft.Drop()),
			nft.NewRule("notices are from nodes", f.Only(), nft.NotIn(nodeSet(f), f.Src()), icmp, notice, nft.Drop()))
	}
	return rules
}

func (c Config) ingress() (rules []nft.Rule) {
	for _, bridge := range c.Bridges {
		for _, f := range nft.Families {
			rules = append(rules, nft.NewRule("pod addresses are for nodes, pods and --ingress-cidr",
				nft.To(nft.Is, bridge), nft.From(nft.IsNot, bridge), f.Only(), nft.NotIn(admittedSet(f), f.Src()), nft.Drop()))
		}
	}
	return rules
}

// clampMSS keeps TCP's packets within room, where the tunnel must fragment larger ones.
func clampMSS(room int) (rules []nft.Rule) {
	const syn, maxseg = 0x02, 2
	tcpFlags := nft.Payload(expr.PayloadBaseTransportHeader, 13, 1)
	for _, f := range nft.Families {
		headers := 20 + 20
		if f.IPv6 {
			headers = 40 + 20
		}
		rules = append(rules, nft.NewRule("segments that fit the tunnel", nft.To(nft.Is, Device), f.Only(),
			nft.Protocol(unix.IPPROTO_TCP), tcpFlags.Masked([]byte{syn}, nft.IsNot, 0), nft.Phrase{
				&expr.Immediate{Register: 1, Data: nft.Port(uint16(room - headers))},
				&expr.Exthdr{Op: expr.ExthdrOpTcpopt, Type: maxseg, Offset: 2, Len: 2, SourceRegister: 1},
			}))
	}
	return rules
}
