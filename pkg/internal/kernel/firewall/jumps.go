package firewall

import (
	"errors"
	"fmt"
	"slices"

	"github.com/coreos/go-iptables/iptables"
	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// movingComment marks the jump that stands in while the real one is moved.
const movingComment = "gangway: moving"

// editJumps puts GANGWAY-ADMIN first in FORWARD and GANGWAY-FORWARD last but
// for a closing catch-all, or removes a chain that has no rules to hold.
//
// It also reports whether the table is harmless as it stands: it is not the
// host's own, gangway has never written in it, and it drops nothing by default.
func (f *Filter) editJumps(want map[string][]rule) (edits []edit, harmless bool, err error) {
	forward, err := f.Chain("FORWARD")
	if err != nil {
		return nil, false, err
	}
	rules := slices.Clone(forward.Rules)
	for _, name := range []string{AdminChain, ForwardChain} {
		ours := func(r ruleset.Rule) bool { return r.Target == name && !r.Selective }
		jumps := slices.DeleteFunc(slices.Clone(rules), func(r ruleset.Rule) bool { return !ours(r) })
		stands := slices.IndexFunc(rules, ours)
		others := slices.DeleteFunc(slices.Clone(rules), ours)

		if len(want[name]) == 0 {
			if chain, _ := f.Chain(name); chain.Exists {
				edits = append(edits, edit{text: "firewall chain " + name + " has no owner", minor: true, apply: func(t *iptables.IPTables) error {
					return errors.Join(f.deleteJumps(t, jumps), t.DeleteChain(table, name))
				}})
			}
			rules = others
			continue
		}
		belongs, where := 0, "first"
		if name == ForwardChain {
			if belongs, err = f.closing(slices.DeleteFunc(slices.Clone(others), isAdminJump)); err != nil {
				return nil, false, err
			}
			if slices.ContainsFunc(others, isAdminJump) {
				belongs++
			}
			where = "last, ahead of any closing catch-all,"
			chain, _ := f.Chain(name)
			harmless = !f.Primary && !chain.Exists && !forward.Drops && belongs == len(others)
		}
		switch {
		case len(jumps) == 0:
			edits = append(edits, edit{text: "firewall chain FORWARD lacks the jump to " + name, apply: func(t *iptables.IPTables) error {
				return t.Insert(table, "FORWARD", belongs+1, "-j", name)
			}})
		case len(jumps) > 1 || stands != belongs || jumps[0].Comment != "":
			ahead := positionOf(rules, ours, belongs)
			edits = append(edits, edit{text: fmt.Sprintf("the jump to %s is not %s in firewall chain FORWARD", name, where), minor: true,
				apply: func(t *iptables.IPTables) error { return f.moveJump(t, name, jumps, ahead, belongs) }})
		}
		rules = slices.Insert(others, belongs, ruleset.Rule{Target: name, Jumps: true})
	}
	return edits, harmless, nil
}

func isAdminJump(r ruleset.Rule) bool { return r.Target == AdminChain && !r.Selective }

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
func (f *Filter) moveJump(t *iptables.IPTables, name string, old []ruleset.Rule, ahead, belongs int) error {
	standIn := ruleset.Rule{Target: name, Comment: movingComment}
	if err := t.Insert(table, "FORWARD", ahead+1, jumpSpec(standIn)...); err != nil {
		return err
	}
	if err := f.deleteJumps(t, old); err != nil {
		return err
	}
	if err := t.Insert(table, "FORWARD", belongs+1, "-j", name); err != nil {
		return err
	}
	f.chains = nil
	forward, err := f.Chain("FORWARD")
	if err != nil {
		return err
	}
	return f.deleteJumps(t, slices.DeleteFunc(slices.Clone(forward.Rules), func(r ruleset.Rule) bool { return r.Target != name || r.Comment != movingComment }))
}

// deleteJumps takes rules out of FORWARD, and never by number, as others write
// that chain too. iptables-nft cannot search a chain that holds a native rule,
// so there they go by handle, which leaves nothing in the table that it could not read.
func (f *Filter) deleteJumps(t *iptables.IPTables, jumps []ruleset.Rule) error {
	for _, jump := range jumps {
		var err error
		if f.Legacy {
			err = t.Delete(table, "FORWARD", jumpSpec(jump)...)
		} else {
			var conn nftables.Conn
			filter := &nftables.Table{Family: nftables.TableFamily(f.nftTable().Family), Name: table}
			err = errors.Join(conn.DelRule(&nftables.Rule{Table: filter, Chain: &nftables.Chain{Name: "FORWARD"}, Handle: jump.Handle}), conn.Flush())
		}
		if err != nil && !isNotExist(err) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the jump to %s: %w", jump.Target, err)
		}
	}
	return nil
}

func jumpSpec(jump ruleset.Rule) []string {
	if jump.Comment == "" {
		return []string{"-j", jump.Target}
	}
	return []string{"-m", "comment", "--comment", jump.Comment, "-j", jump.Target}
}

func isNotExist(err error) bool {
	e, ok := errors.AsType[*iptables.Error](err)
	return ok && e.IsNotExist()
}
