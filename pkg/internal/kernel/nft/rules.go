package nft

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// keeps reports whether r is another program's rule that may stay in c. VPN
// clients such as NetBird put an accept for their own link into every input and
// forward chain, and put it back if it goes. Behind c's rules it changes nothing.
func (c Chain) keeps(r ruleset.Rule) bool {
	_, ours := Label(r.Comment)
	return !ours && r.Target == "ACCEPT" && r.Selective &&
		c.Type == "filter" && (c.Hook == unix.NF_INET_FORWARD || c.Hook == unix.NF_INET_LOCAL_IN)
}

// compareRules changes a chain in place: a rule that is right stays where it is, and
// so does one that is spared. New ones go behind the last that stays.
func (v *comparison) compareRules(c Chain, have []ruleset.Rule) {
	comments, places := make([]string, len(c.Rules)), map[string][]int{}
	for i, r := range c.Rules {
		comments[i] = r.Comment()
		label, _ := Label(comments[i])
		places[label] = append(places[label], i)
	}
	bypassed := c.bypassed(have)
	rewrite := bypassed || v.replaces

	// next is the first of c's rules that has no place yet, and last the handle of the last rule that stays.
	next, last := 0, uint64(0)
	insert := func(upTo int) {
		if next < upTo {
			v.patch.insertions = append(v.patch.insertions, insertion{c, last, c.Rules[next:upTo]})
			next = upTo
		}
	}
	found := map[string]ruleFinding{}
	var extra []ruleset.Rule
	for _, r := range have {
		label, ours := Label(r.Comment)
		at := placeOf(r, places[label], comments, next)
		switch {
		case c.keeps(r):
			continue
		case at < 0 && ours && v.want.Spared.hasRule(label):
			last = r.Handle
			continue
		case at < 0:
			extra = append(extra, r)
		case comments[at] != r.Comment || !c.Rules[at].Equal(r):
			found[comments[at]] = edited
			insert(at + 1)
		case rewrite:
			found[r.Comment] = max(found[r.Comment], right)
			insert(at + 1)
		default:
			found[r.Comment] = max(found[r.Comment], right)
			insert(at)
			next, last = at+1, r.Handle
			continue
		}
		v.patch.deletions = append(v.patch.deletions, deletion{c, r.Handle})
	}
	insert(len(c.Rules))

	if _, wasRead := v.have.rules[c.Name]; wasRead { // or else the chain itself is the fault
		v.reportRules(c, comments, found, extra, bypassed)
	}
}

// ruleFinding is what a chain has of one of the rules that it should have.
type ruleFinding int

const (
	absent ruleFinding = iota
	right
	edited
)

// placeOf returns which of a chain's rules from next on r stands for, or -1.
// places are those that have its label.
func placeOf(r ruleset.Rule, places []int, comments []string, next int) int {
	first, _ := slices.BinarySearch(places, next)
	for _, at := range places[first:] {
		if comments[at] == r.Comment {
			return at
		}
	}
	if first < len(places) && !slices.Contains(comments, r.Comment) {
		return places[first]
	}
	return -1
}

// bypassed reports whether another program's accept stands ahead of any other rule.
func (c Chain) bypassed(have []ruleset.Rule) bool {
	first := slices.IndexFunc(have, c.keeps)
	return first >= 0 && slices.ContainsFunc(have[first:], func(r ruleset.Rule) bool { return !c.keeps(r) })
}

func (v *comparison) reportRules(c Chain, comments []string, found map[string]ruleFinding, extra []ruleset.Rule, bypassed bool) {
	fault := func(f drift.Fault, format string, args ...any) {
		f.Done = fmt.Sprintf("corrected chain %s of nftables table %s", c.Name, v.want.ID)
		v.fault(f, "chain %s of nftables table %s %s", c.Name, v.want.ID, fmt.Sprintf(format, args...))
	}
	moved := false
	for _, r := range extra {
		switch label, ours := Label(r.Comment); {
		case !ours:
			fault(drift.Fault{Added: true}, "has a rule that gangway did not write")
		case slices.Contains(comments, r.Comment):
			moved, found[r.Comment] = true, max(found[r.Comment], right)
		default:
			fault(drift.Fault{Minor: true}, "has the rule %q, which has no owner", label)
		}
	}
	for i, comment := range comments {
		switch label, _ := Label(comment); found[comment] {
		case absent:
			fault(drift.Fault{Network: c.Rules[i].Network}, "lacks the rule %q", label)
		case edited:
			fault(drift.Fault{Network: c.Rules[i].Network}, "has the rule %q, but it was edited", label)
		}
	}
	if moved {
		fault(drift.Fault{}, "has its rules out of order")
	}
	if bypassed {
		fault(drift.Fault{Minor: true}, "has another program's accept ahead of gangway's rules, which lets packets past them")
	}
}
