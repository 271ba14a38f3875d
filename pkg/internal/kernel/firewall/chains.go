package firewall

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// match pairs the rules that a chain should have with those that it has. It
// returns which of want stand there, and the positions of the other rules.
func match(want []rule, have []ruleset.Rule) (stands []bool, extra []int) {
	places := map[[2]string][]int{}
	for i, r := range want {
		key := [2]string{r.comment(), r.target}
		places[key] = append(places[key], i)
	}
	stands = make([]bool, len(want))
	for at, r := range have {
		key := [2]string{r.Comment, r.Target}
		if len(places[key]) == 0 {
			extra = append(extra, at)
			continue
		}
		stands[places[key][0]], places[key] = true, places[key][1:]
	}
	return stands, extra
}

// script is the input of one iptables-restore.
type script struct {
	// chains are made, or emptied, before the lines run.
	chains, lines []string
}

func (f filter) run(s script) error {
	var all []string
	for _, name := range s.chains {
		all = append(all, ":"+name+" - [0:0]")
	}
	all = append(all, s.lines...)
	if len(all) == 0 {
		return nil
	}
	return f.table.Restore(all)
}

// editChains makes gangway's chains hold want. It rewrites those that differ in
// one transaction, so that traffic never finds one short of a rule.
func (f filter) editChains(want rules) ([]edit, error) {
	var edits []edit
	var s script
	for _, name := range []string{AdminChain, ForwardChain} {
		chain, err := f.read(name)
		if err != nil {
			return nil, err
		}
		stands, extra := match(want[name], chain.Rules)
		for i, r := range want[name] {
			intact, err := f.writeList(&s, r.list)
			switch {
			case err != nil:
				return nil, err
			case !stands[i]:
				edits = append(edits, edit{
					network: r.network, address: r.address, text: fmt.Sprintf("firewall chain %s lacks the rule %q -j %s", name, r.comment(), r.target),
					apply: func() error { return f.ensureTarget(r) },
				})
			case !intact:
				edits = append(edits, edit{network: r.network, text: fmt.Sprintf("the list of addresses in firewall chain %s has been changed", r.target)})
			}
		}
		for _, at := range extra {
			have := chain.Rules[at]
			edits = append(edits, edit{
				text:  fmt.Sprintf("firewall chain %s has the rule %q -j %s, which has no owner", name, have.Comment, have.Target),
				minor: have.Target != "DROP" && have.Target != "REJECT" && have.Target != "RETURN",
			})
		}
		if len(extra) > 0 || slices.Contains(stands, false) {
			s.chains = append(s.chains, name)
			for _, r := range want[name] {
				s.lines = append(s.lines, "-A "+name+" "+r.text())
			}
		}
	}
	if len(edits) > 0 {
		edits = append(edits, edit{apply: func() error { return f.run(s) }}, edit{apply: func() error { return f.deleteOldLists(want) }})
	}
	return edits, nil
}

// ensureTarget makes the admin chain that r jumps to, if it does.
func (f filter) ensureTarget(r rule) error {
	if r.target == "ACCEPT" || r.target == "DROP" || r.list != nil {
		return nil
	}
	return f.table.EnsureChain(r.target)
}

// writeList adds to s those chains of a list that the table lacks or has
// otherwise, and reports whether there are none.
func (f filter) writeList(s *script, list *listChain) (intact bool, err error) {
	intact = true
	for _, c := range list.all() {
		have, err := f.read(c.name)
		if err != nil {
			return false, err
		}
		if slices.EqualFunc(c.branches, have.Rules, func(b branch, r ruleset.Rule) bool { return r.Target == b.target() }) {
			continue
		}
		intact = false
		if !slices.Contains(s.chains, c.name) { // two networks may have one list
			s.chains, s.lines = append(s.chains, c.name), append(s.lines, c.lines()...)
		}
	}
	return intact, nil
}

// deleteOldLists deletes the chains of the lists that are not in want.
func (f filter) deleteOldLists(want rules) error {
	used := map[string]bool{}
	for _, r := range want[ForwardChain] {
		if r.list == nil && strings.HasPrefix(r.target, listPrefix) {
			return nil // a network with lost settings has a list, whose chains are not known
		}
		for _, c := range r.list.all() {
			used[c.name] = true
		}
	}
	names, err := f.table.ChainNames(listPrefix)
	if err != nil {
		return err
	}
	var s script
	for _, name := range names {
		if !used[name] {
			s.chains, s.lines = append(s.chains, name), append(s.lines, "-X "+name)
		}
	}
	return f.run(s)
}

// clearChains makes gangway's two chains, and takes out of them what is not in want.
func (f filter) clearChains(want rules) error {
	var s script
	for _, name := range []string{AdminChain, ForwardChain} {
		chain, err := f.read(name)
		if err != nil {
			return err
		}
		if !chain.Exists {
			s.chains = append(s.chains, name)
		}
		_, extra := match(want[name], chain.Rules)
		for _, at := range slices.Backward(extra) {
			s.lines = append(s.lines, fmt.Sprintf("-D %s %d", name, at+1))
		}
	}
	if err := f.run(s); err != nil {
		return err
	}
	return f.deleteOldLists(want)
}

// addRules inserts the missing rules of one network, each in its place, in one transaction.
func (f filter) addRules(want rules, network string) error {
	var s script
	for _, name := range []string{AdminChain, ForwardChain} {
		chain, err := f.read(name)
		if err != nil {
			return err
		}
		stands, _ := match(want[name], chain.Rules)
		ahead := 0
		for i, r := range want[name] {
			if r.network == network {
				if _, err := f.writeList(&s, r.list); err != nil {
					return err
				}
			}
			switch {
			case stands[i]:
				ahead++
			case r.network == network:
				if err := f.ensureTarget(r); err != nil {
					return err
				}
				ahead++
				s.lines = append(s.lines, fmt.Sprintf("-I %s %d %s", name, ahead, r.text()))
			}
		}
	}
	return f.run(s)
}
