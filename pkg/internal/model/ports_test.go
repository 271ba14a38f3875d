package model

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
)

func TestShadows(t *testing.T) {
	for _, tc := range []struct {
		published, listener string
		dualStack, want     bool
	}{
		{"0.0.0.0", "0.0.0.0", false, true},
		{"0.0.0.0", "127.0.0.1", false, true},
		{"0.0.0.0", "127.0.0.53", false, false},
		{"192.0.2.1", "0.0.0.0", false, true},
		{"192.0.2.1", "192.0.2.2", false, false},
		{"0.0.0.0", "::", true, true},
		{"0.0.0.0", "::", false, false},
		{"::", "::1", false, false},
	} {
		l := sockets.Listener{Addr: netip.AddrPortFrom(netip.MustParseAddr(tc.listener), 53), DualStack: tc.dualStack}
		if got := shadows(netip.MustParseAddr(tc.published), l); got != tc.want {
			t.Errorf("%+v: got %t", tc, got)
		}
	}
}
