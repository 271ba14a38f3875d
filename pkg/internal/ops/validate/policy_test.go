package validate

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestPolicyFiles(t *testing.T) {
	root := t.TempDir()
	for name, text := range map[string]string{
		"net.conflist":        `{"cniVersion": "1.0.0", "name": "mynet", "plugins": [{"type": "gangway", "capabilities": {"portMappings": true}, "ipam": {"subnet": "10.1.0.0/24"}}]}`,
		"draft.json":          "{\"policies\": [\n  {\"name\": \"a\", \"select\": {}, \"ingres\": []}]}",
		"policy.d/a.json":     `{"policies": [{"name": "a", "select": {"network": "mynet"}, "ingress": [{"from": [{"network": "nomad"}]}]}]}`,
		"policy.d/b.json":     `{"policies": [{"name": "b", "select": {"network": "mnyet"}, "ingress": []}]}`,
		"policy.d/c.json":     ``,
		"policy.d/d.json.txt": `{"policies": []}`,
		"policy.d/a.json~":    `{"policies": []}`,
		"repo/a.json":         `{"policies": []}`,
		"repo/b.yaml":         ``,
		"new/policy.d/.keep":  ``,
		"policy.d/.a.swp":     `x`,
	} {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	t.Chdir(root)
	for paths, want := range map[string][]string{
		"policy.d/a.json policy.d/b.json":      nil,
		"draft.json":                           {`draft.json:2:31 error policies[0].ingres is not a known key; did you mean "ingress"?`},
		"repo":                                 {"repo/b.yaml error looks like policy"},
		"policy.d/d.json.txt policy.d/a.json~": {"policy.d/d.json.txt error looks like policy", "policy.d/a.json~ note gangway does not read"},
		"new/policy.d net.conflist":            {"new/policy.d note the folder has no policy file"},
		"policy.d net.conflist": {
			`policy.d/b.json:1:51 warning policies[0].select.network "mnyet" matches none`,
			"policy.d/c.json:1:1 error the file is empty", "policy.d/d.json.txt error looks like policy, but is not read",
		},
		"policy.d/a.json draft.json": {"draft.json:2:12 error policies[0].name \"a\" is also the name of a policy in policy.d/a.json", "draft.json:2:31 error"},
	} {
		var got []string
		for _, f := range Paths(strings.Fields(paths)) {
			for _, finding := range f.Findings {
				got = append(got, fmt.Sprint(finding.Place(), " ", finding.Severity, " ", finding.Message))
			}
		}
		right := len(got) == len(want)
		for i := 0; right && i < len(got); i++ {
			right = strings.HasPrefix(got[i], want[i])
		}
		if !right {
			t.Errorf("validate %s:\n got %q\nwant %q", paths, got, want)
		}
	}
}
