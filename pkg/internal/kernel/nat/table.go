// Package nat keeps gangway's own nftables tables, and the conntrack entries
// that would outlive a change to them. Rules follow from the networks; a
// container adds only elements to the sets that those rules look up.
package nat

import (
	"fmt"
	"hash/fnv"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Inet is the table of the packet path.
var Inet = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway"}

// ErrChanged says that a write failed because a table, chain, set or element
// vanished or appeared since it was read, as in a flush. Read again, and retry.
var ErrChanged = nft.ErrChanged

// Tables reads and writes gangway's tables. Callers hold the host's lock.
type Tables struct {
	*nft.Conn
	reader ruleset.Reader
}

// New returns Tables that read through reader, and connect to write on first use.
func New(reader ruleset.Reader) *Tables { return &Tables{nft.New(reader), reader} }

// Describe returns both tables, with the rules of networks and the given elements.
// whole says that no attachment has others, bar the owners that are spared.
func Describe(networks []*kernel.Network, elements []Element, whole bool, spared []string) []nft.Table {
	tables, held := []nft.Table{inetTable(networks, whole), bridgeTable(networks)}, stored(elements)
	for i := range tables {
		tables[i].Spared.Owners = spared
		for j, set := range tables[i].Sets {
			if set.Owned {
				tables[i].Sets[j].Elements, tables[i].Sets[j].Declared = held[set.Name], whole
			}
		}
	}
	return tables
}

func inetTable(networks []*kernel.Network, whole bool) nft.Table {
	if len(networks) == 0 {
		return nft.Table{ID: Inet}
	}
	table := nft.Table{
		ID: Inet, Provides: "masquerade and every published port",
		Sets:   slices.Concat(seenSets(), storedPortMaps(), transitSets(networks, whole)),
		Chains: inetChains(networks),
	}
	for _, n := range networks {
		table.Sets = slices.Concat(table.Sets, memberSets(n), conditionalSets(n))
		if n.Spared {
			table.Spared.Networks = append(table.Spared.Networks, n.Name)
			table.Spared.Suffixes = append(table.Spared.Suffixes, nameFor(n.Network, ""))
		} else {
			table.Sets, table.Chains = append(table.Sets, listSets(n)...), append(table.Chains, conditionChains(n)...)
		}
	}
	return table
}

// HasRules reports whether the kernel has the rules of a network that has a bridge.
func (t *Tables) HasRules(network string) (bool, error) {
	rules, err := t.reader.Rules(Inet, guardChain)
	return slices.ContainsFunc(rules, func(r ruleset.Rule) bool { return nft.IsFor(r.Comment, network) }), err
}

// GuardedLinks returns the links that the kernel's rules keep from the host's loopback.
func (t *Tables) GuardedLinks() (links []string, err error) {
	rules, err := t.reader.Rules(Inet, guardChain)
	for _, r := range rules {
		if _, ours := nft.Label(r.Comment); ours && r.In != "" {
			links = append(links, r.In)
		}
	}
	return slices.Compact(links), err
}

func of(n *kernel.Network, purpose string, words ...nft.Phrase) nft.Rule {
	return nft.NewRule(purpose, words...).For(n.Name)
}

// nameFor names one of a network's own sets or chains. One name can be on two
// bridges, and be longer than nft allows, so a hash tells them apart.
func nameFor(n config.Network, kind string) string {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(n.Name + "\x00" + n.Bridge)) // a hash never fails
	return fmt.Sprintf("%s_%.24s_%08x", kind, n.Name, hash.Sum32())
}
