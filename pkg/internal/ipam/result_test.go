package ipam

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

func TestWithGateways(t *testing.T) {
	for _, tc := range []struct{ granted, gateway, want string }{
		{"10.1.0.7/24", "", "10.1.0.1"},
		{"10.1.0.7/24", "10.1.0.254", "10.1.0.254"},
		{"10.1.0.1/24", "", "invalid IP"},
		{"10.1.0.7/32", "", "invalid IP"},
		{"fd00::7/64", "", "fd00::1"},
	} {
		gateway, _ := netip.ParseAddr(tc.gateway)
		if got := WithGateways([]kernel.Address{{Prefix: netip.MustParsePrefix(tc.granted), Gateway: gateway}})[0].Gateway; got.String() != tc.want {
			t.Errorf("%+v: got %s", tc, got)
		}
	}
}
