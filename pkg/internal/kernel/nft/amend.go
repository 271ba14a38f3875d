package nft

import "slices"

// Amendment replaces one part of a table with another. A part is a Table that
// holds some chains, whole, and some elements of sets without ranges.
type Amendment struct{ Before, After Table }

// Amend makes amendments in one transaction. It asks the kernel only about what
// they name, so its cost does not depend on the rest of the tables, and it is
// safe to repeat. A set that only Before names is deleted if it is left empty.
func (c *Conn) Amend(amendments ...Amendment) error {
	var patches []*patch
	for _, a := range amendments {
		v := &comparison{conn: c, want: a.After, patch: patch{table: a.After.ID}}
		if err := v.amendSets(a.Before.Sets); err != nil {
			return err
		}
		if err := v.amendChains(a.Before.Chains); err != nil {
			return err
		}
		patches = append(patches, &v.patch)
	}
	return changed(c.write(patches))
}

func (v *comparison) amendSets(before []Set) error {
	old := map[string][]Element{}
	for _, set := range before {
		old[set.Name] = set.Elements
	}
	for _, set := range v.want.Sets {
		exists, err := v.conn.reader.HasSet(v.want.ID, set.Name)
		switch {
		case exists:
			err = v.amendElements(set, old[set.Name])
		case len(set.Elements) > 0:
			v.patch.addSet(set)
		}
		if err != nil {
			return err
		}
		delete(old, set.Name)
	}
	for _, set := range before {
		if _, leaves := old[set.Name]; leaves {
			if err := v.leaveSet(set); err != nil {
				return err
			}
		}
	}
	return nil
}

func (v *comparison) amendElements(want Set, before []Element) error {
	var keys []string
	for _, e := range slices.Concat(before, want.Elements) {
		keys = append(keys, e.Key)
	}
	slices.Sort(keys)
	have, err := v.conn.Find(v.want.ID, want.Name, slices.Compact(keys))
	if extra, missing := difference(have, want.Elements); len(extra)+len(missing) > 0 {
		v.patch.edits = append(v.patch.edits, Edit{Set: want, Remove: extra, Add: missing})
	}
	return err
}

// leaveSet removes set's elements, and the set itself if it has no others.
func (v *comparison) leaveSet(set Set) error {
	have, err := v.conn.Elements(v.want.ID, set)
	if err != nil || len(have) == 0 {
		return err
	}
	if others, _ := difference(have, set.Elements); len(others) == 0 {
		v.patch.deleteSets = append(v.patch.deleteSets, set.Name)
		return nil
	}
	leaving := set.Elements
	set.Elements = nil
	return v.amendElements(set, leaving)
}

func (v *comparison) amendChains(before []Chain) error {
	wanted := map[string]bool{}
	for _, want := range v.want.Chains {
		wanted[want.Name] = true
		have, err := v.conn.reader.Chain(v.want.ID, want.Name)
		switch {
		case have != nil:
			err = v.compareContent(want)
		case err == nil:
			v.patch.addChain(want)
		}
		if err != nil {
			return err
		}
	}
	for _, old := range before {
		if wanted[old.Name] {
			continue
		}
		have, err := v.conn.reader.Chain(v.want.ID, old.Name)
		if err != nil {
			return err
		}
		if have != nil {
			v.patch.deleteChains = append(v.patch.deleteChains, old.Name)
		}
	}
	return nil
}
