package firewall

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// movingComment marks the jump that stands in while the real one is moved.
const movingComment = "gangway: moving"

// editJumps puts GANGWAY-ADMIN first in FORWARD and GANGWAY-FORWARD last but
// for a closing catch-all, or removes a chain that has no rules to hold.
func (f filter) editJumps(want rules) ([]edit, error) {
	forward, err := f.read("FORWARD")
	if err != nil {
		return nil, err
	}
	var edits []edit
	var missing script
	insertMissing := sync.OnceValue(func() error { return f.run(missing) })
	standing := forward.Rules
	for _, name := range []string{AdminChain, ForwardChain} {
		jump := ruleset.Rule{Target: name, Jumps: true}
		ours := func(r ruleset.Rule) bool { return r.Target == name && !r.Selective }
		jumps := slices.DeleteFunc(slices.Clone(standing), func(r ruleset.Rule) bool { return !ours(r) })
		others := slices.DeleteFunc(slices.Clone(standing), ours)

		if len(want[name]) == 0 {
			if chain, _ := f.read(name); chain.Exists {
				edits = append(edits, edit{text: "firewall chain " + name + " has no owner", minor: true, apply: func() error {
					return errors.Join(f.deleteJumps(jumps), f.table.DeleteChain(name), f.deleteOldLists(want))
				}})
			}
			standing = others
			continue
		}
		belongs, where := 0, "first"
		if name == ForwardChain {
			passed := standing[:max(slices.IndexFunc(standing, ours), 0)]
			belongs, err = f.closing(withoutAdminJumps(others), len(withoutAdminJumps(passed)))
			if err != nil {
				return nil, err
			}
			if slices.ContainsFunc(others, isAdminJump) {
				belongs++
			}
			where = "last, ahead of any closing catch-all,"
		}
		switch {
		case len(jumps) == 0:
			missing.lines = append(missing.lines, fmt.Sprintf("-I FORWARD %d -j %s", belongs+1, name))
			edits = append(edits, edit{text: "firewall chain FORWARD lacks the jump to " + name, apply: insertMissing})
		case len(jumps) > 1 || slices.IndexFunc(standing, ours) != belongs || jumps[0].Comment != "":
			ahead := positionOf(standing, ours, belongs)
			edits = append(edits, edit{text: fmt.Sprintf("the jump to %s is not %s in firewall chain FORWARD", name, where), minor: true,
				apply: func() error { return f.moveJump(jump, jumps, ahead, belongs) }})
		}
		standing = slices.Insert(others, belongs, jump)
	}
	return edits, nil
}

func isAdminJump(r ruleset.Rule) bool { return r.Target == AdminChain && !r.Selective }

func withoutAdminJumps(rules []ruleset.Rule) []ruleset.Rule {
	return slices.DeleteFunc(slices.Clone(rules), isAdminJump)
}

// positionOf returns how many of rules lead up to and include the count-th that is not ours.
func positionOf(rules []ruleset.Rule, ours func(ruleset.Rule) bool, count int) int {
	at := 0
	for ; count > 0; at++ {
		if !ours(rules[at]) {
			count--
		}
	}
	return at
}

// moveJump replaces old with one jump at belongs, leaving no moment without a
// jump.
func (f filter) moveJump(jump ruleset.Rule, old []ruleset.Rule, ahead, belongs int) error {
	if err := f.table.InsertJump("FORWARD", ahead, ruleset.Rule{Target: jump.Target, Comment: movingComment}); err != nil {
		return err
	}
	if err := f.deleteJumps(old); err != nil {
		return err
	}
	if err := f.table.InsertJump("FORWARD", belongs, jump); err != nil {
		return err
	}
	forward, err := f.read("FORWARD")
	if err != nil {
		return err
	}
	return f.deleteJumps(slices.DeleteFunc(slices.Clone(forward.Rules), func(r ruleset.Rule) bool { return r.Target != jump.Target || r.Comment != movingComment }))
}

func (f filter) deleteJumps(jumps []ruleset.Rule) error {
	for _, jump := range jumps {
		if err := f.table.DeleteJump("FORWARD", jump); err != nil {
			return err
		}
	}
	return nil
}
