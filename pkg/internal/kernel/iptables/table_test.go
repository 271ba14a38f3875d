package iptables

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"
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
	{`-i eth0 -j DROP`, ruleset.Rule{Target: "DROP", Selective: true}},
	{`! -o eth+ -g EMPTY`, ruleset.Rule{Target: "EMPTY", Jumps: true, Goto: true, Selective: true}},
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
		if names, err := table.ChainNames(); !slices.Contains(names, "EMPTY") || slices.Contains(names, "ERROR") {
			t.Errorf("%s has the chains %q (%v)", table.Flavour, names, err)
		}
		if has, lacks := table.MissingModule("comment", "conntrack"), table.MissingModule("comment", "unknown"); has != "" || lacks != "xt_unknown" {
			t.Errorf("%s: the missing modules are %q and %q", table.Flavour, has, lacks)
		}
	}
}

// The figures are C's sizeof and offsetof.
func TestLayout(t *testing.T) {
	want4, want6 := [2]int{96, 112}, [2]int{152, 168}
	if runtime.GOARCH == "386" {
		want6 = [2]int{148, 164}
	}
	for ipv6, want := range map[bool][2]int{false: want4, true: want6} {
		if l := layoutOf(ipv6, counterAlignment); [2]int{l.countersAt, l.matchesAt} != want {
			t.Errorf("the layout is %+v, want counters and matches at %v", l, want)
		}
	}
}

// The seed is a table as an x86-64 kernel holds it.
func FuzzImage(f *testing.F) {
	seed, err := os.ReadFile("testdata/filter.bin")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(seed[:infoSize], seed[infoSize:])
	f.Add([]byte{}, seed[infoSize:len(seed)-1])
	f.Fuzz(func(t *testing.T, info, entries []byte) {
		m := image{layoutOf(false, 8), append(info, make([]byte, infoSize)...), slices.Clone(entries)}
		before, _ := m.chains()
		m.clearCounters()
		if after, _ := m.chains(); !cmp.Equal(before, after) {
			t.Errorf("without its counters %+v is read as %+v", before, after)
		}
	})
}
