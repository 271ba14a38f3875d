package files

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

const example = `{"policies": [
  {"name": "tenants", "select": {"namespace": "team-*"}, "ingress": [{"from": [{"sameNamespace": true}, {"namespace": "infra", "job": "prom"}]}]},
  {"name": "builds", "description": "CI \"runners\"\n", "select": {"namespace": "ci"}, "ingress": [], "egress": [
    {"to": [{"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}, {"outside": true}], "ports": ["443/tcp", "8000-8100/SCTP"]},
    {"description": "", "to": [{"host": true}], "ports": [53]}]}
]}`

func source(text string) []Source { return []Source{{Path: "a.json", Data: []byte(text)}} }

func TestParse(t *testing.T) {
	prom := Selector{Namespace: "infra", Job: "prom"}.group()
	want := []policy.Policy{
		{Name: "tenants", Limits: [2]bool{true, false}, Rules: [2][]policy.Rule{{{Peers: []policy.Peer{{Kind: policy.SameNamespace}, {Group: prom}}}}}},
		{Name: "builds", Limits: [2]bool{true, true}, Rules: [2][]policy.Rule{nil, {{
			Peers: []policy.Peer{
				{Kind: policy.Block, CIDR: netip.MustParsePrefix("0.0.0.0/0"), Except: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}},
				{Kind: policy.Outside},
			},
			Ports: []policy.Port{{Protocol: policy.TCP, First: 443, Last: 443}, {Protocol: policy.SCTP, First: 8000, Last: 8100}},
		}, {
			Peers: []policy.Peer{{Kind: policy.Host}},
			Ports: []policy.Port{{Protocol: policy.TCP, First: 53, Last: 53}, {Protocol: policy.UDP, First: 53, Last: 53}},
		}}}},
	}
	for name, text := range map[string]string{
		"clean": example, "from Windows": "\ufeff" + strings.ReplaceAll(example, "\n", "\r\n"), "after blank lines": "\n\n " + example,
	} {
		set, err := Parse(source(text))
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if diff := cmp.Diff(want, set.Model(), cmpopts.EquateComparable(netip.Prefix{}), cmpopts.IgnoreUnexported(policy.Policy{})); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
		if got := set.Selecting(Identity{"net", "team-a", "web", "app"}); len(got) != 1 || got[0].Name != "tenants" {
			t.Errorf("%s: team-a is selected by %v", name, got)
		}
		if got := set.Groups(Identity{"net", "infra", "prom", ""}); !slices.Equal(got, []string{prom}) {
			t.Errorf("%s: prom is in the groups %v", name, got)
		}
	}
}

// Each case marks with ^ where its one fault is.
func TestFaults(t *testing.T) {
	one := func(keys string) string { return "\n{\"policies\": [\n{\"name\": \"é\", " + keys + "}]}" }
	rule := func(keys string) string { return one(`"select": {}, "ingress": [{` + keys + `}]`) }
	const failure, warning = false, true
	for _, c := range []struct {
		text    string
		warning bool
		want    string
	}{
		{"^ \n", failure, "the file is empty"},
		{"^\xff\xfe{\x00}\x00", failure, "save it as UTF-8"},
		{"^" + strings.Repeat(" ", maxSize+1), failure, "over 1 MiB"},
		{"{\n^// note\n}", failure, "no comments"},
		{`{"policies": [{},^]}`, failure, "no trailing commas"},
		{`^[]`, failure, "write an object"},
		{`^{}`, failure, "policies is missing"},
		{`{^"polices": []}`, failure, `did you mean "policies"?`},
		{`{"policies": [^{"select": {}, "ingress": []}]}`, failure, "has no name"},
		{`{"policies": [^{"name": "a", "ingress": []}]}`, failure, "has no select"},
		{one(`"select": {}, "ingress": []}, {"name": ^"é", "select": {}, "egress": []`), failure, "also the name of a policy in a.json"},
		{`{"policies": [{"name": ^"a\n", "select": {}, "ingress": []}]}`, failure, "control character"},
		{one(`"select": {}, ^"ingres": []`), failure, `policies[0].ingres is not a known key; did you mean "ingress"?`},
		{one(`"select": {}, "ingress": ^null`), failure, "write a list"},
		{one(`"select": ^null, "ingress": []`), failure, "write an object"},
		{one(`"select": {}, "ingress": [], ^"Ingress": [{}]`), failure, "duplicate key"},
		{one(`"select": {"job": ^"web"}, "ingress": []`), failure, "needs a namespace"},
		{one(`"select": {"namespace": ^""}, "ingress": []`), failure, "is empty"},
		{one(`"select": {"namespace": ^["a"]}, "ingress": []`), failure, "write a string"},
		{rule(`^"to": [{}]`), failure, "here you can write from, ports"},
		{rule(`"description": ^["a"]`), failure, "write a string"},
		{rule(`"from": [{"namespace": "a", "group": ^"db"}]`), failure, "needs a job"},
		{rule(`"from": [{"group": ^"db"}]`), failure, "needs a job"},
		{rule(`"from": ^[]`), failure, "remove the key to allow anyone"},
		{rule(`"ports": ^[]`), failure, "remove the key to allow every protocol"},
		{rule(`"from": [^"anyone"]`), failure, "write an object"},
		{rule(`"from": [{"host": ^false}]`), failure, "can only be true"},
		{rule(`"from": [^{"sameNamespace": true, "network": "a"}]`), failure, "several peers in one"},
		{rule(`"from": [{"except": ^["10.0.0.0/8"]}]`), failure, "needs a cidr"},
		{rule(`"from": [{"cidr": ^"10.0.0.1"}]`), failure, "is not a subnet"},
		{rule(`"from": [{"cidr": ^"10.0.0.1/8"}]`), failure, "write 10.0.0.0/8"},
		{rule(`"from": [{"cidr": ^"::ffff:10.0.0.0/104"}]`), failure, "IPv4 written as IPv6"},
		{rule(`"ports": [^"0"]`), failure, "is not a port"},
		{rule(`"ports": [^"65536"]`), failure, "is not a port"},
		{rule(`"ports": [^"90-80/tcp"]`), failure, "is not a port"},
		{rule(`"ports": [^80.5]`), failure, "is not a port"},
		{rule(`"ports": [^"80/"]`), failure, "unknown protocol"},

		{`{"policies": [^{"name": "a", "select": {}}]}`, warning, "limits nothing"},
		{one(`"select": {"namespace": ^"team-.*"}, "ingress": []`), warning, "can never match"},
		{one(`"select": {"network": ^"cni/mynet"}, "ingress": []`), warning, "can never match"},
		{one(`"select": {"network": ^"other*"}, "ingress": []`), warning, "matches none of the networks checked, which are mynet"},
		{rule(`"from": [{"namespace": "a", "job": ^"my job"}]`), warning, "can never match"},
		{rule(`"from": [{"cidr": ^"127.0.0.0/8"}]`), warning, "does not cover the host"},
		{rule(`"from": [{"cidr": "10.0.0.0/8", "except": [^"fd00::/8"]}]`), warning, "is outside 10.0.0.0/8"},
		{rule(`"from": [{"cidr": "10.0.0.0/16", "except": ^["10.0.0.0/8"]}]`), warning, "covers all of"},
		{rule(`"from": [{"cidr": "10.0.0.0/8", "except": ^["10.0.0.0/9", "10.128.0.0/9"]}]`), warning, "covers all of"},
		{rule(`"from": [{"cidr": ^"0.0.0.0/32"}]`), warning, "write 0.0.0.0/0"},
		{rule(`"from": [{"cidr": "224.0.0.0/3"}, {"cidr": ^"224.0.0.251/32"}]`), warning, "multicast"},
		{rule(`"from": [{"cidr": "169.254.0.0/16"}, {"cidr": ^"fe80::/64"}]`), warning, "link-local"},
	} {
		before, after, _ := strings.Cut(c.text, "^")
		lines := strings.Split(before, "\n")
		place := fmt.Sprintf("a.json:%d:%d: ", len(lines), 1+len([]rune(lines[len(lines)-1])))
		faults := Inspect(source(before+after), []string{"mynet"})
		if len(faults) != 1 || faults[0].Warning != c.warning || !strings.HasPrefix(faults[0].Error(), place) || !strings.Contains(faults[0].Message, c.want) {
			t.Errorf("%.200s\n got %v\nwant %s... %s", c.text, faults, place, c.want)
		}
		if _, err := Parse(source(before + after)); (err == nil) != c.warning {
			t.Errorf("%.200s: Parse returned %v", c.text, err)
		}
	}
}

func TestLimits(t *testing.T) {
	many := func(count int) string {
		var policies []string
		for i := range count {
			policies = append(policies, fmt.Sprintf(`{"name": "p%d", "select": {}, "ingress": []}`, i))
		}
		return `{"policies": [` + strings.Join(policies, ",") + `]}`
	}
	rules := func(count int) string {
		return `{"policies": [{"name": "p", "select": {}, "ingress": [{}` + strings.Repeat(",{}", count-1) + `]}]}`
	}
	for limit, text := range map[int]func(int) string{maxPolicies: many, maxEntries: rules} {
		if _, err := Parse(source(text(limit))); err != nil {
			t.Errorf("at the limit of %d: %v", limit, err)
		}
		if _, err := Parse(source(text(limit + 1))); err == nil || !strings.Contains(err.Error(), fmt.Sprint("may have ", limit)) {
			t.Errorf("past the limit of %d: %v", limit, err)
		}
	}
}

func TestParsingStopsAtALimit(t *testing.T) {
	flood := "{}" + strings.Repeat(",{}", maxSize/4)
	for _, text := range []string{`{"policies": [` + flood + `]}`, `{"policies": [{"name": "p", "select": {}, "ingress": [{"from": [` + flood + `]}]}]}`} {
		var p parser
		faults := p.files(source(text))
		if len(faults) == 0 || len(p.set.Policies) > maxPolicies+1 || p.entries > maxEntries+1 {
			t.Errorf("%.60s: read %d policies and %d entries, with %d faults", text, len(p.set.Policies), p.entries, len(faults))
		}
	}
}

func TestUnread(t *testing.T) {
	for name, want := range map[string]bool{
		"site.json.j2": true, "site.yaml": true, "SITE.YML": true, "site": true, "site.jsn": true, "site.json.txt": true, "site.json ": true,
		"tenants/a.json": true, "tenants/a/b.yaml": true,
		"site.json": false, "site.json~": false, "#site.json#": false, ".site.json.swp": false, "site.json.bak": false, "site.json.save.1": false,
		"site.json.bak-2026-01-31": false, "site.json.dpkg-old": false, "site.json.disabled": false, "README": false, "notes.md": false,
		"..data/site.json": false, ".git/a.json": false, "tenants/README.txt": false, "tenants.old/a.json": false,
	} {
		dir := t.TempDir()
		path := filepath.Join(dir, name)
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(example), 0o600),
			os.WriteFile(dir+"/Makefile", []byte("all:\n"), 0o600), unix.Mkfifo(dir+"/pipe", 0o600))
		if err != nil {
			t.Fatal(err)
		}
		if got := Unread(dir); want != (len(got) == 1 && got[0].File == path) || !want && got != nil {
			t.Errorf("%q: got %v", name, got)
		}
	}
}

func TestMatches(t *testing.T) {
	for _, c := range []struct {
		pattern, name string
		want          bool
	}{
		{"", "", true}, {"", "a", true}, {"*", "", false}, {"*", "a", true}, {"a", "ab", false}, {"a", "A", false},
		{"team-*", "team-", true}, {"team-*", "my-team-a", false}, {"cron*", "cron/periodic-1", true},
		{"a*a", "a", false}, {"a*b*b", "abb", true}, {"a*b*b", "ab", false}, {"*b*", "abc", true}, {"a?", "ab", false},
	} {
		if got := Matches(c.pattern, c.name); got != c.want {
			t.Errorf("Matches(%q, %q) = %v", c.pattern, c.name, got)
		}
	}
}

func TestRead(t *testing.T) {
	if got := Read(filepath.Join(t.TempDir(), "absent")); got != nil || Digest(got) != "" {
		t.Errorf("a folder that does not exist holds %v", got)
	}
	link := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink("target", link); err != nil {
		t.Fatal(err)
	}
	for _, dir := range []string{link, filepath.Join(link, "policy.d")} {
		if _, err := Parse(Read(dir)); err == nil {
			t.Errorf("%s leads nowhere, and was taken for a folder with no policies", dir)
		}
	}
	if err := os.Mkdir(filepath.Join(filepath.Dir(link), "target"), 0o700); err != nil {
		t.Fatal(err)
	}
	if got := Read(filepath.Join(link, "policy.d")); got != nil {
		t.Errorf("a linked folder with no policy.d holds %v", got)
	}
	dir := t.TempDir()
	for _, name := range []string{"b.json", "A.JSON", ".#b.json", "b.json~", "b.json.dpkg-old"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(`{"policies": []}`), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	good := Read(dir)
	if len(good) != 2 {
		t.Errorf("read %v, want A.JSON and b.json", good)
	}
	bad := filepath.Join(dir, "c.json")
	for name, create := range map[string]func() error{
		"a link to nowhere": func() error { return os.Symlink("absent", bad) },
		"a named pipe":      func() error { return unix.Mkfifo(bad, 0o600) },
		"a folder":          func() error { return os.Mkdir(bad, 0o700) },
	} {
		if err := create(); err != nil {
			t.Fatal(err)
		}
		sources := Read(dir)
		if _, err := Parse(sources); err == nil || !strings.HasPrefix(err.Error(), bad+": cannot be read") || Digest(sources) == Digest(good) {
			t.Errorf("%s: %v", name, err)
		}
		os.Remove(bad)
	}
}
