package agent

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/version"
)

func TestMisuse(t *testing.T) {
	t.Setenv("NODE_NAME", "")
	for args, want := range map[string]string{
		"":                                     "give --node",
		"--node n --tunnel vxlan":              "auto, always or never",
		"--node n --node-address public":       "internal or external",
		"--node n --mtu 100":                   "576 to 65535",
		"--node n --non-masquerade-cidr lan":   "--non-masquerade-cidr \"lan\" is no range",
		"--node n --tunnel-port 0":             "1 to 65535",
		"--node n --network-policy false":      "--network-policy=false",
		"--node n --ingress-cidr 192.0.2.1":    "is no range",
		"--node n --ingress-cidr 192.0.2.1/24": "write 192.0.2.0/24",
		"--node n --kubeconfig admin.conf":     "paths on the node",
		"--node n --tunel never":               "--help",
	} {
		if _, _, err := parse(strings.Fields(args)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", args, err, want)
		}
	}
}

func TestManifestIsThisRelease(t *testing.T) {
	t.Setenv("NODE_NAME", "n")
	manifest, err := os.ReadFile("../../conflist-examples/kubernetes-daemonset.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if image := "image: gangway.invalid/gangway:" + version.Version + "\n"; !strings.Contains(string(manifest), image) {
		t.Errorf("the manifest lacks %q; run make manifest", image)
	}
	args := regexp.MustCompile(`--[a-z-]+=\S+`).FindAllString(string(manifest), -1)
	if _, _, err := parse(args); err != nil || len(args) == 0 {
		t.Errorf("the manifest's args %q: %v", args, err)
	}
}
