//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func promtool(t *testing.T, input string, args ...string) string {
	t.Helper()
	cmd := exec.Command("promtool", args...)
	cmd.Stdin = strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Errorf("promtool %q: %v: %s\n%s", args, err, out, input)
	}
	return string(out)
}

func TestPrometheusTakesTheMetricsAndTheManualsAlerts(t *testing.T) {
	t.Parallel()
	host := rig.NewLAN(t).Host("host")
	host.WritePolicy("all.json", `{"policies": [{"name": "all", "select": {}, "ingress": []}]}`)
	for _, job := range []string{"web", "a \"job\\\nof two lines", "\xff"} {
		conflist := rig.Conflist("mynet", `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`)
		host.Container("c"+strings.Repeat("1", len(job))).MustAdd(conflist, rig.Job("default", job))
	}
	page := host.MustGangway("metrics")
	promtool(t, page, "check", "metrics")

	manual, err := os.ReadFile(rig.Path(t, "docs/metrics.md"))
	if err != nil {
		t.Fatal(err)
	}
	rules := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(string(manual))[1]
	if out := promtool(t, rules, "check", "rules", "/dev/stdin"); !strings.Contains(out, "5 rules found") {
		t.Errorf("promtool: %s", out)
	}
	for _, name := range regexp.MustCompile(`gangway_\w+`).FindAllString(rules, -1) {
		if !strings.Contains(page, "# TYPE "+name+" ") {
			t.Errorf("an alert uses %s, which is not in:\n%s", name, page)
		}
	}
}
