package nat

import (
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// NamesTable steers the lookups that containers send to kernel.NameServer: to the
// agent while that shows signs of life, and otherwise to one of the host's resolvers.
var NamesTable = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway_names"}

const (
	// NamesLabel is the conntrack label of a steered flow. Policies leave those to NamesTable.
	NamesLabel = 112

	// NamesLease is how long lookups wait for an agent after its last heartbeat.
	NamesLease = 15 * time.Second
	// Each container may send so many packets a second, and so many more at once.
	lookupRate, lookupBurst = 2000, 1000
)

// Names describes NamesTable, which serves one family.
type Names struct {
	Bridge string
	// Agent is the gateway's address.
	Agent netip.Addr
	// Fallback is a resolver of Agent's family. With none, lookups stay with the agent.
	Fallback netip.Addr
	// Off says that no agent will answer.
	Off bool
	// LogRefused and LogAudited end the rules that take the agent's notice of a lookup.
	LogRefused, LogAudited nft.Phrase
}

// Asker is one attachment's share of NamesTable.
type Asker struct {
	Owner string
	// Addrs are those that may ask for the cluster's names, and Forwarded says that they may ask for others too.
	// Audited says that it could not if its audited policies were enforced.
	Addrs              []netip.Addr
	Forwarded, Audited bool
	// Resolver has the ports by which it is itself the fallback.
	Resolver []Binding
}

var dnsProtocols = []config.Protocol{config.UDP, config.TCP}

func askersSet(f family) string    { return "containers" + f.Suffix() }
func forwardedSet(f family) string { return "forwarded" + f.Suffix() }
func auditedSet(f family) string   { return "audited" + f.Suffix() }

func resolverMap(f family, p config.Protocol) string { return p.String() + "_resolver" + f.Suffix() }

// aliveSet holds the family while the agent's heartbeats last. They are packets, since
// a transaction each time would have every ADD look for another program's changes.
const aliveSet = "alive"

var nfproto = nft.Meta(expr.MetaKeyNFPROTO, 1)

// Part returns what some attachments add to the table. Of two with one key, the later has it.
func (n Names) Part(askers ...Asker) nft.Table {
	f := familyOf(n.Agent)
	endpoint := nft.Type{f.AddrType, nftables.TypeInetService}
	table := nft.Table{ID: NamesTable}
	for _, name := range []string{askersSet(f), forwardedSet(f), auditedSet(f)} {
		table.Sets = append(table.Sets, nft.Set{Name: name, Key: nft.Type{f.AddrType}})
	}
	for _, p := range dnsProtocols {
		table.Sets = append(table.Sets, nft.Set{Name: resolverMap(f, p), Key: endpoint, Data: endpoint})
	}
	taken := map[[2]string]bool{}
	add := func(set string, e nft.Element) {
		if at := slices.IndexFunc(table.Sets, func(s nft.Set) bool { return s.Name == set }); at >= 0 && !taken[[2]string{set, e.Key}] {
			table.Sets[at].Elements, taken[[2]string{set, e.Key}] = append(table.Sets[at].Elements, e), true
		}
	}
	for _, a := range slices.Backward(askers) {
		for _, addr := range a.Addrs {
			e := nft.Element{Key: string(addr.AsSlice()), Comment: a.Owner}
			if add(askersSet(familyOf(addr)), e); a.Forwarded {
				add(forwardedSet(familyOf(addr)), e)
			}
			if a.Audited {
				add(auditedSet(familyOf(addr)), e)
			}
		}
		for _, b := range a.Resolver {
			asked := netip.AddrPortFrom(kernel.NameServer(f.IPv6), kernel.DNSPort)
			add(resolverMap(familyOf(b.Target.Addr()), b.Protocol), nft.Element{Key: endpointKey(asked), Value: endpointKey(b.Target), Comment: a.Owner})
		}
	}
	return table
}

// Describe returns the table. whole says that there are no more askers, bar the owners that are spared.
func (n Names) Describe(askers []Asker, whole bool, spared []string) nft.Table {
	f, table := familyOf(n.Agent), n.Part(askers...)
	table.Provides, table.Spared.Owners = "the name server of the cluster's jobs", spared
	for i := range table.Sets {
		table.Sets[i].Declared = whole
	}
	rates := nft.Set{Name: "rates" + f.Suffix(), Key: nft.Type{f.AddrType}, Dynamic: true, Expires: true, Size: 65535}
	table.Sets = append(table.Sets, rates, nft.Set{Name: aliveSet, Key: nft.Type{nftables.TypeNFProto}, Dynamic: true, Expires: true, Size: 8})

	toServer := slices.Concat(nft.From(is, n.Bridge), f.Only(), f.Dst().Compare(is, kernel.NameServer(f.IPv6).AsSlice()...))
	steered, alive := nft.CtLabel(NamesLabel), nft.In(aliveSet, nfproto)
	// A flow outlasts the policy that it began under.
	revoked := nft.NewRule("no longer allowed other names", steered, nft.Ct(expr.CtKeyDIRECTION, 1).Compare(is, 0),
		f.Only(), nft.NotIn(forwardedSet(f), f.Src()), nft.Drop())
	input := []nft.Rule{nft.NewRule("the agent's heartbeat", nft.From(is, "lo"), nft.Protocol(unix.IPPROTO_UDP),
		nft.Sport.Compare(is, nft.Port(kernel.NamesPort)...), toPort(kernel.NamesPort), nft.Update(aliveSet, nfproto, NamesLease), nft.Drop())}
	var prerouting []nft.Rule
	for _, p := range dnsProtocols {
		toAgent := slices.Concat(f.Only(), f.Dst().Compare(is, n.Agent.AsSlice()...), nft.Protocol(uint8(p)), toPort(kernel.NamesPort))
		input = append(input, nft.NewRule("a lookup", toAgent, steered, nft.Accept()), nft.NewRule("anyone else", toAgent, nft.Drop()))
		prerouting = append(prerouting, n.steer(p, slices.Concat(toServer, nft.Protocol(uint8(p)), toPort(kernel.DNSPort)))...)
	}
	const flagsOffset, reset = 13, 4
	table.Chains = []nft.Chain{
		{Name: "guard", Type: "filter", Hook: unix.NF_INET_PRE_ROUTING, Priority: -290, Rules: []nft.Rule{
			nft.NewRule("not a container", toServer, nft.NotIn(askersSet(f), f.Src()), nft.Drop()),
			nft.NewRule("a flood", toServer, nft.Update(rates.Name, f.Src(), time.Minute,
				&expr.Limit{Type: expr.LimitTypePkts, Rate: lookupRate, Unit: expr.LimitTimeSecond, Burst: lookupBurst, Over: true}), nft.Counter(), nft.Drop()),
		}},
		{Name: "prerouting", Type: "nat", Hook: unix.NF_INET_PRE_ROUTING, Priority: -110, Rules: prerouting},
		{Name: "input", Type: "filter", Hook: unix.NF_INET_LOCAL_IN, Priority: -20, Rules: append(input, revoked)},
		{Name: "forward", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: -20, Rules: []nft.Rule{revoked, nft.NewRule("no lookup", toServer, nft.Drop())}},
		// A refusal would fail a lookup that the agent's next run can answer.
		{Name: "output", Type: "filter", Hook: unix.NF_INET_LOCAL_OUT, Priority: -20, Rules: []nft.Rule{
			nft.NewRule("wait for the agent", steered, alive, nft.CtState(expr.CtStateBitRELATED), nft.Drop()),
			nft.NewRule("wait for the agent", steered, alive, nft.Protocol(unix.IPPROTO_TCP),
				nft.Payload(expr.PayloadBaseTransportHeader, flagsOffset, 1).Masked([]byte{reset}, isNot, 0), nft.Drop()),
		}},
		{Name: "postrouting", Type: "nat", Hook: unix.NF_INET_POST_ROUTING, Priority: 100, Rules: []nft.Rule{
			nft.NewRule("the fallback sees the host", steered, nft.Masquerade()),
		}},
	}
	n.addNotices(&table)
	return table
}

// addNotices logs the lookups that policy refuses or audits. Only the agent can tell that one is
// for a name outside the cluster. It then sends the container an empty datagram, from and to kernel.NamesPort.
func (n Names) addNotices(table *nft.Table) {
	const refusedChain, auditedChain, lengthOffset, udpHeader = "refused", "audited", 4, 8
	f := familyOf(n.Agent)
	reported := nft.Set{Name: "reported" + f.Suffix(), Key: nft.Type{f.AddrType}, Dynamic: true, Expires: true, Size: 65535}
	// One container's notices are all alike, so none is missed.
	once := nft.Update(reported.Name, f.Dst(), time.Minute, &expr.Limit{Type: expr.LimitTypePkts, Rate: 1, Unit: expr.LimitTimeSecond, Burst: 1})
	notice := slices.Concat(f.Only(), f.Src().Compare(is, n.Agent.AsSlice()...), nft.Protocol(unix.IPPROTO_UDP),
		nft.Sport.Compare(is, nft.Port(kernel.NamesPort)...), toPort(kernel.NamesPort),
		nft.Payload(expr.PayloadBaseTransportHeader, lengthOffset, 2).Compare(is, 0, udpHeader))
	table.Sets = append(table.Sets, reported)
	table.Chains = append(table.Chains,
		nft.Chain{Name: refusedChain, Optional: true, Rules: []nft.Rule{nft.NewRule("for gangway drops", n.LogRefused)}},
		nft.Chain{Name: auditedChain, Optional: true, Rules: []nft.Rule{nft.NewRule("for gangway drops", n.LogAudited)}},
		nft.Chain{Name: "notices", Type: "filter", Hook: unix.NF_INET_LOCAL_OUT, Priority: -290, Rules: []nft.Rule{
			nft.NewRule("a refused lookup", notice, nft.NotIn(forwardedSet(f), f.Dst()), once, nft.Jump(refusedChain)),
			nft.NewRule("an audited lookup", notice, nft.In(auditedSet(f), f.Dst()), once, nft.Jump(auditedChain)),
			nft.NewRule("not for the container", notice, nft.Drop()),
		}})
}

func toPort(port uint16) nft.Phrase { return nft.Dport.Compare(is, nft.Port(port)...) }

// steer returns the rules for the lookups of one protocol.
func (n Names) steer(p config.Protocol, lookup nft.Phrase) []nft.Rule {
	f := familyOf(n.Agent)
	rules := []nft.Rule{nft.NewRule("a lookup", lookup, nft.SetCtLabel(NamesLabel))}
	away := slices.Concat(lookup, nft.In(forwardedSet(f), f.Src()))
	if !n.Off {
		away = append(away, nft.NotIn(aliveSet, nfproto)...)
	}
	if n.Fallback.IsValid() {
		rules = append(rules,
			nft.NewRule("no agent: a job is the resolver", away, f.DNATByMap(resolverMap(f, p), f.Dst(), nft.Dport)),
			nft.NewRule("no agent: the host's resolver", away, nft.DNAT(netip.AddrPortFrom(n.Fallback, kernel.DNSPort))))
	}
	return append(rules, nft.NewRule("to the agent", lookup, nft.DNAT(netip.AddrPortFrom(n.Agent, kernel.NamesPort))))
}

func (t *Tables) holds(set string, key []byte) (bool, error) {
	found, err := t.Find(NamesTable, set, []string{string(key)})
	return len(found) > 0, err
}

// MayAsk reports whether addr is a container that may ask for the cluster's names.
func (t *Tables) MayAsk(addr netip.Addr) (bool, error) {
	return t.holds(askersSet(familyOf(addr)), addr.AsSlice())
}

// MayForward reports whether addr is a container that may ask for any name.
func (t *Tables) MayForward(addr netip.Addr) (bool, error) {
	return t.holds(forwardedSet(familyOf(addr)), addr.AsSlice())
}

// SteersTo reports whether new lookups go to the agent at an address.
func (t *Tables) SteersTo(agent netip.Addr) (bool, error) {
	return t.holds(aliveSet, []byte{familyOf(agent).Proto})
}

// ForgetFallback ends the UDP flows that miss the agent. A program that keeps its socket would never come back.
func (t *Tables) ForgetFallback(agent netip.Addr) error {
	server := netip.AddrPortFrom(kernel.NameServer(agent.Is6()), kernel.DNSPort)
	return t.forget(config.UDP, []family{familyOf(agent)}, nil, func(f flow) bool {
		return f.to == server && f.target != netip.AddrPortFrom(agent, kernel.NamesPort)
	})
}
