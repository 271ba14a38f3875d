package inventory

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestTorn(t *testing.T) {
	const dir = "/leases"
	addr := netip.MustParseAddr("10.1.0.2")
	holder := &store.Record{Attachment: kernel.Attachment{Addresses: []kernel.Address{kernel.LoneAddress(addr)}}, LeaseDir: dir}
	blank := store.Blank("vethgaaaaaaaaaa")
	for _, tc := range []struct {
		name    string
		lease   store.Lease
		records []*store.Record
		torn    bool
	}{
		{"whole", "web\r\neth0", []*store.Record{blank}, false},
		{"empty", "", nil, true},
		{"empty, and a record can restore it", "", []*store.Record{holder}, false},
		{"an old host-local's", "web", nil, false},
		{"cut short along with a record", "we", []*store.Record{blank}, true},
	} {
		if got := torn(dir, map[netip.Addr]store.Lease{addr: tc.lease}, tc.records); (len(got) > 0) != tc.torn {
			t.Errorf("%s: got %v", tc.name, got)
		}
	}
}
