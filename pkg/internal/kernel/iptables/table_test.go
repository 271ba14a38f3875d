package iptables

import (
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

// enterNewNamespace gives the test's thread, which ends with it, a network of its own.
func enterNewNamespace(t *testing.T) ruleset.Reader {
	t.Helper()
	rig.NeedPrivilege(t)
	t.Setenv("XTABLES_LOCKFILE", filepath.Join(t.TempDir(), "lock"))
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		t.Fatalf("make a network namespace: %v", err)
	}
	reader, err := ruleset.Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(reader.Close)
	return reader
}

var outlines = []struct {
	text string
	want ruleset.Rule
}{
	{``, ruleset.Rule{}},
	{`-j DROP`, ruleset.Rule{Target: "DROP"}},
	{`-j ACCEPT`, ruleset.Rule{Target: "ACCEPT"}},
	{`-j RETURN`, ruleset.Rule{Target: "RETURN"}},
	{`-j REJECT`, ruleset.Rule{Target: "REJECT"}},
	{`-j EMPTY`, ruleset.Rule{Target: "EMPTY", Jumps: true}},
	{`-g EMPTY`, ruleset.Rule{Target: "EMPTY", Jumps: true, Goto: true}},
	{`-i eth0 -j DROP`, ruleset.Rule{Target: "DROP", Selective: true, In: "eth0"}},
	{`! -o eth+ -g EMPTY`, ruleset.Rule{Target: "EMPTY", Jumps: true, Goto: true, Selective: true}},
	{`-i eth0 -o eth1 -j DROP`, ruleset.Rule{Target: "DROP", Selective: true, In: "eth0", Out: "eth1"}},
	{`! -o eth1 -j DROP`, ruleset.Rule{Target: "DROP", Selective: true}},
	{`-o eth+ -j DROP`, ruleset.Rule{Target: "DROP", Selective: true}},
	{`-p udp -j DROP`, ruleset.Rule{Target: "DROP", Selective: true}},
	{`-m conntrack --ctstate NEW -j DROP`, ruleset.Rule{Target: "DROP", Selective: true}},
	{`-m limit --limit 3/min -j REJECT`, ruleset.Rule{Target: "REJECT", Limited: true}},
	{`-m comment --comment "a -j ACCEPT" -j DROP`, ruleset.Rule{Target: "DROP", Comment: "a -j ACCEPT"}},
}

func fill(t *testing.T, table *Table) (want []ruleset.Rule) {
	t.Helper()
	lines := []string{":FORWARD DROP [0:0]", ":EMPTY - [0:0]", ":OWN - [0:0]"}
	for _, o := range outlines {
		o.want.Counted = true
		lines, want = append(lines, "-A FORWARD "+o.text, "-A OWN "+o.text), append(want, o.want)
	}
	if err := table.Restore(lines); err != nil {
		t.Fatal(err)
	}
	return want
}

func TestEveryFlavourIsReadAlike(t *testing.T) {
	for _, table := range Tables(enterNewNamespace(t), "filter") {
		chain, err := table.Chain("FORWARD")
		if loaded, _ := table.Loaded(); loaded || chain.Exists || err != nil {
			t.Fatalf("%s: reading loaded the table (%v)", table.Flavour, err)
		}
		rules := fill(t, table)
		for name, want := range map[string]Chain{
			"FORWARD": {true, true, rules}, "OWN": {true, false, rules}, "EMPTY": {Exists: true}, "ABSENT": {},
		} {
			got, err := table.Chain(name)
			if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.IgnoreFields(ruleset.Rule{}, "Exprs", "Handle")); diff != "" || err != nil {
				t.Errorf("%s %s: %v (-want +got):\n%s", table.Flavour, name, err, diff)
			}
		}
		if names, err := table.ChainNames("E"); !slices.Equal(names, []string{"EMPTY"}) {
			t.Errorf("%s has the chains %q (%v)", table.Flavour, names, err)
		}
		if has, lacks := table.MissingModule("comment", "conntrack"), table.MissingModule("comment", "unknown"); has != "" || lacks != "xt_unknown" {
			t.Errorf("%s: the missing modules are %q and %q", table.Flavour, has, lacks)
		}
	}
}

func TestLegacyDigestSeesRulesAndNotCounters(t *testing.T) {
	reader := enterNewNamespace(t)
	for _, f := range []Flavour{{Legacy: true}, {IPv6: true, Legacy: true}} {
		table := Open(reader, f, "filter")
		change := func(lines ...string) (noticed bool) {
			before := LegacyDigest()
			if err := table.Restore(lines); err != nil {
				t.Fatal(err)
			}
			return LegacyDigest() != before
		}
		for _, c := range []struct {
			line           string
			noticed, drops bool
		}{
			{"-A FORWARD -p tcp --dport 80 -j DROP", true, false},
			{"-R FORWARD 1 -p tcp --dport 81 -j DROP", true, false},
			{"-R FORWARD 1 -p tcp --dport 81 -j ACCEPT", true, false},
			{"-R FORWARD 1 -i a -p tcp --dport 81 -j ACCEPT", true, false},
			{"-R FORWARD 1 -i a -p tcp --dport 81 -j ACCEPT -c 18446744073709551615 18446744073709551615", false, false},
			{"-P INPUT DROP", true, false},
			{"-P FORWARD DROP", true, true},
			{"-N EMPTY", true, true},
		} {
			noticed := change(c.line)
			if drops, err := table.ForwardDrops(); noticed != c.noticed || drops != c.drops || err != nil {
				t.Errorf("%s %s: noticed %t, FORWARD drops %t (%v)", f, c.line, noticed, drops, err)
			}
		}
	}
}

func TestListChainsPrintsOnlyThoseOfNft(t *testing.T) {
	table := Open(enterNewNamespace(t), Flavour{}, "filter")
	fill(t, table)
	listing, err := table.ListChains("OWN", "ABSENT", "EMPTY")
	if err != nil || len(listing.Chains) != 2 || len(listing.Chains["OWN"]) != len(outlines) {
		t.Errorf("got %+v, %v", listing, err)
	}
}

// The kernel sends such a chain in many parts.
func TestLongChainIsMeasuredAndReadInOrder(t *testing.T) {
	table := Open(enterNewNamespace(t), Flavour{}, "filter")
	lines, want := []string{":LONG - [0:0]"}, []string{}
	for i := range 500 {
		lines, want = append(lines, "-I LONG -m comment --comment "+strconv.Itoa(i)), append(want, strconv.Itoa(499-i))
	}
	if err := table.Restore(lines); err != nil {
		t.Fatal(err)
	}
	for rules, want := range map[int]bool{499: true, 500: false} {
		if got, err := table.Longer("LONG", rules); got != want || err != nil {
			t.Errorf("longer than %d rules: %t, %v", rules, got, err)
		}
	}
	chain, err := table.Chain("LONG")
	if !slices.EqualFunc(chain.Rules, want, func(r ruleset.Rule, comment string) bool { return r.Comment == comment }) {
		t.Errorf("read %d rules, or in another order (%v)", len(chain.Rules), err)
	}
}
