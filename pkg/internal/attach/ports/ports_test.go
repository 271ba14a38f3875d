package ports

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// publisher returns an attachment that publishes 8080/tcp at an address.
func publisher(id, ifName, address string, routes ...config.Route) *store.Record {
	key := store.Key{ContainerID: id, IfName: ifName}
	return &store.Record{
		Key: key, Name: key.Name(), Routes: routes, Addresses: []store.Address{{Prefix: netip.MustParsePrefix(address)}},
		Ports: store.FoldPorts([]config.Port{{Protocol: config.TCP, HostPort: 8080, ContainerPort: 80}}),
	}
}

func TestDiffer(t *testing.T) {
	everywhere := config.Route{Dst: netip.MustParsePrefix("0.0.0.0/0")}
	routed, unrouted := publisher("web", "eth0", "10.1.0.2/24", everywhere), publisher("web", "eth1", "10.2.0.2/24")
	other := publisher("db", "eth0", "10.1.0.3/24")
	for _, tc := range []struct {
		name      string
		r, holder *store.Record
		dead      bool
		want      string
	}{
		{"in place", routed, routed, false, "remove 0, add 0, missing false, taken 0, sharing 0"},
		{"vacant", routed, nil, false, "remove 0, add 1, missing true, taken 0, sharing 0"},
		{"a dead container's", routed, other, true, "remove 1, add 1, missing true, taken 0, sharing 0"},
		{"a live container's", routed, other, false, "remove 0, add 0, missing false, taken 1, sharing 0"},
		{"on its link with no default route", routed, unrouted, false, "remove 1, add 1, missing false, taken 0, sharing 2"},
		{"on its link with the default route", unrouted, routed, false, "remove 0, add 0, missing false, taken 0, sharing 2"},
	} {
		held, holders := map[nat.Slot]nat.Element{}, map[string]*store.Record{}
		if tc.holder != nil {
			e := nat.PortElements(tc.holder)[0]
			held[e.Slot] = e
			if !tc.dead {
				holders[e.Owner] = tc.holder
			}
		}
		d := differ(tc.r, nat.PortElements(tc.r), held, holders)
		got := fmt.Sprintf("remove %d, add %d, missing %t, taken %d, sharing %d", len(d.remove), len(d.add), d.missing, len(d.taken), len(d.sharing))
		if got != tc.want {
			t.Errorf("%s: got %s", tc.name, got)
		}
	}
}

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

func TestRequireFamilies(t *testing.T) {
	for hostIP, refused := range map[string]bool{"192.0.2.1": false, "::": false, "2001:db8::1": true} {
		r := publisher("web", "eth0", "10.1.0.2/24")
		r.Ports[0].HostIP = netip.MustParseAddr(hostIP)
		if err := requireFamilies(r); (err != nil) != refused {
			t.Errorf("%s: got %v", hostIP, err)
		}
	}
}
