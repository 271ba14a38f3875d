package policy

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"go4.org/netipx"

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
}

// Compile indexes policies, which must not change afterwards.
func Compile(policies []Policy) *Program {
	p := &Program{policies: policies, byName: map[string]*Policy{}, groups: map[string]bool{}, namedPorts: map[Port]bool{}}
	for i := range policies {
		p.byName[policies[i].Name] = &policies[i]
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

func allowChain(d Direction, policy string) string {
	return "allow_" + d.String() + "_" + identifier(policy)
}

// peerAddress is the field that holds the address of the other end.
func peerAddress(f nft.Family, d Direction) nft.Field {
	if d == Ingress {
		return f.Src()
	}
	return f.Dst()
}

// toHost tells the input hook, which has no output device, from the forward
// hook. Unlike a list of addresses, it covers broadcast and anycast.
func toHost(op expr.CmpOp) nft.Phrase {
	return nft.Meta(expr.MetaKeyOIF, 4).Compare(op, nft.Word(0)...)
}

// addPolicy adds a chain for each direction that policy limits. It accepts what
// the policy allows, and returns the rest.
func (t *builder) addPolicy(policy Policy) {
	for _, d := range Directions {
		if !policy.Limits[d] || len(policy.Rules[d]) == 0 {
			continue
		}
		chain := nft.Chain{Name: allowChain(d, policy.Name)}
		for i, rule := range policy.Rules[d] {
			if name := portsChain(rule.Ports); name != "" {
				t.addChain(nft.Chain{Name: name, Rules: portRules(rule.Ports)})
			}
			allow := allowPorts(rule.Ports)
			for _, peer := range t.peers(rule.Peers, d) {
				chain.Rules = append(chain.Rules, nft.NewRule(fmt.Sprintf("%s rule %d", d, i+1), peer, allow))
			}
		}
		t.addChain(chain)
	}
}

// peers returns phrases of which one matches for each of peers. SameNamespace
// depends on the workload, and so is left to its chain.
func (t *builder) peers(peers []Peer, d Direction) []nft.Phrase {
	if len(peers) == 0 {
		return []nft.Phrase{nil}
	}
	// What the host sends never meets a policy, so only egress can be the host's.
	var notHost nft.Phrase
	if d == Egress {
		notHost = toHost(nft.IsNot)
	}
	var phrases []nft.Phrase
	var blocks, hostBlocks netipx.IPSetBuilder
	for _, peer := range peers {
		switch {
		case peer.Kind == Block:
			blocks.AddSet(peer.Addrs())
		case peer.Kind == Host && d == Egress && peer.CIDR.IsValid():
			hostBlocks.AddSet(peer.Addrs())
		case peer.Kind == Host && d == Egress:
			phrases = append(phrases, toHost(nft.Is))
		case peer.Kind == Group:
			for _, f := range nft.Families {
				set := t.set(groupSet(f, peer.Group))
				phrases = append(phrases, slices.Concat(f.Only(), nft.In(set.Name, peerAddress(f, d))))
			}
		case peer.Kind == Outside:
			for _, f := range nft.Families {
				phrases = append(phrases, slices.Concat(notHost, f.Only(), nft.NotIn(workloadsSet(f).Name, peerAddress(f, d))))
			}
		}
	}
	return slices.Concat(phrases, t.blocks(notHost, &blocks, d), t.blocks(toHost(nft.Is), &hostBlocks, d))
}

// blocks returns a phrase for each family among blocks.
func (t *builder) blocks(condition nft.Phrase, blocks *netipx.IPSetBuilder, d Direction) []nft.Phrase {
	addrs, _ := blocks.IPSet() // whole sets cannot be invalid
	var phrases []nft.Phrase
	for _, f := range nft.Families {
		set := f.AddrSet("", addrs)
		if len(set.Elements) == 0 {
			continue
		}
		// Named by its content, a set is shared by equal lists and never edited.
		var content strings.Builder
		for _, e := range set.Elements {
			content.WriteString(e.Key + e.End)
		}
		set.Name = "cidr" + f.Suffix() + "_" + digest(content.String())
		t.set(set)
		phrases = append(phrases, slices.Concat(condition, f.Only(), nft.In(set.Name, peerAddress(f, d))))
	}
	return phrases
}

// portsChain names the chain that accepts ports, or is empty if one rule can.
// With it, the rules grow with the peers plus the ports, not with their product.
func portsChain(ports []Port) string {
	if len(ports) == 0 || len(ports) == 1 && ports[0].Name == "" {
		return ""
	}
	var content strings.Builder
	for _, port := range ports {
		fmt.Fprintf(&content, "%d %d %d %q", port.Protocol, port.First, port.Last, port.Name)
	}
	return "ports_" + digest(content.String())
}

// allowPorts ends a rule whose peer has matched.
func allowPorts(ports []Port) nft.Phrase {
	if chain := portsChain(ports); chain != "" {
		return nft.Jump(chain)
	}
	if len(ports) == 0 {
		return nft.Accept()
	}
	return portRules(ports)[0].Words
}

func portRules(ports []Port) []nft.Rule {
	var rules []nft.Rule
	for _, port := range ports {
		protocol := nft.Protocol(uint8(port.Protocol))
		switch {
		case port.Name != "":
			for _, f := range nft.Families {
				rules = append(rules, nft.NewRule("a named port", f.Only(), protocol, nft.In(namedPortSet(f, port).Name, f.Dst(), nft.Dport), nft.Accept()))
			}
		case port.First == 0:
			rules = append(rules, nft.NewRule("every port", protocol, nft.Accept()))
		case port.Last <= port.First:
			rules = append(rules, nft.NewRule("a port", protocol, nft.Dport.Compare(nft.Is, nft.Port(port.First)...), nft.Accept()))
		default:
			rules = append(rules, nft.NewRule("a range of ports", protocol, nft.Dport.Between(nft.Port(port.First), nft.Port(port.Last)), nft.Accept()))
		}
	}
	return rules
}
