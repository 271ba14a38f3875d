package model

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func testSet(t *testing.T) *files.Set {
	set, err := files.Parse([]files.Source{{Data: []byte(`{"policies": [
		{"name": "in", "select": {"namespace": "a"}, "ingress": [{"from": [{}]}]},
		{"name": "out", "select": {"namespace": "a", "network": "other"}, "egress": []}]}`)}})
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func testRecord(name string) *store.Record {
	return &store.Record{
		Parts: config.AllParts, Attachment: kernel.Attachment{
			Name: name, Network: config.Network{Name: "net", Bridge: "br0"}, Workload: config.Workload{Namespace: "a"},
			Addresses: []kernel.Address{{Prefix: netip.MustParsePrefix("10.0.0.2/24")}},
		},
	}
}

func TestWorkload(t *testing.T) {
	lose := func(r *store.Record) { r.Workload, r.WorkloadLost = config.Workload{}, true }
	for name, c := range map[string]struct {
		change   func(*store.Record)
		policies string
		peer     bool
		refusal  string
	}{
		"selected":         {func(*store.Record) {}, `["in"]`, true, ""},
		"with no name":     {func(r *store.Record) { r.Workload = config.Workload{} }, `[]`, true, ""},
		"with a lost name": {lose, `["lost job\tingress"]`, true, ""},
		"with a lost name and network": {
			func(r *store.Record) { lose(r); r.Network.Name = "" }, `["lost job\tingress" "lost job\tegress"]`, true, "",
		},
		"on a VLAN":                {func(r *store.Record) { r.VLANs.Native = 7 }, `["in"]`, false, "VLAN"},
		"on a trunk":               {func(r *store.Record) { r.VLANs.Trunk = []config.VLANRange{{First: 7, Last: 7}} }, `["in"]`, false, "VLAN"},
		"on another plugin's link": {func(r *store.Record) { r.Parts = config.PartPorts }, `["in"]`, false, "another plugin"},
	} {
		set, r := testSet(t), testRecord("veth")
		c.change(r)
		w := workload(set, r)
		if got := fmt.Sprintf("%q", w.Policies); got != c.policies || (len(w.Groups) > 0) != c.peer {
			t.Errorf("%s: it has the policies %s and the groups %q", name, got, w.Groups)
		}
		if err := requireCoverage(set, r); (err == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("%s: the refusal is %v", name, err)
		}
	}
}

func TestAnAddressGoesToTheVeth(t *testing.T) {
	own, stale := testRecord("own"), testRecord("stale")
	stale.Parts = config.PartPorts
	for _, w := range workloads(testSet(t), []*store.Record{own, stale}) {
		if (len(w.Addrs) == 1) != (w.Name == "own") {
			t.Errorf("%s has the addresses %v", w.Name, w.Addrs)
		}
	}
}
