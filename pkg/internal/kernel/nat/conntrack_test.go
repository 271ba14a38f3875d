package nat

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

func TestForgetAddresses(t *testing.T) {
	host := rig.NewHost(t, "host")
	for _, prefix := range []string{"10.0.0.", "fd00::"} {
		host.Sh(`flow() { conntrack -I -t 100 "$@" --sport 1 --dport 2; }
			flow -p udp -s %[1]s1 -d %[1]s2
			flow -p tcp --state ESTABLISHED -s %[1]s2 -d %[1]s1
			flow -p udp -s %[1]s2 -d %[1]s9 -r %[1]s1 -q %[1]s2 --reply-port-src 3 --reply-port-dst 1
			flow -p udp -s %[1]s2 -d %[1]s3`, prefix)
	}
	host.MustDo(func() error {
		reader, err := ruleset.Open()
		if err != nil {
			return err
		}
		defer reader.Close()
		return New(reader).ForgetAddresses([]netip.Addr{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")})
	})
	for family, other := range map[string]string{"ipv4": "dst=10.0.0.3", "ipv6": "dst=fd00::3"} {
		if left := host.Run("conntrack", "-L", "-f", family); strings.Count(left, "\n") != 1 || !strings.Contains(left, other) {
			t.Errorf("want only the flow with %s, got:\n%s", other, left)
		}
	}
}
