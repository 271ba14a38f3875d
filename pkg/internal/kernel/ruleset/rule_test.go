package ruleset

import (
	"strings"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

func TestComment(t *testing.T) {
	for data, want := range map[string]string{
		"":                                    "",
		"\x00\x03hi\x00":                      "hi",
		"\x01\x01x\x00\x03hi\x00":             "hi",
		"frwacceptiif":                        "", // NetBird's
		"\x00\x09short":                       "",
		"\x00":                                "",
		"\x00\xfe" + strings.Repeat("a", 254): strings.Repeat("a", 254),
	} {
		if got := Comment([]byte(data)); got != want {
			t.Errorf("%q has the comment %q, want %q", data, got, want)
		}
	}
}

// No user data or message panics, and user data never changes what a rule does.
func FuzzRule(f *testing.F) {
	drop, err := expr.Marshal(unix.NFPROTO_INET, &expr.Verdict{Kind: expr.VerdictDrop})
	if err != nil {
		f.Fatal(err)
	}
	dropping := func(data []byte) nlquery.Attrs {
		return nlquery.Attrs{}.Nest(unix.NFTA_RULE_EXPRESSIONS, nlquery.Attrs{}.Nest(unix.NFTA_LIST_ELEM, drop)).Put(unix.NFTA_RULE_USERDATA, data...)
	}
	f.Add([]byte{})
	f.Add([]byte("frwacceptiif"))
	f.Add([]byte(dropping(userdata.AppendString(nil, userdata.TypeComment, "text"))))
	f.Fuzz(func(t *testing.T, data []byte) {
		parseChain(data)
		parseRule(data)
		if rule := parseRule(dropping(data)); rule.Target != "DROP" || rule.Selective || !strings.Contains(string(data), rule.Comment) {
			t.Errorf("a drop with the user data %q is read as %+v", data, rule)
		}
	})
}
