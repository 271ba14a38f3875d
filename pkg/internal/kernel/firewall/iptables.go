package firewall

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/coreos/go-iptables/iptables"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// maxRounds bounds how often a mend starts over. A jump that is still out of
// place then is moved by the next ADD or repair.
const maxRounds = 8

// Require fails if the host lacks a firewall that n's conflist names.
func Require(n *state.Network) error {
	for _, ipv6 := range []bool{false, true} {
		if n.Firewall.NeedsIptables && len(n.Prefixes(ipv6)) > 0 && findProgram(command(ipv6)) == "" {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				`%s is not installed, but iptablesAdminChainName or backend "iptables" needs it; install it, or remove the key`, command(ipv6))
		}
	}
	if n.Firewall.Backend == config.BackendFirewalld {
		return requireFirewalld()
	}
	return nil
}

// Verify compares every firewall on the host with what plan's networks need.
// Its mends note in plan what they add to firewalld.
func Verify(reader ruleset.Reader, plan *state.Plan) ([]drift.Fault, error) {
	var faults []drift.Fault
	for _, ipv6 := range []bool{false, true} {
		filters, err := Filters(reader, ipv6)
		if err != nil {
			return nil, err
		}
		want := wanted(plan.Networks, ipv6)
		for _, f := range filters {
			if f.Program == "" {
				continue
			}
			found, err := f.verify(want)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", f, err)
			}
			faults = append(faults, found...)
		}
	}
	found, err := verifyFirewalld(reader, plan)
	return append(faults, found...), err
}

// StandingAdminChain returns the admin chain that the host's rules send n's
// traffic to, or "" if none can be read.
func StandingAdminChain(reader ruleset.Reader, n config.Network) string {
	comments := []string{rule{network: n.Name, match: []string{"-i", n.Bridge}}.comment(), rule{network: n.Name}.comment()}
	for _, ipv6 := range []bool{false, true} {
		filters, _ := Filters(reader, ipv6)
		for _, f := range filters {
			chain, _ := f.Chain(AdminChain)
			if at := slices.IndexFunc(chain.Rules, func(r ruleset.Rule) bool { return r.Jumps && slices.Contains(comments, r.Comment) }); at >= 0 {
				return chain.Rules[at].Target
			}
		}
	}
	return ""
}

// An edit is a difference in a filter table, calls that end one, or both.
type edit struct {
	network string
	text    string
	minor   bool
	apply   func(*iptables.IPTables) error
}

func (f *Filter) verify(want map[string][]rule) ([]drift.Fault, error) {
	edits, harmless, err := f.edits(want)
	if err != nil {
		return nil, err
	}
	// The edits count on each other's order, so they are one mend.
	mend := sync.OnceValue(func() error { return f.mend(want, edits) })
	var faults []drift.Fault
	for _, e := range edits {
		if e.text != "" {
			faults = append(faults, drift.Fault{
				Piece: drift.Firewall, Network: e.network, Text: fmt.Sprintf("%s: %s", f, e.text), Minor: e.minor || harmless, Mend: mend,
			})
		}
	}
	return faults, nil
}

func (f *Filter) edits(want map[string][]rule) (edits []edit, harmless bool, err error) {
	if edits, err = f.editChains(want); err != nil {
		return nil, false, err
	}
	jumps, harmless, err := f.editJumps(want)
	return append(edits, jumps...), harmless, err
}

// mend applies edits. iptables places a rule by number, so if another program
// changed FORWARD meanwhile, as kube-proxy and Docker do when they start, a jump
// may have been misplaced or refused, and the edits are worked out again.
func (f *Filter) mend(want map[string][]rule, edits []edit) error {
	before, err := f.foreignRules()
	for round := 1; err == nil; round++ {
		failed := f.apply(edits)
		f.chains, f.loaded = nil, true
		var after []string
		if after, err = f.foreignRules(); err != nil || round == maxRounds || slices.Equal(before, after) {
			return cmp.Or(failed, err)
		}
		before = after
		edits, _, err = f.edits(want)
	}
	return err
}

func (f *Filter) apply(edits []edit) error {
	tool, err := f.iptables()
	for _, e := range edits {
		if err == nil && e.apply != nil {
			err = e.apply(tool)
		}
	}
	return err
}

// foreignRules returns the targets of other programs' rules in FORWARD.
func (f *Filter) foreignRules() ([]string, error) {
	forward, err := f.Chain("FORWARD")
	var targets []string
	for _, r := range forward.Rules {
		if r.Target != AdminChain && r.Target != ForwardChain {
			targets = append(targets, r.Target)
		}
	}
	return targets, err
}

// editChains makes gangway's two chains hold want. It rewrites those that differ
// in one transaction, so that traffic never finds one short of a rule.
func (f *Filter) editChains(want map[string][]rule) ([]edit, error) {
	var edits []edit
	var declarations, rules []string
	created := map[string]bool{"ACCEPT": true}
	for _, name := range []string{AdminChain, ForwardChain} {
		chain, err := f.Chain(name)
		if err != nil {
			return nil, err
		}
		before, extra := len(edits), slices.Clone(chain.Rules)
		for _, r := range want[name] {
			if at := slices.IndexFunc(extra, func(have ruleset.Rule) bool { return have.Comment == r.comment() && have.Target == r.target }); at >= 0 {
				extra = slices.Delete(extra, at, at+1)
				continue
			}
			edits = append(edits, edit{network: r.network, text: fmt.Sprintf("firewall chain %s lacks the rule %q -j %s", name, r.comment(), r.target)})
			if !created[r.target] {
				created[r.target] = true
				edits = append(edits, createChain(r.target))
			}
		}
		for _, have := range extra {
			edits = append(edits, edit{
				text:  fmt.Sprintf("firewall chain %s has the rule %q -j %s, which has no owner", name, have.Comment, have.Target),
				minor: have.Target != "DROP" && have.Target != "REJECT" && have.Target != "RETURN",
			})
		}
		if len(edits) > before {
			declarations = append(declarations, ":"+name+" - [0:0]") // which makes the chain, or empties it
			for _, r := range want[name] {
				rules = append(rules, r.line(name))
			}
		}
	}
	if len(edits) > 0 {
		edits = append(edits, edit{apply: func(*iptables.IPTables) error {
			return Restore(f.IPv6, f.Legacy, table, append(declarations, rules...))
		}})
	}
	return edits, nil
}

// createChain makes a chain unless it exists. go-iptables' own test for that
// misreads a chain that holds a native rule.
func createChain(name string) edit {
	const exists = 1
	return edit{apply: func(t *iptables.IPTables) error {
		err := t.NewChain(table, name)
		if e, ok := errors.AsType[*iptables.Error](err); ok && e.ExitStatus() == exists {
			return nil
		}
		return err
	}}
}
