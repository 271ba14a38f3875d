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
	addSets                        []Set
	addChains, flushChains         []Chain
	flushSets                      []string
	edits                          []edit
	deletions                      []deletion
	insertions                     []insertion
}

// edit removes elements that a set has, and adds ones that it then lacks.
type edit struct {
	set         Set
	remove, add []Element
}

// deletion is of the rule with a handle.
type deletion struct {
	chain  Chain
	handle uint64
}

// insertion puts rules behind the one with a handle, or at the head if that is 0.
type insertion struct {
	chain  Chain
	behind uint64
	rules  []Rule
}

func (p *patch) addSet(set Set) {
	p.addSets = append(p.addSets, set)
	p.edits = append(p.edits, edit{set: set, add: set.Elements})
}

func (p *patch) empty() bool {
	return !p.deleteTable && len(p.deleteSets)+len(p.deleteChains)+len(p.addChains)+len(p.flushChains)+len(p.edits)+len(p.deletions)+len(p.insertions) == 0
}

// write applies patches in one transaction, so that no packet meets half of them.
func (c *Conn) write(patches []*patch) error {
	for _, p := range patches {
		if p.wake {
			// The kernel refuses to wake a table and change its hooks in one transaction.
			if err := c.transact(func(b *batch) { b.AddTable(libraryTable(p.table)) }); err != nil {
				return err
			}
		}
	}
	if patches = slices.DeleteFunc(patches, (*patch).empty); len(patches) == 0 {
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
	for _, d := range p.deletions {
		b.expect(0)
		b.err = errors.Join(b.err, b.DelRule(&nftables.Rule{Table: table, Chain: d.chain.library(p.table), Handle: d.handle}))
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
		b.removeElements(p.table, e.set, e.remove)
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
	for _, chain := range p.flushChains {
		b.expect(0)
		b.FlushChain(chain.library(p.table))
	}
	for _, e := range p.edits {
		b.addElements(p.table, e.set, e.add)
	}
	// Each rule goes straight behind its anchor, so the last is written first.
	for _, in := range slices.Backward(p.insertions) {
		queue := b.AddRule
		if in.behind == 0 {
			queue = b.InsertRule
		}
		for _, r := range slices.Backward(in.rules) {
			b.expect(64 * len(r.Words))
			queue(&nftables.Rule{
				Table: table, Chain: in.chain.library(p.table), Position: in.behind, Exprs: r.Words,
				UserData: userdata.AppendString(nil, userdata.TypeComment, r.Comment()),
			})
		}
	}
}
