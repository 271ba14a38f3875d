package firewall

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

var listedRules = map[string]ruleset.Rule{
	``:        {},
	`-j DROP`: {Target: "DROP"},
	`-j REJECT --reject-with icmp-host-prohibited`: {Target: "REJECT"},
	`-j ufw-reject-forward`:                        {Target: "ufw-reject-forward", Jumps: true},
	`-g FWD_public`:                                {Target: "FWD_public", Jumps: true, Goto: true},
	`-i eth0 -j DROP`:                              {Target: "DROP", Selective: true},
	`! -i eth0 ! -s 10.0.0.0/8 -j DROP`:            {Target: "DROP", Selective: true},
	`-f -j DROP`:                                   {Target: "DROP", Selective: true},
	`-f`:                                           {Selective: true},
	`-p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS`:   {Target: "TCPMSS", Selective: true},
	`-m physdev --physdev-is-bridged -j ACCEPT`:         {Target: "ACCEPT", Selective: true},
	`-m string --string "-j" --algo bm -j DROP`:         {Target: "DROP", Selective: true},
	`-m limit --limit 3/min --limit-burst 10 -j LOG`:    {Target: "LOG", Limited: true},
	`-j LOG --log-prefix "-j DROP "`:                    {Target: "LOG"},
	`-m comment --comment word -j DROP`:                 {Target: "DROP", Comment: "word"},
	`-m comment --comment -j -j DROP`:                   {Target: "DROP", Comment: "-j"},
	`-m comment --comment "" -j DROP`:                   {Target: "DROP"},
	`-m comment --comment "a \"b\" \\ -j ACCEPT" -j X`:  {Target: "X", Jumps: true, Comment: `a "b" \ -j ACCEPT`},
	`-m recent --set -m comment --comment c -j RETURN`:  {Target: "RETURN", Selective: true, Comment: "c"},
	"-m comment --comment \"caf\xe9\" -j GANGWAY-ADMIN": {Target: AdminChain, Jumps: true, Comment: "caf\xe9"},
}

// listed returns a chain that holds the rules, as iptables -S prints them.
func listed(rules ...string) Chain {
	var lines []string
	for _, rule := range rules {
		lines = append(lines, "-A CHAIN "+rule)
	}
	return parseListing(lines)
}

func TestListedRules(t *testing.T) {
	for text, want := range listedRules {
		if diff := cmp.Diff([]ruleset.Rule{want}, listed(text).Rules); diff != "" {
			t.Errorf("%s (-want +got):\n%s", text, diff)
		}
	}
}

func TestListedPolicy(t *testing.T) {
	for line, drops := range map[string]bool{"-P FORWARD DROP": true, "-P FORWARD ACCEPT": false, "-N DROP": false, "# Warning: DROP": false} {
		if chain := parseListing([]string{line}); !chain.Exists || chain.Drops != drops || len(chain.Rules) > 0 {
			t.Errorf("%s is read as %+v", line, chain)
		}
	}
}

// Whatever a line holds, it is one rule: positions in FORWARD count on that.
func FuzzListing(f *testing.F) {
	for text := range listedRules {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rules := listed("-j FIRST", text, "-j LAST").Rules
		if len(rules) != 3 || rules[0].Target != "FIRST" || rules[2].Target != "LAST" {
			t.Errorf("%q is read as %+v", text, rules)
		}
	})
}

// No text in a comment or a match changes what a rule is taken to do.
func FuzzQuotedText(f *testing.F) {
	for _, text := range []string{"", "-j", "-j ACCEPT", `"`, `\`, "--comment", "it's", "\xff"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		quoted := `"` + strings.NewReplacer(`"`, `\"`, `\`, `\\`, `'`, `\'`).Replace(text) + `"`
		got := listed("-m comment --comment "+quoted+" -j DROP", "-m string --string "+quoted+" --algo bm -j DROP").Rules
		if diff := cmp.Diff([]ruleset.Rule{{Target: "DROP", Comment: text}, {Target: "DROP", Selective: true}}, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", quoted, diff)
		}
	})
}
