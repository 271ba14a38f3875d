package nomad

import (
	"crypto/rand"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestWhose(t *testing.T) {
	here, earlier, there := kernel.Origin{Boot: "here"}, kernel.Origin{Boot: "earlier"}, kernel.Origin{Boot: "there"}
	for _, tc := range []struct {
		name         string
		id           string
		stored, held kernel.Origin
		refused      []kernel.Origin
		copied       bool
		want         owner
	}{
		{"this boot's", "a", here, here, nil, false, ours},
		{"another ID", "b", here, here, nil, false, other},
		{"after a reboot", "a", earlier, earlier, nil, false, ours},
		{"on a copy of the disk", "a", there, earlier, nil, true, original},
		{"after a copy with the same MAC wrote it", "a", there, here, nil, false, taken},
		{"on that copy, once the original has taken it back", "a", there, here, []kernel.Origin{here}, false, original},
	} {
		stored := store.Client{Claim: store.Claim{ID: tc.id, Origin: tc.stored}, Refused: tc.refused}
		if got := whose(stored, store.Claim{ID: "a", Origin: tc.held}, here, tc.copied); got != tc.want {
			t.Errorf("%s: got %d, want %d", tc.name, got, tc.want)
		}
	}
}

func TestRangesGiveEachSubnetOnce(t *testing.T) {
	for cidrs, want := range map[string]int{"10.46.0.0/16": 256, "fd00:46::/62": 4, "fd00:46::/48 10.46.4.0/22": 4, "10.46.0.0/16 fd00:46::/61": 8} {
		ranges, err := ParseRanges(strings.Fields(cidrs))
		if err != nil {
			t.Fatal(err)
		}
		used, clients := map[netip.Prefix]bool{}, 0
		for ; ; clients++ {
			subnets, err := ranges.free(3, func(s []netip.Prefix) bool { return used[s[0]] })
			if err != nil {
				break
			}
			for i, subnet := range subnets {
				if used[subnet] || !ranges[i].Contains(subnet.Addr()) || !ranges.offers(subnets[0]) {
					t.Fatalf("%s gives out %v", cidrs, subnets)
				}
				used[subnet] = true
			}
		}
		if clients != want || len(used) != want*len(ranges) {
			t.Errorf("%s has room for %d clients with %d subnets, want %d clients", cidrs, clients, len(used), want)
		}
	}
}

func TestKeepTakesNoSubnetThatIsInUse(t *testing.T) {
	prefixes := func(text string) (all []netip.Prefix) {
		for field := range strings.FieldsSeq(text) {
			all = append(all, netip.MustParsePrefix(field))
		}
		return all
	}
	const one, both = "10.46.1.0/24", "10.46.1.0/24 fd00:46:0:1::/64"
	other := &client{Client: store.Client{Claim: store.Claim{Subnets: prefixes("10.47.0.0/24 fd00:48:0:1::/64")}}}
	other.Addrs = []netip.Addr{netip.MustParseAddr("10.40.0.5")}
	for name, tc := range map[string]struct {
		cidrs, held, want string
		allocations       int
		warns             bool
	}{
		"no change":                   {"10.46.0.0/16 fd00:46::/48", both, both, 1, false},
		"a new family":                {"10.46.0.0/16 fd00:46::/48", one, both, 1, false},
		"a family that is in use":     {"10.46.0.0/16", both, both, 1, true},
		"a family that is not":        {"10.46.0.0/16", both, one, 0, false},
		"a wider range":               {"10.44.0.0/14 fd00:46::/48", both, both, 1, true},
		"another client's subnet":     {"10.46.0.0/16 fd00:48::/48", both, both, 0, true},
		"a range that hides a LAN":    {"10.0.0.0/8", one, one, 0, true},
		"a range that hides a client": {"10.32.0.0/12", one, one, 0, true},
		"a range that lacks the v4":   {"10.47.0.0/16", one, one, 1, true},
	} {
		m := machine{networks: map[string][]netip.Prefix{"eth0": prefixes("10.0.0.5/24")}, allocations: make([]store.Allocation, tc.allocations), others: []*client{other}}
		got, warning := Ranges(prefixes(tc.cidrs)).keep(prefixes(tc.held), m)
		if !slices.Equal(got, prefixes(tc.want)) || (warning != nil) != tc.warns {
			t.Errorf("%s: got %v and %v, want %s", name, got, warning, tc.want)
		}
	}
}

func TestParseRangesNamesTheFault(t *testing.T) {
	for cidrs, want := range map[string]string{
		"": "is empty", "10.46.0.0": "no range", "127.0.0.0/8": "no range", "10.46.0.1/16": "write 10.46.0.0/16",
		"10.46.0.0/25": "needs a /24", "fd00::/80": "needs a /64", "10.46.0.0/16 10.47.0.0/16": "one of each family",
	} {
		if _, err := ParseRanges(strings.Fields(cidrs)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", cidrs, err, want)
		}
	}
}

func TestRequireNomad(t *testing.T) {
	for release, refused := range map[string]bool{"": false, "1.6.3": true, "1.9.3+ent": true, "1.9.4": false, "v1.11.3-dev": false, "2.0.0": false} {
		if err := requireNomad(release); (err != nil) != refused {
			t.Errorf("%q: %v", release, err)
		}
	}
}

func TestLastValid(t *testing.T) {
	file := func(name string) map[string]string {
		return map[string]string{"json": fmt.Sprintf(`{"policies": [{"name": %q, "select": {}, "ingress": []}]}`, name)}
	}
	typo := &api.Variable{ModifyIndex: 9, Items: map[string]string{"json": "{"}}
	version := func(index uint64, name string) *api.Variable {
		return &api.Variable{ModifyIndex: index, Items: file(name)}
	}
	const site, copied, more = policyPrefix + "site", validPrefix + "site", policyPrefix + "more"
	own := variables{site: {Index: 5, Items: file("own")}}
	type vars = map[string]*api.Variable
	for name, tc := range map[string]struct {
		heard  vars
		own    variables
		want   [2]string
		faulty bool
	}{
		"a change":                     {vars{site: version(9, "new")}, own, [2]string{"new"}, false},
		"a deletion":                   {vars{copied: version(6, "own")}, own, [2]string{}, false},
		"a typo":                       {vars{site: typo, copied: version(4, "older")}, own, [2]string{"own"}, true},
		"a typo after a missed change": {vars{site: typo, copied: version(7, "missed")}, own, [2]string{"missed"}, true},
		"a typo on a new client":       {vars{site: typo, copied: version(4, "older")}, nil, [2]string{"older"}, true},
		"a typo beside a change":       {vars{site: typo, more: version(9, "more")}, own, [2]string{"own", "more"}, true},
		"a name that is taken":         {vars{site: version(5, "own"), more: version(9, "own")}, own, [2]string{"own"}, true},
		"a path with no name":          {vars{policyRoot: version(9, "new")}, nil, [2]string{}, true},
	} {
		chosen, faults := lastValid(tc.heard, tc.own)
		for i, path := range []string{site, more} {
			if got, want := chosen[path].Items["json"], tc.want[i]; got != file(want)["json"] && got+want != "" {
				t.Errorf("%s: %s has %s, want %q", name, path, got, want)
			}
		}
		if (faults != nil) != tc.faulty {
			t.Errorf("%s: the faults are %v", name, faults)
		}
	}
}

func TestOneLargeAllocationCrowdsOutNoOther(t *testing.T) {
	var c client
	c.Subnets = []netip.Prefix{netip.MustParsePrefix("10.46.3.0/24")}
	for range 253 {
		c.allocations = append(c.allocations, store.Allocation{ID: rand.Text(), Ports: kernel.Ports{{Protocol: 6, HostPort: 80, ContainerPort: 80, Count: 1}}})
	}
	for range 4000 {
		c.allocations[7].Workload.Name += rand.Text()
	}
	items, leftOut := c.encode()
	read, err := decode(&api.Variable{Path: pathOf(c.Claim), Items: items})
	if err != nil || len(read.allocations) != 252 || len(leftOut) != 1 || leftOut[0].ID != c.allocations[7].ID {
		t.Errorf("%d allocations were read and %d left out: %v", len(read.allocations), len(leftOut), err)
	}
	if _, err := decode(&api.Variable{Path: subnetPrefix + "0/10-46-4-0", Items: items}); err == nil {
		t.Error("a Variable may claim another path's subnet")
	}
}
