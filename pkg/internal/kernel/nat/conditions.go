package nat

import (
	"net/netip"
	"strings"

	"github.com/google/nftables"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// All networks share the port maps, and a rule cannot ask where a port leads
// without sending the packet there. So a network with conditions repeats the keys
// of its ports in sets of its own, which send packets through its conditions first.

func (f family) conditionsIn(n *config.Network) *config.Conditions {
	if f.IPv6 {
		return &n.Publish.ConditionsV6
	}
	return &n.Publish.ConditionsV4
}

func (f family) sourceList() list {
	return list{"port_sources", []family{f}, func(n *config.Network) *[]netip.Prefix { return &f.conditionsIn(n).Source.CIDRs }}
}

func (f family) destinationList() list {
	return list{"port_destinations", []family{f}, func(n *config.Network) *[]netip.Prefix { return &f.conditionsIn(n).Destination.CIDRs }}
}

const conditionalKind = "conditional_"

// conditionalSet names the set of n's keys in a port map.
func conditionalSet(n config.Network, portMap string) string {
	return nameFor(n, conditionalKind+portMap)
}

func conditionChain(n *kernel.Network, f family) string {
	return nameFor(n.Network, "conditions"+f.Suffix())
}

// conditionChains returns the chains that end the search for a port, with an
// accept, for a packet that fails one of n's conditions.
func conditionChains(n *kernel.Network) []nft.Chain {
	var chains []nft.Chain
	for _, f := range families {
		c := n.Publish.Conditions(f.IPv6)
		if !c.Any() {
			continue
		}
		chain := nft.Chain{Name: conditionChain(n, f), Network: n.Name}
		address := func(purpose string, l list, field nft.Field, not bool) {
			fails := nft.NotIn(l.setName(n, f), field)
			if not {
				fails = nft.In(l.setName(n, f), field)
			}
			if l.has(n, f) {
				chain.Rules = append(chain.Rules, of(n, purpose, f.Only(), fails, nft.Accept()))
			}
		}
		address("no port for this source", f.sourceList(), f.Src(), c.Source.Not)
		address("no port on this address", f.destinationList(), f.Dst(), c.Destination.Not)
		if c.Link != "" {
			chain.Rules = append(chain.Rules, of(n, "no port on this link", failsLink(c), nft.Accept()))
		}
		chains = append(chains, chain)
	}
	return chains
}

func failsLink(c config.Conditions) nft.Phrase {
	op := isNot
	if c.NotLink {
		op = is
	}
	if prefix, wild := strings.CutSuffix(c.Link, "+"); wild {
		return nft.FromAny(op, prefix)
	}
	return nft.From(op, c.Link)
}

// toConditions returns the rules that come before the lookup in one port map.
func toConditions(networks []*kernel.Network, f family, withAddress bool) []nft.Rule {
	key := []nft.Field{nft.L4Proto, nft.Dport}
	if withAddress {
		key = []nft.Field{f.Dst(), nft.L4Proto, nft.Dport}
	}
	var rules []nft.Rule
	for _, n := range networks {
		if n.Publish.Conditions(f.IPv6).Any() {
			portMap := f.portMap(withAddress)
			rules = append(rules, of(n, "conditions on "+portMap, f.Only(), nft.In(conditionalSet(n.Network, portMap), key...), nft.Jump(conditionChain(n, f))))
		}
	}
	return rules
}

func conditionalSets(n *kernel.Network) []nft.Set {
	var sets []nft.Set
	add := func(portMap string, key ...nftables.SetDatatype) {
		sets = append(sets, nft.Set{Name: conditionalSet(n.Network, portMap), Network: n.Name, Key: key, Owned: true})
	}
	for _, f := range families {
		if n.Publish.Conditions(f.IPv6).Any() {
			add(f.portMap(false), nftables.TypeInetProto, nftables.TypeInetService)
			add(f.portMap(true), f.AddrType, nftables.TypeInetProto, nftables.TypeInetService)
		}
	}
	return sets
}

// ConditionElements returns an element for each of ports that is under n's conditions.
func ConditionElements(ports []Element, n config.Network) []Element {
	var elements []Element
	for _, e := range ports {
		if b, _ := e.Binding(); n.Publish.Conditions(b.Target.Addr().Is6()).Any() {
			elements = append(elements, Element{Slot: Slot{conditionalSet(n, e.set), e.key}, Owner: e.Owner})
		}
	}
	return elements
}

// HasConditions reports whether the kernel has n's ports of one family under conditions.
func (t *Tables) HasConditions(n config.Network, ipv6 bool) (bool, error) {
	return t.reader.HasSet(Inet, conditionalSet(n, map[bool]family{false: ip4, true: ip6}[ipv6].portMap(false)))
}
