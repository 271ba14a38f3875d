package nft

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// comparison collects the faults of one table, and the patch that mends them all.
type comparison struct {
	conn   *Conn
	want   Table
	faults []drift.Fault
	patch  patch
}

// Verify compares tables in the kernel with want. Their faults share one mend,
// which changes only what differs, so the elements of sets that are not declared
// stay. If a table or such a set was missing, the mend leaves that set empty.
func (c *Conn) Verify(want ...Table) ([]drift.Fault, error) {
	generation, err := c.reader.Generation()
	if err != nil {
		return nil, err
	}
	generation -= c.Commits
	var faults []drift.Fault
	var patches []*patch
	for _, table := range want {
		v := &comparison{conn: c, want: table, patch: patch{table: table.ID}}
		if err := v.compareTable(); err != nil {
			return nil, err
		}
		faults, patches = append(faults, v.faults...), append(patches, &v.patch)
	}
	mend := sync.OnceValue(func() error {
		err := c.write(patches)
		if err == nil {
			return nil
		}
		// A kernel that lacks a module answers as it does for a table that is gone.
		if now, _ := c.reader.Generation(); now-c.Commits == generation {
			return err
		}
		return changed(err)
	})
	for i := range faults {
		faults[i].Mend = mend
	}
	return faults, nil
}

// Apply brings tables in the kernel to want, in one transaction.
func (c *Conn) Apply(want ...Table) error {
	faults, err := c.Verify(want...)
	if len(faults) == 0 {
		return err
	}
	return faults[0].Mend()
}

func (v *comparison) fault(f drift.Fault, format string, args ...any) {
	f.Piece, f.Text = drift.NAT, fmt.Sprintf(format, args...)
	v.faults = append(v.faults, f)
}

func (v *comparison) compareTable() error {
	id := v.want.ID
	have, err := v.conn.reader.Table(id)
	switch {
	case err != nil, !have.Exists && len(v.want.Chains) == 0:
		return err
	case len(v.want.Chains) == 0:
		v.fault(drift.Fault{}, "nftables table %s has no owner", id)
		v.patch.deleteTable = true
		return nil
	case !have.Exists:
		loss := ""
		if v.want.Provides != "" {
			loss = ", and with it " + v.want.Provides
		}
		v.fault(drift.Fault{}, "nftables table %s is missing%s", id, loss)
		v.patch.create(v.want)
		return nil
	case have.Dormant:
		v.fault(drift.Fault{}, "nftables table %s is dormant", id)
		v.patch.wake = true
	}
	if err := v.compareSets(); err != nil {
		return err
	}
	return v.compareChains()
}

func (v *comparison) compareSets() error {
	id := v.want.ID
	sets, err := v.conn.reader.SetsOf(id)
	if err != nil {
		return err
	}
	extra := map[string]ruleset.Set{}
	for _, set := range sets {
		extra[set.Name] = set
	}
	for _, want := range v.want.Sets {
		have, exists := extra[want.Name]
		delete(extra, want.Name)
		switch {
		case !exists:
			v.fault(drift.Fault{Network: want.Network}, "nftables table %s lacks the set %s", id, want.Name)
			v.patch.addSet(want)
		case !want.matches(have):
			v.fault(drift.Fault{Network: want.Network}, "set %s of nftables table %s has the wrong type", want.Name, id)
			v.patch.deleteSets, v.patch.replaces = append(v.patch.deleteSets, want.Name), true
			v.patch.addSet(want)
		case want.Declared:
			if err := v.compareElements(want); err != nil {
				return err
			}
		}
	}
	for _, set := range sets {
		if _, ok := extra[set.Name]; ok {
			v.fault(drift.Fault{Minor: true}, "nftables table %s has the set %s, which has no owner", id, set.Name)
			v.patch.deleteSets = append(v.patch.deleteSets, set.Name)
		}
	}
	return nil
}

func (v *comparison) compareElements(want Set) error {
	have, err := v.conn.dump(v.want.ID, want)
	if err != nil || slices.Equal(have, want.Elements) {
		return err
	}
	extra, missing := difference(have, want.Elements)
	if len(extra)+len(missing) > 0 && !want.Interval { // one dump of a hash table may skip elements
		if have, err = v.conn.Elements(v.want.ID, want); err != nil {
			return err
		}
		extra, missing = difference(have, want.Elements)
	}
	if len(extra)+len(missing) == 0 {
		return nil
	}
	v.fault(drift.Fault{Network: want.Network}, "set %s of nftables table %s has the wrong elements: %d missing, %d extra", want.Name, v.want.ID, len(missing), len(extra))
	if want.Interval && len(have) > 0 {
		// Kernels differ in what they make of a range that is added beside another.
		v.patch.flushSets = append(v.patch.flushSets, want.Name)
		extra, missing = nil, want.Elements
	}
	v.patch.edits = append(v.patch.edits, Edit{Set: want, Remove: extra, Add: missing})
	return nil
}

func (v *comparison) compareChains() error {
	id := v.want.ID
	chains, err := v.conn.reader.ChainsOf(id)
	if err != nil {
		return err
	}
	extra := map[string]ruleset.Chain{}
	for _, chain := range chains {
		extra[chain.Name] = chain
	}
	for _, want := range v.want.Chains {
		have, exists := extra[want.Name]
		delete(extra, want.Name)
		switch {
		case !exists:
			v.fault(drift.Fault{Network: want.Network, Minor: want.Inert}, "nftables table %s lacks the chain %s", id, want.Name)
			v.patch.addChain(want)
		case !want.matches(have):
			v.fault(drift.Fault{}, "chain %s of nftables table %s has the wrong hook or policy", want.Name, id)
			v.patch.deleteChains, v.patch.replaces = append(v.patch.deleteChains, want.Name), true
			v.patch.addChain(want)
		default:
			if err := v.compareContent(want); err != nil {
				return err
			}
		}
	}
	for _, chain := range chains {
		if _, ok := extra[chain.Name]; ok {
			// Without a hook a chain sees only what a rule sends it, and that rule is a fault too.
			v.fault(drift.Fault{Minor: chain.Type == "", Added: true}, "nftables table %s has the chain %s, which gangway does not use", id, chain.Name)
			v.patch.deleteChains = append(v.patch.deleteChains, chain.Name)
		}
	}
	return nil
}

func (v *comparison) compareContent(want Chain) error {
	rules, err := v.conn.reader.Rules(v.want.ID, want.Name)
	if err != nil {
		return err
	}
	before := len(v.faults)
	v.compareRules(want, rules)
	v.patch.contents = append(v.patch.contents, content{chain: want, have: rules, stale: len(v.faults) > before})
	return nil
}

// keeps reports whether r is another program's rule that may stay in c. VPN
// clients such as NetBird put an accept for their own link into every input and
// forward chain, and put it back if it goes. Behind c's rules it changes nothing.
func (c Chain) keeps(r ruleset.Rule) bool {
	_, ours := Label(r.Comment)
	return !ours && r.Target == "ACCEPT" && r.Selective &&
		c.Type == "filter" && (c.Hook == unix.NF_INET_FORWARD || c.Hook == unix.NF_INET_LOCAL_IN)
}

func (v *comparison) compareRules(c Chain, have []ruleset.Rule) {
	before := len(v.faults)
	fault := func(f drift.Fault, format string, args ...any) {
		f.Minor = f.Minor || c.Inert
		v.fault(f, "chain %s of nftables table %s %s", c.Name, v.want.ID, fmt.Sprintf(format, args...))
	}
	var got, want []string
	present, wanted := map[string]bool{}, map[string]bool{}
	bypassed := false
	for i, r := range have {
		if !c.keeps(r) {
			bypassed = bypassed || len(got) < i
			got, present[r.Comment] = append(got, r.Comment), true
		}
	}
	described := map[string]Rule{}
	for _, r := range c.Rules {
		comment := r.Comment()
		want, wanted[comment], described[comment] = append(want, comment), true, r
	}
	for _, r := range have {
		if rule, ok := described[r.Comment]; ok && !rule.Equal(r) {
			label, _ := Label(r.Comment)
			fault(drift.Fault{Network: rule.Network}, "has the rule %q, but it was edited", label)
		}
	}
	for i, comment := range want {
		if !present[comment] {
			label, _ := Label(comment)
			// A rule with the same label is another release's wording of it.
			reworded := len(got) == len(want) && !wanted[got[i]] && strings.HasPrefix(got[i], label+" [")
			fault(drift.Fault{Network: c.Rules[i].Network, Minor: reworded}, "lacks the rule %q", label)
		}
	}
	for _, comment := range got {
		if label, ours := Label(comment); !ours {
			fault(drift.Fault{Added: true}, "has a rule that gangway did not write")
		} else if !wanted[comment] {
			fault(drift.Fault{Minor: true}, "has the rule %q, which has no owner", label)
		}
	}
	if bypassed {
		fault(drift.Fault{Minor: true}, "has another program's accept ahead of gangway's rules, which lets packets past them")
	}
	if len(v.faults) == before && !slices.Equal(got, want) {
		fault(drift.Fault{Minor: true}, "has its rules out of order")
	}
}
