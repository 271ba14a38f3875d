package nft

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Difference is how the kernel differs from some descriptions.
type Difference struct {
	// Faults says what differs, but for the elements of Owned sets. Each has Mend.
	Faults []drift.Fault
	// Missing and Extra are those elements, by set.
	Missing, Extra map[string][]Element
	// Mend writes all of the difference in one transaction, once.
	Mend func() error
	// Write, in place of Mend, takes only the first step of labels.go. Written does not count it.
	Write func() error
}

// Diff compares whole tables with their descriptions.
func (c *Conn) Diff(want ...Table) (Difference, error) {
	generation, err := c.reader.Generation()
	if err != nil {
		return Difference{}, err
	}
	generation -= c.Commits

	var all []*comparison
	for _, table := range want {
		have, err := c.readWhole(table)
		if err != nil {
			return Difference{}, err
		}
		all = append(all, compareWhole(have, c.supported(table, have)))
	}
	return c.difference(all, func(err error) error {
		// A kernel that lacks a module answers as it does for a table that is gone.
		if now, _ := c.reader.Generation(); err == nil || now-c.Commits == generation {
			return err
		}
		return changed(err)
	}), nil
}

// DiffPart is Diff for putting one part of some tables in place of another. A part
// holds some chains, whole, and some elements of sets without ranges. The cost does
// not depend on the rest of the tables. Either part may be empty.
//
// An element's comment names its owner. If the kernel has one of the keys for an
// owner that neither part names, only a Diff can tell whose it should be, and
// DiffPart fails with ErrChanged.
func (c *Conn) DiffPart(before, after []Table) (Difference, error) {
	owners, parts := map[string]bool{"": true}, map[ruleset.Table]*[2]Table{}
	for side, tables := range [][]Table{before, after} {
		for _, table := range tables {
			if parts[table.ID] == nil {
				parts[table.ID] = &[2]Table{{ID: table.ID}, {ID: table.ID}}
			}
			parts[table.ID][side] = table
			for _, set := range table.Sets {
				for _, e := range set.Elements {
					owners[e.Comment] = true
				}
			}
		}
	}

	var all []*comparison
	for id, part := range parts {
		part[1].Sets = slices.Clone(part[1].Sets)
		have, err := c.readPart(part[0], &part[1])
		if err != nil {
			return Difference{}, err
		}
		for set, elements := range have.elements {
			if at := slices.IndexFunc(elements, func(e Element) bool { return !owners[e.Comment] }); at >= 0 {
				return Difference{}, fmt.Errorf("set %s of table %s has an element of %s: %w", set, id, elements[at].Comment, ErrChanged)
			}
		}
		v := newComparison(have, part[1])
		v.compareContents()
		all = append(all, v)
	}
	return c.difference(all, func(err error) error {
		if err != nil {
			return changed(err)
		}
		for _, v := range all {
			c.written[v.want.ID] += v.gain()
		}
		return nil
	}), nil
}

// Apply brings whole tables to their descriptions, in one transaction.
func (c *Conn) Apply(want ...Table) error {
	d, err := c.Diff(want...)
	if err != nil {
		return err
	}
	return d.Mend()
}

// difference gathers some comparisons. The outcome of the mend passes through finish.
func (c *Conn) difference(all []*comparison, finish func(error) error) Difference {
	d := Difference{Missing: map[string][]Element{}, Extra: map[string][]Element{}}
	var patches, refills []*patch
	for _, v := range all {
		refills = append(refills, v.patch.distrust(v.want.Chains))
		d.Faults, patches = append(d.Faults, v.faults...), append(patches, &v.patch)
		for _, e := range v.patch.edits {
			if e.set.Owned {
				d.Missing[e.set.Name], d.Extra[e.set.Name] = e.add, e.remove
			}
		}
	}
	d.Write = func() error { return changed(c.write(patches)) }
	d.Mend = sync.OnceValue(func() error {
		err := c.write(patches)
		if err == nil {
			err = c.trust(refills)
		}
		return finish(err)
	})
	for i := range d.Faults {
		d.Faults[i].Mend = d.Mend
	}
	return d
}

// comparison collects the faults of one table, and the patch that mends them all.
type comparison struct {
	have   contents
	want   Table
	faults []drift.Fault
	patch  patch
	// replaces says that a set or chain is deleted and made again. The kernel
	// allows that only once no rule uses it, so every rule is then written anew.
	replaces bool
}

func newComparison(have contents, want Table) *comparison {
	return &comparison{have: have, want: want, patch: patch{table: want.ID}}
}

func (v *comparison) fault(f drift.Fault, format string, args ...any) {
	f.Piece, f.Text = cmp.Or(v.want.Piece, drift.NAT), fmt.Sprintf(format, args...)
	f.Done = cmp.Or(f.Done, "corrected nftables table "+v.want.ID.String())
	v.faults = append(v.faults, f)
}

func compareWhole(have contents, want Table) *comparison {
	v := newComparison(have, want)
	switch {
	case len(want.Chains) == 0 && !have.Exists:
	case len(want.Chains) == 0:
		v.fault(drift.Fault{Done: "deleted nftables table " + want.ID.String()}, "nftables table %s has no owner", want.ID)
		v.patch.deleteTable = true
	case !have.Exists:
		v.compareContents()
		v.faults, v.patch.createTable = nil, true
		loss := ""
		if want.Provides != "" {
			loss = ", and with it " + want.Provides
		}
		v.fault(drift.Fault{Flushed: true}, "nftables table %s is missing%s", want.ID, loss)
	case have.Dormant:
		v.fault(drift.Fault{}, "nftables table %s is dormant", want.ID)
		v.patch.wake = true
		fallthrough
	default:
		v.compareContents()
	}
	return v
}

func (v *comparison) compareContents() {
	v.compareSets()
	v.compareChains()
	for _, chain := range v.want.Chains {
		v.compareRules(chain, v.have.rules[chain.Name])
	}
}

func (v *comparison) compareSets() {
	id := v.want.ID
	for _, want := range v.want.Sets {
		have, exists := v.have.sets[want.Name]
		delete(v.have.sets, want.Name)
		switch {
		case !exists:
			v.fault(drift.Fault{Network: want.Network}, "nftables table %s lacks the set %s", id, want.Name)
			v.patch.addSet(want)
		case !want.matches(have):
			v.fault(drift.Fault{Network: want.Network}, "set %s of nftables table %s has the wrong type", want.Name, id)
			v.patch.deleteSets, v.replaces = append(v.patch.deleteSets, want.Name), true
			v.patch.addSet(want)
		default:
			v.compareElements(want, v.have.elements[want.Name])
		}
	}
	for _, name := range slices.Sorted(maps.Keys(v.have.sets)) {
		if !v.want.Spared.hasName(name) {
			v.fault(drift.Fault{Minor: true}, "nftables table %s has the set %s, which has no owner", id, name)
			v.patch.deleteSets = append(v.patch.deleteSets, name)
		}
	}
}

func (v *comparison) compareElements(want Set, have []Element) {
	extra, missing := difference(have, want.Elements)
	if len(extra) > 0 && len(v.want.Spared.Owners) > 0 {
		needed := map[string]bool{}
		for _, e := range missing {
			needed[e.Key] = true
		}
		extra = slices.DeleteFunc(extra, func(e Element) bool { return !needed[e.Key] && slices.Contains(v.want.Spared.Owners, e.Comment) })
	}
	if len(extra)+len(missing) == 0 {
		return
	}
	// A catch-all has no key, and google/nftables can remove it only by a flush.
	catchAll := slices.ContainsFunc(extra, func(e Element) bool { return e.Key == "" })
	if want.Owned = want.Owned && !catchAll; !want.Owned {
		v.fault(drift.Fault{Network: want.Network, Minor: want.Minor}, "set %s of nftables table %s has the wrong elements: %d missing, %d extra", want.Name, v.want.ID, len(missing), len(extra))
	}
	switch {
	case want.Interval && len(have) > 0:
		// Kernels differ in what they make of a range that is added beside another.
		v.patch.flushSets = append(v.patch.flushSets, want.Name)
		extra, missing = nil, want.Elements
	case catchAll:
		kept, _ := difference(have, extra)
		v.patch.flushSets = append(v.patch.flushSets, want.Name)
		extra, missing = nil, append(kept, missing...)
	}
	v.patch.edits = append(v.patch.edits, edit{want, extra, missing})
}

func (v *comparison) compareChains() {
	id, extra := v.want.ID, maps.Clone(v.have.chains)
	for _, want := range v.want.Chains {
		have, exists := extra[want.Name]
		delete(extra, want.Name)
		switch {
		case !exists:
			v.fault(drift.Fault{Network: want.Network}, "nftables table %s lacks the chain %s", id, want.Name)
		case !want.matches(have):
			v.fault(drift.Fault{}, "chain %s of nftables table %s has the wrong hook or policy", want.Name, id)
			v.patch.deleteChains, v.replaces = append(v.patch.deleteChains, want.Name), true
			delete(v.have.rules, want.Name)
		default:
			continue
		}
		v.patch.addChains = append(v.patch.addChains, want)
	}
	for _, name := range slices.Sorted(maps.Keys(extra)) {
		if !v.want.Spared.hasName(name) {
			// Without a hook a chain sees only what a rule sends it, and that rule is a fault too.
			v.fault(drift.Fault{Minor: extra[name].Type == "", Added: true}, "nftables table %s has the chain %s, which gangway does not use", id, name)
			v.patch.deleteChains = append(v.patch.deleteChains, name)
		}
	}
}
