package nat

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// All networks share the port maps, and a rule cannot ask where a port leads
// without sending the packet there. So a network with conditions repeats the keys
// of its ports in sets of its own, which send packets through its conditions first.

func hasConditions(n *store.Network) bool {
	return n.Publish.ConditionsV4.Any() || n.Publish.ConditionsV6.Any()
}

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

// AboutConditions reports whether a message about elements concerns a conditional
// set. Verify checks those with the rules, though each element has an owner.
func AboutConditions(message []byte) bool {
	set, _ := nft.ParseElements(message)
	return strings.HasPrefix(set, conditionalKind)
}

// conditionalSet names the set of n's keys in a port map.
func conditionalSet(n *store.Network, portMap string) string {
	return nameFor(n.Network, conditionalKind+portMap)
}

func conditionChain(n *store.Network, f family) string {
	return nameFor(n.Network, "conditions"+f.Suffix())
}

// conditionChains returns the chains that end the search for a port, with an
// accept, for a packet that fails one of n's conditions.
func conditionChains(n *store.Network) []nft.Chain {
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
func toConditions(networks []*store.Network, f family, withAddress bool) []nft.Rule {
	key := []nft.Field{nft.L4Proto, nft.Dport}
	if withAddress {
		key = []nft.Field{f.Dst(), nft.L4Proto, nft.Dport}
	}
	var rules []nft.Rule
	for _, n := range networks {
		if n.Publish.Conditions(f.IPv6).Any() {
			portMap := f.portMap(withAddress)
			rules = append(rules, of(n, "conditions on "+portMap, f.Only(), nft.In(conditionalSet(n, portMap), key...), nft.Jump(conditionChain(n, f))))
		}
	}
	return rules
}

func conditionalSets(n *store.Network, networks []*store.Network, ports map[Slot]Element) []nft.Set {
	if !hasConditions(n) {
		return nil
	}
	keys := map[string][]nft.Element{}
	for _, e := range conditionals(slices.Collect(maps.Values(ports)), networks) {
		keys[e.set] = append(keys[e.set], e.described())
	}
	var sets []nft.Set
	add := func(portMap string, key ...nftables.SetDatatype) {
		name := conditionalSet(n, portMap)
		sets = append(sets, nft.Set{Name: name, Network: n.Name, Key: key, Declared: true, Elements: keys[name]})
	}
	for _, f := range families {
		if n.Publish.Conditions(f.IPv6).Any() {
			add(f.portMap(false), nftables.TypeInetProto, nftables.TypeInetService)
			add(f.portMap(true), f.AddrType, nftables.TypeInetProto, nftables.TypeInetService)
		}
	}
	return sets
}

// conditionals returns an element for each of ports that is under conditions.
func conditionals(ports []Element, networks []*store.Network) []Element {
	var elements []Element
	for _, e := range ports {
		b, ok := e.Binding()
		if !ok {
			continue
		}
		if n := networkOf(b.Target.Addr(), networks); n != nil && n.Publish.Conditions(b.Target.Addr().Is6()).Any() {
			elements = append(elements, Element{Slot: Slot{conditionalSet(n, e.set), e.key}, Owner: e.Owner})
		}
	}
	return elements
}

// networkOf returns the network with ports that addr is on, or nil. Networks can
// share a subnet, and then their ranges decide. If those do not, conditions apply.
func networkOf(addr netip.Addr, networks []*store.Network) *store.Network {
	var found *store.Network
	for _, n := range networks {
		switch {
		case !n.Parts.Has(config.PartPorts) || !within(n.Prefixes(addr.Is6()), addr):
		case slices.ContainsFunc(n.Ranges, func(r config.Range) bool { return r.Contains(addr) }):
			return n
		case found == nil || hasConditions(n):
			found = n
		}
	}
	return found
}

// withConditionals adds to a change of ports the same change to the conditional sets.
func (t *Tables) withConditionals(remove, add []Element, networks []*store.Network) (removed, added []Element, err error) {
	if !slices.ContainsFunc(networks, hasConditions) {
		return remove, add, nil
	}
	held, err := t.Holders(conditionals(remove, networks))
	return slices.AppendSeq(slices.Clone(remove), maps.Values(held)), slices.Concat(add, conditionals(add, networks)), err
}
