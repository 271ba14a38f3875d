package files

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

func FuzzParse(f *testing.F) {
	f.Add(example)
	f.Add(`{"policies": [{"name": "a\n", "select": {"job": "\u0000"}, "ingress": [{"from": [{}], "ports": [1e3, "9-1"]}], "x": null}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		set, err := Parse(source(text))
		refused := false
		for _, fault := range Inspect(source(text), []string{"net"}) {
			refused = refused || !fault.Warning
			if fault.Line < 1 || fault.Column < 1 || fault.Line > len(text)+1 || strings.ContainsAny(fault.Message, "\r\n") {
				t.Errorf("not one line with a place: %q", fault.Error())
			}
		}
		if refused != (err != nil) {
			t.Fatalf("Inspect refuses it: %t, and Parse says %v", refused, err)
		}
		if err != nil {
			return
		}
		// Whatever is accepted has lost no policy and no rule.
		var plain struct {
			Policies []struct{ Ingress, Egress []any }
		}
		if err := json.Unmarshal([]byte(strings.TrimPrefix(text, "\ufeff")), &plain); err != nil || len(plain.Policies) != len(set.Policies) {
			t.Fatalf("encoding/json finds %d policies, and Parse %d: %v", len(plain.Policies), len(set.Policies), err)
		}
		for i, p := range set.Policies {
			for d, rules := range [][]any{policy.Ingress: plain.Policies[i].Ingress, policy.Egress: plain.Policies[i].Egress} {
				if p.Limits[d] != (rules != nil) || len(p.Rules[d]) != len(rules) {
					t.Errorf("policy %d has the rules %+v for %v", i, p.Rules[d], rules)
				}
			}
		}
	})
}
