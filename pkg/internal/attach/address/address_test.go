package address

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestTorn(t *testing.T) {
	const dir = "/leases"
	addr := netip.MustParseAddr("10.1.0.2")
	holder := &store.Record{Key: store.Key{ContainerID: "web", IfName: "eth0"}, LeaseDir: dir, Addresses: []store.Address{store.LoneAddress(addr)}}
	blank := inventory.Blank("vethgaaaaaaaaaa")
	for _, tc := range []struct {
		name    string
		lease   ipam.Lease
		records []*store.Record
		torn    bool
	}{
		{"whole", "web\r\neth0", []*store.Record{blank}, false},
		{"empty", "", nil, true},
		{"empty, and a record can restore it", "", []*store.Record{holder}, false},
		{"an old host-local's", "web", nil, false},
		{"cut short along with a record", "we", []*store.Record{blank}, true},
	} {
		if got := torn(dir, map[netip.Addr]ipam.Lease{addr: tc.lease}, tc.records); (len(got) > 0) != tc.torn {
			t.Errorf("%s: got %v", tc.name, got)
		}
	}
}

func TestWithGateways(t *testing.T) {
	for _, tc := range []struct{ granted, gateway, want string }{
		{"10.1.0.7/24", "", "10.1.0.1"},
		{"10.1.0.7/24", "10.1.0.254", "10.1.0.254"},
		{"10.1.0.1/24", "", "invalid IP"},
		{"10.1.0.7/32", "", "invalid IP"},
		{"fd00::7/64", "", "fd00::1"},
	} {
		gateway, _ := netip.ParseAddr(tc.gateway)
		if got := WithGateways([]store.Address{{Prefix: netip.MustParsePrefix(tc.granted), Gateway: gateway}})[0].Gateway; got.String() != tc.want {
			t.Errorf("%+v: got %s", tc, got)
		}
	}
}

func TestCount(t *testing.T) {
	addr, subnet := netip.MustParseAddr, netip.MustParsePrefix("10.1.0.0/24")
	n := &store.Network{
		Subnets: []store.Subnet{{Prefix: subnet, Gateway: addr("10.1.0.1")}},
		Ranges:  []config.Range{{Subnet: subnet, Start: addr("10.1.0.1"), End: addr("10.1.0.10"), Gateway: addr("10.1.0.1")}},
	}
	got, err := Count(n, map[netip.Addr]bool{addr("10.1.0.2"): false, addr("10.1.0.3"): true, addr("10.1.0.99"): false})
	if want := (Usage{Subnet: n.Subnets[0], Used: 3, Reclaimable: 1, Free: 7, Counted: true}); err != nil || got[0] != want {
		t.Errorf("got %+v, %v", got, err)
	}
}
