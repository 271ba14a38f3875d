//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/test/rig"
)

func chartPath(t *testing.T) string { return rig.Path(t, "conflist-examples", "chart") }

func manifestPath(t *testing.T) string {
	return rig.Path(t, "conflist-examples", "kubernetes-daemonset.yaml")
}

func printedBy(t *testing.T, argv ...string) string {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	kubeMust(t, err)
	return string(out)
}

func TestKubernetesManifestIsTheChart(t *testing.T) {
	manifest, err := os.ReadFile(manifestPath(t))
	kubeMust(t, err)
	if diff := cmp.Diff(string(manifest), printedBy(t, rig.Path(t, "scripts", "manifest.sh"))); diff != "" {
		t.Errorf("run make manifest (-file +chart):\n%s", diff)
	}
}

func TestKubernetesChartValues(t *testing.T) {
	for _, c := range []struct{ flags, has, lacks string }{
		{"--set image.repository=registry.example.com/gangway", "imagePullPolicy: IfNotPresent", "gangway.invalid"},
		{"--set flags.listen=127.0.0.1:9700", "containerPort: 9700", "9642"},
		{"--set flags.listen=", "- --listen=\n", "readinessProbe"},
		{"--set flags.network-policy=false", "- --network-policy=false\n", "--network-policy=true"},
		{"--set patchNodeStatus=false", "networkpolicies", "nodes/status"},
		{"--kube-version 1.29.0", "networkpolicies", "nodes/status"},
		{"--kube-version 1.29.0", "privileged", "appArmorProfile"},
		{"--kube-version 1.30.0", "appArmorProfile", "IfNotPresent"},
		// An older cluster takes only the manifest's rights, while 0.2.0's agents run on under that account.
		{"--kube-version 1.30.0", "nodes/status", "kind: ServiceAccount\n    name: gangway\n"},
	} {
		out := printedBy(t, append([]string{"helm", "template", chartPath(t)}, strings.Fields(c.flags)...)...)
		if !strings.Contains(out, c.has) || strings.Contains(out, c.lacks) {
			t.Errorf("with %s, want %q and no %q in:\n%s", c.flags, c.has, c.lacks, out)
		}
	}
}
