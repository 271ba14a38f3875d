package network

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

var prefix, addr = netip.MustParsePrefix, netip.MustParseAddr

// want returns what a conflist with the given keys asks of its network.
func want(t *testing.T, name, keys string) Want {
	t.Helper()
	request, err := config.Parse(config.RoleGangway, fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": %q, %s}`, name, keys), "")
	if err != nil {
		t.Fatal(err)
	}
	return Want{Request: request, Record: &store.Record{Name: "first", Network: request.Network}}
}

func planned(t *testing.T, name, keys string) *store.Network {
	t.Helper()
	return propose(nil, want(t, name, keys)).Network
}

// subnetsIn lists n's subnets, a retired one in brackets.
func subnetsIn(n *store.Network) string {
	var words []string
	for _, s := range n.Subnets {
		word := s.GatewayAddress().String()
		if s.Retired {
			word = "(" + word + ")"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

const (
	subnet1 = `"ipam": {"subnet": "10.1.0.0/24"}`
	subnet2 = `"ipam": {"subnet": "10.2.0.0/24"}`
)

func TestPropose(t *testing.T) {
	for _, tc := range []struct {
		keys, subnets string
		differs       bool
	}{
		{subnet1, "10.1.0.1/24", false},
		{subnet1 + `, "mtu": 1400`, "10.1.0.1/24", false},
		{subnet1 + `, "portIsolation": true`, "10.1.0.1/24", true},
		{subnet2, "(10.1.0.1/24) 10.2.0.1/24", true},
		{`"ipam": {"subnet": "10.1.0.0/24", "gateway": "10.1.0.9"}`, "(10.1.0.1/24) 10.1.0.9/24", true},
	} {
		before := planned(t, "net", subnet1)
		c := propose(before, want(t, "net", tc.keys))
		if got := subnetsIn(c.Network); got != tc.subnets || c.Differs != tc.differs {
			t.Errorf("%s: got %s, differs %t", tc.keys, got, c.Differs)
		}
		if !sameJSON(before, planned(t, "net", subnet1)) {
			t.Errorf("%s: the proposal changed the plan", tc.keys)
		}
	}
}

func TestRevert(t *testing.T) {
	for _, tc := range []struct {
		name, lastAdd, subnets string
		isolated               bool
	}{
		{"nobody came since", "first", "10.1.0.1/24 (10.2.0.1/24)", false},
		{"another ADD asked for the same", "second", "(10.1.0.1/24) 10.2.0.1/24", true},
	} {
		c := propose(planned(t, "net", subnet1), want(t, "net", subnet2+`, "portIsolation": true`))
		n := c.Network.Clone()
		n.LastAdd = tc.lastAdd
		if c.revert(n); subnetsIn(n) != tc.subnets || n.Isolated() != tc.isolated {
			t.Errorf("%s: got %s, isolated %t", tc.name, subnetsIn(n), n.Isolated())
		}
	}
	c := propose(nil, want(t, "net", subnet1))
	if c.revert(c.Network); !c.Network.Retired {
		t.Error("a new network outlasts its failed first ADD")
	}
}

func TestContested(t *testing.T) {
	const low, high = `"ipam": {"subnet": "10.1.0.0/24", "rangeEnd": "10.1.0.99"}`, `"ipam": {"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.100"}`
	const shared = `, "bridge": "br0"`
	for _, tc := range []struct {
		name, ours, theirs string
		contested          bool
	}{
		{"other subnets", subnet1, subnet2, false},
		{"one subnet on two bridges", subnet1, subnet1, true},
		{"a wider subnet", `"ipam": {"subnet": "10.0.0.0/8"}`, subnet1, true},
		{"two bridges, one not routed", subnet1 + `, "isGateway": false`, subnet1, false},
		{"one bridge, ranges apart", low + shared, high + shared, false},
		{"one bridge, ranges overlapping", low + shared, subnet1 + shared, true},
	} {
		if got := contested(planned(t, "ours", tc.ours), planned(t, "theirs", tc.theirs)); (len(got) > 0) != tc.contested {
			t.Errorf("%s: got %v", tc.name, got)
		}
	}
}

func TestUnneeded(t *testing.T) {
	moved := propose(planned(t, "net", subnet1), want(t, "net", subnet2)).Network
	retired := moved.Clone()
	retired.Retired = true
	old := []*store.Record{{Parts: config.AllParts, Network: moved.Network, Addresses: []store.Address{{Prefix: prefix("10.1.0.2/24"), Gateway: addr("10.1.0.1")}}}}
	for _, tc := range []struct {
		name      string
		n         *store.Network
		live      []*store.Record
		hasBridge bool
		all       bool
		subnets   int
	}{
		{"idle, with an old subnet", moved, nil, true, false, 1},
		{"its old subnet in use", moved, old, true, false, 0},
		{"idle, its bridge deleted", moved, nil, false, true, 0},
		{"in use, its bridge deleted", moved, old, false, false, 0},
		{"retired and idle", retired, nil, true, true, 0},
		{"retired and in use", retired, old, true, false, 0},
	} {
		if all, subnets := unneeded(tc.n, tc.live, tc.hasBridge); all != tc.all || len(subnets) != tc.subnets {
			t.Errorf("%s: got %t, %v", tc.name, all, subnets)
		}
	}
}
