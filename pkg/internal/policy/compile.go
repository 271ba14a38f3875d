package policy

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"go4.org/netipx"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// Program is a list of policies, indexed so that one workload's share of the
// rules can be found without compiling the rest.
type Program struct {
	policies []Policy
	byName   map[string]*Policy
	// groups and namedPorts hold those that some rule mentions.
	groups     map[string]bool
	namedPorts map[Port]bool
	// namespaces says that some rule mentions SameNamespace.
	namespaces bool
	// audits says that some policy is audited.
	audits bool
}

// Compile indexes policies, which must not change afterwards.
func Compile(policies []Policy) *Program {
	p := &Program{policies: policies, byName: map[string]*Policy{}, groups: map[string]bool{}, namedPorts: map[Port]bool{}}
	for i := range policies {
		p.byName[policies[i].Name] = &policies[i]
		p.audits = p.audits || policies[i].Audited()
		for _, rules := range policies[i].Rules {
			for _, rule := range rules {
				p.index(rule)
			}
		}
	}
	return p
}

func (p *Program) index(rule Rule) {
	for _, peer := range rule.Peers {
		if peer.Kind == Group {
			p.groups[peer.Group] = true
		}
		p.namespaces = p.namespaces || peer.Kind == SameNamespace
	}
	for _, port := range rule.Ports {
		if port.Name != "" {
			p.namedPorts[port.byName()] = true
		}
	}
}

// Limiting returns those of the named policies that limit direction d.
func (p *Program) Limiting(names []string, d Direction) []*Policy {
	var limiting []*Policy
	for _, name := range slices.Sorted(slices.Values(names)) {
		if policy := p.byName[name]; policy != nil && policy.Limits[d] {
			limiting = append(limiting, policy)
		}
	}
	return limiting
}

func (port Port) byName() Port { return Port{Protocol: port.Protocol, Name: port.Name} }

// identifier turns users' text into part of the name of a set or a chain, which
// nft lists without quotes. Different texts give different results, and the hash
// is too long for one tenant to find a text that passes for another's.
func identifier(text string) string {
	const longest = 32
	readable := strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, text[:min(len(text), longest)])
	if readable == text && !strings.Contains(text, "_") {
		return text
	}
	return readable + "_" + digest(text)
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%x", sum[:10])
}

func allowChain(v view, policy string) string {
	return v.name("allow_" + v.String() + "_" + identifier(policy))
}

// addPolicy adds the chains of each direction that policy limits. They accept what
// the policy allows, and return the rest.
func (t *builder) addPolicy(policy Policy) {
	for _, d := range Directions {
		if !policy.Limits[d] && !policy.Audits[d] || len(policy.Rules[d]) == 0 {
			continue
		}
		for _, v := range viewsOf(d) {
			t.addChain(nft.Chain{Name: allowChain(v, policy.Name), Rules: append(t.masqueradedRules(v, policy.masqueraded), t.allowRules(v, policy.Rules[d])...)})
		}
	}
}

func (t *builder) allowRules(v view, rules []Rule) (allowing []nft.Rule) {
	for i, rule := range rules {
		if name := portsChain(v, rule.Ports); name != "" && !t.chains[name] {
			t.addChain(nft.Chain{Name: name, Rules: t.portRules(v, rule.Ports)})
		}
		allow := t.allowPorts(v, rule.Ports)
		for _, peer := range t.peers(rule.Peers, v) {
			allowing = append(allowing, nft.NewRule(fmt.Sprintf("%s rule %d", v, i+1), peer, allow))
		}
	}
	return allowing
}

// peers returns phrases of which one matches for each of peers. SameNamespace
// depends on the workload, and so is left to its chain.
func (t *builder) peers(peers []Peer, v view) []nft.Phrase {
	if len(peers) == 0 {
		return []nft.Phrase{nil}
	}
	// What the host sends never meets a policy, so only egress can be the host's.
	var notHost nft.Phrase
	if v.Direction == Egress {
		notHost = v.hostServes(nft.IsNot)
	}
	var phrases []nft.Phrase
	var blocks, hostBlocks netipx.IPSetBuilder
	for _, peer := range peers {
		switch {
		case peer.Kind == Block:
			blocks.AddSet(peer.Addrs())
		case peer.Kind == Host && v.Direction == Egress && peer.CIDR.IsValid():
			hostBlocks.AddSet(peer.Addrs())
		case peer.Kind == Host && v.Direction == Egress:
			phrases = append(phrases, v.hostServes(nft.Is))
		case peer.Kind == Group:
			for _, f := range nft.Families {
				set := t.set(groupSet(f, peer.Group))
				phrases = append(phrases, slices.Concat(f.Only(), nft.In(set.Name, v.peer(f))))
			}
		case peer.Kind == Outside:
			for _, f := range nft.Families {
				outside := slices.Concat(notHost, f.Only(), nft.NotIn(workloadsSet(f).Name, v.peer(f)))
				if except := t.cidrSet(f, ipconv.Set(peer.Except)); except != "" {
					outside = append(outside, nft.NotIn(except, v.peer(f))...)
				}
				phrases = append(phrases, outside)
			}
		}
	}
	return slices.Concat(phrases, t.blocks(notHost, &blocks, v), t.blocks(v.hostServes(nft.Is), &hostBlocks, v))
}

// blocks returns a phrase for each family among blocks.
func (t *builder) blocks(condition nft.Phrase, blocks *netipx.IPSetBuilder, v view) []nft.Phrase {
	addrs, _ := blocks.IPSet() // whole sets cannot be invalid
	var phrases []nft.Phrase
	for _, f := range nft.Families {
		if set := t.cidrSet(f, addrs); set != "" {
			phrases = append(phrases, slices.Concat(condition, f.Only(), nft.In(set, v.peer(f))))
		}
	}
	return phrases
}

// cidrSet adds the set of one family's addrs, if there are any, and returns its name.
// Named by its content, a set is shared by equal lists and never edited.
func (t *builder) cidrSet(f nft.Family, addrs *netipx.IPSet) string {
	set := f.AddrSet("", addrs)
	if len(set.Elements) == 0 {
		return ""
	}
	var content strings.Builder
	for _, e := range set.Elements {
		content.WriteString(e.Key + e.End)
	}
	set.Name = "cidr" + f.Suffix() + "_" + digest(content.String())
	return t.set(set).Name
}

// portsChain names the chain that accepts ports, or is empty if one rule can.
// With it, the rules grow with the peers plus the ports, not with their product.
func portsChain(v view, ports []Port) string {
	if len(ports) == 0 || len(ports) == 1 && ports[0].Name == "" {
		return ""
	}
	var content strings.Builder
	for _, port := range ports {
		fmt.Fprintf(&content, "%d %d %d %q", port.Protocol, port.First, port.Last, port.Name)
	}
	return v.name("ports_" + v.String() + "_" + digest(content.String()))
}

// allowPorts ends a rule whose peer has matched.
func (t *builder) allowPorts(v view, ports []Port) nft.Phrase {
	if chain := portsChain(v, ports); chain != "" {
		return nft.Jump(chain)
	}
	if len(ports) == 0 {
		return t.allow(v)
	}
	return t.portRules(v, ports)[0].Words
}

func (t *builder) portRules(v view, ports []Port) []nft.Rule {
	var rules []nft.Rule
	for _, port := range ports {
		protocol := nft.Protocol(uint8(port.Protocol))
		switch {
		case port.Name != "":
			for _, f := range nft.Families {
				rules = append(rules, nft.NewRule("a named port", f.Only(), protocol, nft.In(namedPortSet(f, port).Name, v.server(f), v.port()), t.allow(v)))
			}
		case port.First == 0:
			rules = append(rules, nft.NewRule("every port", protocol, t.allow(v)))
		case port.Last <= port.First:
			rules = append(rules, nft.NewRule("a port", protocol, v.port().Compare(nft.Is, nft.Port(port.First)...), t.allow(v)))
		default:
			rules = append(rules, nft.NewRule("a range of ports", protocol, v.port().Between(nft.Port(port.First), nft.Port(port.Last)), t.allow(v)))
		}
	}
	return rules
}
