package nft

import (
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// patch is what must be written for a table to match its description.
type patch struct {
	table                          ruleset.Table
	createTable, deleteTable, wake bool
	deleteSets, deleteChains       []string
	// replaces says that a set or chain is deleted and made again. The kernel
	// allows that only once no rule uses it, so every chain is then rewritten.
	replaces  bool
	addSets   []Set
	addChains []Chain
	flushSets []string
	edits     []Edit
	contents  []content
}

// content is a chain's rules, as described and as the kernel has them.
type content struct {
	chain Chain
	have  []ruleset.Rule
	stale bool
}

func (p *patch) create(want Table) {
	p.createTable = true
	for _, set := range want.Sets {
		p.addSet(set)
	}
	for _, chain := range want.Chains {
		p.addChain(chain)
	}
}

func (p *patch) addSet(set Set) {
	p.addSets = append(p.addSets, set)
	p.edits = append(p.edits, Edit{Set: set, Add: set.Elements})
}

func (p *patch) addChain(chain Chain) {
	p.addChains = append(p.addChains, chain)
	p.contents = append(p.contents, content{chain: chain, stale: true})
}

// write applies patches in one transaction, so that no packet meets half of them.
func (c *Conn) write(patches []*patch) error {
	needed := false
	for _, p := range patches {
		if p.wake {
			// The kernel refuses to wake a table and change its hooks in one transaction.
			if err := c.transact(func(b *batch) { b.AddTable(libraryTable(p.table)) }); err != nil {
				return err
			}
		}
		p.contents = slices.DeleteFunc(p.contents, func(c content) bool { return !c.stale && !p.replaces })
		needed = needed || p.deleteTable || len(p.contents)+len(p.edits)+len(p.deleteSets)+len(p.deleteChains) > 0
	}
	if !needed {
		return nil
	}
	return c.transact(func(b *batch) {
		for _, p := range patches {
			p.remove(b)
			p.add(b)
		}
	})
}

// remove takes out what uses a set or a chain before the set or chain itself.
func (p *patch) remove(b *batch) {
	table := libraryTable(p.table)
	if p.deleteTable {
		b.DelTable(table)
	}
	for _, c := range p.contents {
		for _, r := range c.have {
			if !c.chain.keeps(r) {
				b.expect(0)
				b.err = errors.Join(b.err, b.DelRule(&nftables.Rule{Table: table, Chain: c.chain.library(p.table), Handle: r.Handle}))
			}
		}
	}
	for _, name := range p.deleteChains {
		b.expect(0)
		b.FlushChain(&nftables.Chain{Table: table, Name: name})
	}
	for _, name := range p.flushSets {
		b.expect(0)
		b.FlushSet(&nftables.Set{Table: table, Name: name})
	}
	for _, e := range p.edits {
		b.removeElements(p.table, e.Set, e.Remove)
	}
	for _, name := range p.deleteSets {
		b.expect(0)
		b.DelSet(&nftables.Set{Table: table, Name: name})
	}
	for _, name := range p.deleteChains {
		b.expect(0)
		b.DelChain(&nftables.Chain{Table: table, Name: name})
	}
}

func (p *patch) add(b *batch) {
	table := libraryTable(p.table)
	if p.createTable {
		b.CreateTable(table)
	}
	for _, chain := range p.addChains {
		b.expect(0)
		b.AddChain(chain.library(p.table))
	}
	for _, set := range p.addSets {
		b.expect(0)
		b.err = errors.Join(b.err, b.AddSet(set.library(p.table), nil))
	}
	for _, e := range p.edits {
		b.addElements(p.table, e.Set, e.Add)
	}
	for _, c := range p.contents {
		// Each goes to the head, so all end up ahead of the rules that the chain keeps.
		for _, r := range slices.Backward(c.chain.Rules) {
			b.expect(64 * len(r.Words))
			b.InsertRule(&nftables.Rule{
				Table: table, Chain: c.chain.library(p.table), Exprs: r.Words,
				UserData: userdata.AppendString(nil, userdata.TypeComment, r.Comment()),
			})
		}
	}
}
