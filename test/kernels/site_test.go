//go:build kernels

package kernels

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestMain(m *testing.M) {
	if os.Getenv("GANGWAY_TEST_GUEST") == "" {
		fmt.Fprintln(os.Stderr, `these tests change the whole machine; run them with "make test-kernels"`)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

const ipam = `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`

var mynet = rig.Conflist("mynet", ipam)

func attach(host *rig.Host, name, conflist string, options ...rig.Option) *rig.Container {
	c := host.Container(name)
	c.Serve(80)
	c.MustAdd(conflist, options...)
	return c
}

func wantNotLoaded(t *testing.T, modules ...string) {
	t.Helper()
	for _, module := range modules {
		if _, err := os.Stat("/sys/module/" + module); err == nil {
			t.Fatalf("%s is loaded already, so this test must be the first of its boot", module)
		}
	}
}

func wantText(t *testing.T, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("no %q in: %s", text, got)
		}
	}
}
