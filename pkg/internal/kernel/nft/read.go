package nft

import (
	"errors"
	"slices"

	"github.com/vishvananda/netlink/nl"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// contents is as much of a table as was read from the kernel. A diff removes
// whatever it holds and the description lacks, and sees nothing else.
type contents struct {
	ruleset.TableState
	sets     map[string]ruleset.Set
	elements map[string][]Element
	chains   map[string]ruleset.Chain
	rules    map[string][]ruleset.Rule
}

func newContents(table ruleset.TableState) contents {
	return contents{table, map[string]ruleset.Set{}, map[string][]Element{}, map[string]ruleset.Chain{}, map[string][]ruleset.Rule{}}
}

// readWhole reads all of a table, but for the elements that want has no say in.
func (c *Conn) readWhole(want Table) (contents, error) {
	table, err := c.reader.Table(want.ID)
	have := newContents(table)
	if !table.Exists || len(want.Chains) == 0 {
		return have, err
	}
	sets, err := c.reader.SetsOf(want.ID)
	if err != nil {
		return have, err
	}
	for _, set := range sets {
		have.sets[set.Name] = set
	}
	for _, set := range want.Sets {
		if !set.matches(have.sets[set.Name]) {
			continue
		}
		if have.elements[set.Name], err = c.readElements(want.ID, set); err != nil {
			return have, err
		}
	}
	chains, err := c.reader.ChainsOf(want.ID)
	if err != nil {
		return have, err
	}
	for _, chain := range chains {
		have.chains[chain.Name] = chain
	}
	// The kernel searches the whole table for a chain, so one dump of all is much the quicker.
	all, err := c.reader.RulesOf(want.ID)
	if errors.Is(err, nl.ErrDumpInterrupted) {
		return have, c.readRules(want.ID, have)
	}
	for name := range have.chains {
		have.rules[name] = all[name]
	}
	return have, err
}

func (c *Conn) readElements(table ruleset.Table, want Set) ([]Element, error) {
	if !want.Declared {
		return c.Find(table, want.Name, keysOf(want.Elements))
	}
	have, err := c.dump(table, want)
	if err != nil || want.Interval {
		return have, err
	}
	if extra, missing := difference(have, want.Elements); len(extra)+len(missing) == 0 {
		return have, nil
	}
	return c.Elements(table, want) // one dump of a hash table may skip elements
}

// readRules reads the rules of the chains that were found.
func (c *Conn) readRules(table ruleset.Table, into contents) (err error) {
	for name := range into.chains {
		if into.rules[name], err = c.reader.Rules(table, name); err != nil {
			return err
		}
	}
	return nil
}

// readPart reads only what two parts of a table name. It adds to after each set
// of before's that is to stay.
func (c *Conn) readPart(before Table, after *Table) (contents, error) {
	have := newContents(ruleset.TableState{Exists: true})
	keys := map[string][]string{}
	for _, set := range slices.Concat(before.Sets, after.Sets) {
		keys[set.Name] = append(keys[set.Name], keysOf(set.Elements)...)
	}
	for _, set := range before.Sets {
		if slices.ContainsFunc(after.Sets, func(s Set) bool { return s.Name == set.Name }) {
			continue
		}
		if last, err := c.lastElements(before.ID, set); err != nil {
			return have, err
		} else if len(last) > 0 {
			have.sets[set.Name], have.elements[set.Name] = set.outline(), last
			continue
		}
		set.Elements = nil
		after.Sets = append(after.Sets, set)
	}
	for _, set := range after.Sets {
		if set.Transient && len(set.Elements) > 0 {
			if exists, err := c.reader.HasSet(after.ID, set.Name); err != nil {
				return have, err
			} else if !exists {
				continue
			}
		}
		found, err := c.Find(after.ID, set.Name, slices.Compact(slices.Sorted(slices.Values(keys[set.Name]))))
		if err != nil {
			return have, err
		}
		have.sets[set.Name], have.elements[set.Name] = set.outline(), found
	}
	for _, chain := range slices.Concat(before.Chains, after.Chains) {
		if found, err := c.reader.Chain(after.ID, chain.Name); err != nil {
			return have, err
		} else if found != nil {
			have.chains[chain.Name] = *found
		}
	}
	return have, c.readRules(after.ID, have)
}

// lastElements returns what a set holds if it goes with set.Elements, since it has no others.
func (c *Conn) lastElements(table ruleset.Table, set Set) ([]Element, error) {
	if !set.Transient {
		return nil, nil
	}
	have, err := c.Elements(table, set)
	if others, _ := difference(have, set.Elements); len(others) > 0 {
		return nil, err
	}
	return have, err
}

func keysOf(elements []Element) []string {
	keys := make([]string, len(elements))
	for i, e := range elements {
		keys[i] = e.Key
	}
	return keys
}
