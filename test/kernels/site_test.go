//go:build kernels

package kernels

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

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

// serveSCTP answers each association with the node's name.
func serveSCTP(t *testing.T, n *rig.Node, port int) {
	t.Helper()
	n.Start(exec.Command("socat", fmt.Sprintf("SCTP6-LISTEN:%d,fork", port), "EXEC:echo "+n.Name))
	rig.Eventually(t, time.Minute, func() error {
		if !strings.Contains(n.Try("cat", "/proc/net/sctp/eps").Stdout, fmt.Sprintf(" %d ", port)) {
			return fmt.Errorf("%s does not listen", n.Name)
		}
		return nil
	})
}

// wantSCTP connects to each address of a node, with socat's options. An empty want is no answer.
func wantSCTP(t *testing.T, from, to *rig.Node, port uint16, want string, options ...string) {
	t.Helper()
	for _, addr := range to.Addrs() {
		target := "SCTP:" + netip.AddrPortFrom(addr, port).String()
		out := from.Try("socat", "-u", strings.Join(append([]string{target, "connect-timeout=2"}, options...), ","), "-")
		if strings.TrimSpace(out.Stdout) != want {
			t.Errorf("%s from %s: want the answer %q, got %v", target, from.Name, want, out)
		}
	}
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
