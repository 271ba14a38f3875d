// Package nat keeps gangway's own nftables tables, and the conntrack entries
// that would outlive a change to them. Rules follow from the networks; a
// container adds only elements to the sets that those rules look up.
package nat

import (
	"fmt"
	"hash/fnv"
	"slices"
	"strings"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// gangway's tables. The second exists only while a container has macspoofchk.
var (
	Inet   = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway"}
	Bridge = ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: "gangway"}
)

type chain struct {
	name string
	// kind is empty for a chain that has no hook.
	kind     string
	hook     uint32
	priority int32
	rules    []rule
}

type rule struct {
	// network is empty for a rule that all networks need.
	network string
	purpose string
	words   phrase
}

func fixed(purpose string, words ...phrase) rule {
	return rule{purpose: purpose, words: slices.Concat(words...)}
}

func of(n *state.Network, purpose string, words ...phrase) rule {
	return rule{network: n.Name, purpose: purpose, words: slices.Concat(words...)}
}

// comment is how a rule is recognised, also after nft has listed and reloaded
// it in other expressions. It ends in a hash of the rule, and nft allows it 128 bytes.
func (r rule) comment() string {
	hash := fnv.New32a()
	for _, word := range r.words {
		encoded, _ := expr.Marshal(unix.NFPROTO_INET, word) // writing the rule reports the error
		_, _ = hash.Write(encoded)
	}
	text := r.purpose
	if r.network != "" {
		text = fmt.Sprintf("%.40s: %s", r.network, r.purpose)
	}
	return fmt.Sprintf("%.116s [%08x]", text, hash.Sum32())
}

// Verify compares the rules, chains and sets of both tables with what the
// networks need. A mend that has to rebuild a table leaves its sets empty.
func (t *Tables) Verify(networks []*state.Network) ([]drift.Fault, error) {
	var inet, bridge []chain
	if len(networks) > 0 {
		inet = inetChains(networks)
	}
	if slices.ContainsFunc(networks, func(n *state.Network) bool { return n.SpoofCheck }) {
		bridge = bridgeChains()
	}
	faults, err := t.verifyTable(Inet, inet)
	if err != nil {
		return nil, err
	}
	more, err := t.verifyTable(Bridge, bridge)
	for i := range more {
		more[i].Minor = true // each container that needs it has its own fault
	}
	return append(faults, more...), err
}

func (t *Tables) verifyTable(table ruleset.Table, chains []chain) ([]drift.Fault, error) {
	have, err := t.reader.Table(table)
	if err != nil || !have.Exists && chains == nil {
		return nil, err
	}
	damage, err := t.damage(table, have, chains)
	if err != nil {
		return nil, err
	}
	if damage != "" {
		return []drift.Fault{{
			Piece: drift.NAT, Text: fmt.Sprintf("nftables table %s %s", table, damage),
			Mend: func() error { return t.rebuild(table, have.Exists, chains) },
		}}, nil
	}

	var faults []drift.Fault
	var stale, occupied []chain
	mend := sync.OnceValue(func() error { return t.rewrite(table, stale, occupied) })
	for _, c := range chains {
		rules, err := t.reader.Rules(table, c.name)
		if err != nil {
			return nil, err
		}
		found := compareRules(table, c, rules, mend)
		if len(found) > 0 {
			stale = append(stale, c)
			if len(rules) > 0 {
				occupied = append(occupied, c)
			}
		}
		faults = append(faults, found...)
	}
	return faults, nil
}

// damage says what is wrong with a table beyond its rules, if anything.
func (t *Tables) damage(table ruleset.Table, have ruleset.TableState, chains []chain) (string, error) {
	switch {
	case chains == nil:
		return "has no owner", nil
	case !have.Exists && table == Inet:
		return "is missing, and with it masquerade and every published port", nil
	case !have.Exists:
		return "is missing", nil
	case have.Dormant:
		return "is dormant", nil
	}
	for _, want := range chains {
		got, err := t.reader.Chain(table, want.name)
		switch {
		case err != nil:
			return "", err
		case got == nil:
			return "has lost its chain " + want.name, nil
		case got.Type != want.kind || got.Hook != want.hook || got.Priority != want.priority || got.Drops:
			return "has the wrong hook or policy on its chain " + want.name, nil
		}
	}
	for _, set := range setsOf(table) {
		if found, err := t.reader.HasSet(table, set.Name); !found {
			return "has lost its set " + set.Name, err
		}
	}
	return "", nil
}

func compareRules(table ruleset.Table, c chain, have []ruleset.Rule, mend func() error) []drift.Fault {
	var faults []drift.Fault
	fault := func(network string, minor bool, format string, args ...any) {
		text := fmt.Sprintf("chain %s of nftables table %s ", c.name, table) + fmt.Sprintf(format, args...)
		faults = append(faults, drift.Fault{Piece: drift.NAT, Network: network, Text: text, Minor: minor, Mend: mend})
	}
	var got, want []string
	for _, r := range have {
		got = append(got, r.Comment)
	}
	for _, r := range c.rules {
		comment := r.comment()
		want = append(want, comment)
		if !slices.Contains(got, comment) {
			// A rule with the same purpose is another release's wording of it.
			purpose, _, _ := strings.Cut(comment, " [")
			reworded := slices.ContainsFunc(got, func(g string) bool { return strings.HasPrefix(g, purpose+" [") && !slices.Contains(want, g) })
			fault(r.network, reworded && len(got) == len(c.rules), "lacks the rule %q", purpose)
		}
	}
	for _, comment := range got {
		if purpose, _, ours := strings.Cut(comment, " ["); !ours {
			fault("", false, "has a rule that gangway did not write")
		} else if !slices.Contains(want, comment) {
			fault("", true, "has the rule %q, which has no owner", purpose)
		}
	}
	if len(faults) == 0 && !slices.Equal(got, want) {
		fault("", true, "has its rules out of order")
	}
	return faults
}

// rebuild replaces a table in one transaction. With no chains it only deletes.
func (t *Tables) rebuild(table ruleset.Table, exists bool, chains []chain) error {
	return t.transact(func(b *batch) error {
		if exists {
			b.DelTable(libraryTable(table))
		}
		if chains == nil {
			return nil
		}
		b.AddTable(libraryTable(table))
		for _, set := range setsOf(table) {
			if err := b.AddSet(set, nil); err != nil {
				return err
			}
		}
		for _, c := range chains {
			b.AddChain(c.library(table))
			b.addRules(table, c)
		}
		return nil
	})
}

// rewrite replaces the rules of the stale chains in one transaction.
func (t *Tables) rewrite(table ruleset.Table, stale, occupied []chain) error {
	return t.transact(func(b *batch) error {
		for _, c := range occupied {
			b.FlushChain(c.library(table))
		}
		for _, c := range stale {
			b.addRules(table, c)
		}
		return nil
	})
}

func (b *batch) addRules(table ruleset.Table, c chain) {
	for _, r := range c.rules {
		b.replies++
		b.size += 512 + 64*len(r.words)
		b.AddRule(&nftables.Rule{
			Table: libraryTable(table), Chain: c.library(table), Exprs: r.words,
			UserData: userdata.AppendString(nil, userdata.TypeComment, r.comment()),
		})
	}
}

func (c chain) library(table ruleset.Table) *nftables.Chain {
	out := &nftables.Chain{Table: libraryTable(table), Name: c.name}
	if c.kind != "" {
		out.Type = nftables.ChainType(c.kind)
		out.Hooknum, out.Priority = new(nftables.ChainHook(c.hook)), new(nftables.ChainPriority(c.priority))
	}
	return out
}

func libraryTable(table ruleset.Table) *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamily(table.Family), Name: table.Name}
}
