package attach

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestCount(t *testing.T) {
	addr, subnet := netip.MustParseAddr, netip.MustParsePrefix("10.1.0.0/24")
	n := &store.Network{
		Subnets: []kernel.Subnet{{Prefix: subnet, Gateway: addr("10.1.0.1")}},
		Ranges:  []config.Range{{Subnet: subnet, Start: addr("10.1.0.1"), End: addr("10.1.0.10"), Gateway: addr("10.1.0.1")}},
	}
	got, err := countAddresses(n, map[netip.Addr]bool{addr("10.1.0.2"): false, addr("10.1.0.3"): true, addr("10.1.0.99"): false})
	if want := (Usage{Subnet: n.Subnets[0], Used: 3, Reclaimable: 1, Free: 7, Counted: true}); err != nil || got[0] != want {
		t.Errorf("got %+v, %v", got, err)
	}
}
