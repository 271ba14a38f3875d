package firewall

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// The rules of a network whose settings are lost stay as they are. Their comments
// repeat their matches, so they can be written again along with the others.

// HasRules reports whether iptables has any rule of the named network.
func HasRules(reader ruleset.Reader, network string) bool {
	return slices.ContainsFunc(iptables.Tables(reader, "filter"), func(table *iptables.Table) bool {
		found, _ := newFilter(table, Thorough).rulesOf(network)
		return len(found) > 0
	})
}

// lostRules returns the rules of each of networks that has lost its settings, by its name.
func (f filter) lostRules(networks []*kernel.Network) (lost map[string]rules, err error) {
	lost = map[string]rules{}
	for _, n := range networks {
		if !n.Lost.Has(config.PartFirewall) {
			continue
		}
		if lost[n.Name], err = f.rulesOf(n.Name); err != nil {
			return nil, err
		}
		for chain, kept := range lost[n.Name] {
			lost[n.Name][chain] = slices.DeleteFunc(kept, func(r rule) bool { return forEndedContainer(n, r) })
		}
	}
	return lost, nil
}

// forEndedContainer reports whether r opens the firewall for an address that n no longer has open.
func forEndedContainer(n *kernel.Network, r rule) (ended bool) {
	for _, word := range r.match {
		prefix, err := netip.ParsePrefix(word)
		if err != nil || !prefix.IsSingleIP() || !n.ByAddress() {
			continue
		}
		if slices.Contains(n.Opened, prefix.Addr()) {
			return false
		}
		ended = ended || kernel.InSubnets(n.Subnets, prefix.Addr())
	}
	return ended
}

func (f filter) rulesOf(network string) (rules, error) {
	prefix := strings.TrimSuffix(rule{network: network}.comment(), "everything")
	found := rules{}
	for _, name := range []string{AdminChain, ForwardChain} {
		chain, err := f.read(name)
		if err != nil {
			return nil, err
		}
		for _, have := range chain.Rules {
			if text, ok := strings.CutPrefix(have.Comment, prefix); ok {
				found[name] = append(found[name], rule{network: network, match: matchIn(text), target: have.Target})
			}
		}
	}
	return found, nil
}

// matchIn is the reverse of what rule.comment does to a match.
func matchIn(text string) []string {
	if text == "everything" {
		return nil
	}
	// Every flag has one value, so a word that is left over holds the states.
	words := strings.Fields(text)
	if (len(words)-strings.Count(" "+text, " ! "))%2 == 1 {
		return ctstate(words[len(words)-1], words[:len(words)-1]...)
	}
	return words
}
