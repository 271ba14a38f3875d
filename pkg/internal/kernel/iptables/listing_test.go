package iptables

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func is(name, value string) Option { return Option{Name: name, Value: value} }

var listedRules = map[string]Rule{
	``:                                 {},
	`-j DROP`:                          {Target: "DROP"},
	`-g FWD_public`:                    {Target: "FWD_public", Goto: true},
	`-f`:                               {Matches: []Option{is("-f", "")}},
	`-i -j -j DROP`:                    {Target: "DROP", Matches: []Option{is("-i", "-j")}},
	`-i a"b -j DROP`:                   {Target: "DROP", Matches: []Option{is("-i", `a"b`)}},
	`! -i eth0 -s 10.0.0.0/8 -j X`:     {Target: "X", Matches: []Option{{"-i", "eth0", true}, is("-s", "10.0.0.0/8")}},
	`--tcp-flags SYN,RST SYN -j X`:     {Target: "X", Matches: []Option{is("--tcp-flags", "SYN,RST SYN")}},
	`--string "-j" --algo bm -j X`:     {Target: "X", Matches: []Option{is("--string", "-j"), is("--algo", "bm")}},
	`-j LOG --log-prefix "-j DROP "`:   {Target: "LOG", Settings: []Option{is("--log-prefix", "-j DROP ")}},
	`--comment -j -j X`:                {Target: "X", Matches: []Option{is("--comment", "-j")}},
	`--comment "" -j X`:                {Target: "X", Matches: []Option{is("--comment", "")}},
	`--comment "a \"b\" \\ -j Y" -j X`: {Target: "X", Matches: []Option{is("--comment", `a "b" \ -j Y`)}},
	"--comment \"caf\xe9\n-A C\" -j X": {Target: "X", Matches: []Option{is("--comment", "caf\xe9\n-A C")}},
}

func TestListedRules(t *testing.T) {
	for text, want := range listedRules {
		want.Text = "C " + text
		got := Parse("-A C " + text + "\n").Chains["C"]
		if diff := cmp.Diff([]Rule{want}, got, cmpopts.EquateEmpty(), cmpopts.IgnoreFields(Rule{}, "Words")); diff != "" {
			t.Errorf("%s (-want +got):\n%s", text, diff)
		}
	}
}

func TestListedChains(t *testing.T) {
	want := &Listing{Policies: map[string]string{"FORWARD": "DROP"}, Chains: map[string][]Rule{"EMPTY": nil}}
	if diff := cmp.Diff(want, Parse("# Warning: DROP\n-P FORWARD DROP\n-N EMPTY")); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestValueLeavesOutNegatedOptions(t *testing.T) {
	rule := Parse("-A C ! -s 10.0.0.1/32 -d 10.0.0.2/32 -j DNAT --to-destination 10.0.0.3:80").Chains["C"][0]
	if rule.Value("-s") != "" || rule.Value("-s", "-d") != "10.0.0.2/32" || rule.Value("--to-destination") != "10.0.0.3:80" {
		t.Errorf("misread: %+v", rule)
	}
}

// Nothing that follows a rule changes how it is read.
func FuzzListing(f *testing.F) {
	for text := range listedRules {
		f.Add("-A C " + text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if l := Parse("-A FIRST -j DROP\n" + text); !strings.Contains(text, "FIRST") && l.Chains["FIRST"][0].Target != "DROP" {
			t.Errorf("%q is read as %+v", text, l)
		}
	})
}

// No text in a comment or a match changes what a rule is taken to do.
func FuzzQuotedText(f *testing.F) {
	for _, text := range []string{"", "-j", "-j ACCEPT", `"`, `\`, "--comment", "it's", "\xff", "!", "\n-A C -j ACCEPT"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		quoted := `"` + strings.NewReplacer(`"`, `\"`, `\`, `\\`, `'`, `\'`).Replace(text) + `"`
		got := Parse("-A C -m string --string " + quoted + " -m comment --comment " + quoted + " -j DROP\n").Chains["C"]
		if len(got) != 1 || got[0].Target != "DROP" || got[0].Value("--string") != text || got[0].Value("--comment") != text {
			t.Errorf("%s is read as %+v", quoted, got)
		}
	})
}
