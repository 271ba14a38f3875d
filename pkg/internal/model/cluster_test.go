package model

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func addrsOf(text string) (addrs []netip.Addr) {
	for word := range strings.FieldsSeq(text) {
		addrs = append(addrs, netip.MustParseAddr(word))
	}
	return addrs
}

func claimOf(subnet, addrs string) store.Claim {
	return store.Claim{Subnets: []netip.Prefix{netip.MustParsePrefix(subnet)}, Addrs: addrsOf(addrs)}
}

func TestRemotesHaveOnlyWhatIsTheirClients(t *testing.T) {
	port := func(hostIP string) kernel.Ports {
		ip, _ := netip.ParseAddr(hostIP)
		return kernel.Ports{{Protocol: config.TCP, HostIP: ip, HostPort: 8080, ContainerPort: 80, Count: 1}}
	}
	cluster := Cluster{
		Member: &store.Member{Claim: claimOf("10.46.0.0/24", "192.0.2.10 10.0.2.15")},
		Clients: []store.Client{
			{Claim: claimOf("10.46.1.0/24", "192.0.2.11")},
			{Claim: claimOf("10.46.2.0/24", "192.0.2.11 198.51.100.1 10.0.2.15 2001:db8::b")},
		},
		Allocations: map[string][]store.Allocation{
			"10-46-1-0": {{ID: "on a client that was replaced", Addrs: addrsOf("10.46.1.2"), Ports: port("")}},
			"10-46-2-0": {
				{ID: "one address", Addrs: addrsOf("10.46.2.2"), Ports: port("198.51.100.1")},
				{ID: "every address", Addrs: addrsOf("10.46.2.3"), Ports: port("")},
				{ID: "others' addresses", Addrs: addrsOf("10.46.0.2 10.46.1.3 10.46.2.2"), Ports: port("")},
			},
		},
	}
	want := []string{"[10.46.1.2] []", "[10.46.2.2] [{tcp 198.51.100.1:8080 10.46.2.2:80}]", "[10.46.2.3] [{tcp 192.0.2.11:8080 10.46.2.3:80}]", "[] []"}
	remotes := cluster.Remotes()
	for i, want := range want {
		if got := fmt.Sprint(remotes[i].Addrs, remotes[i].Published); got != want {
			t.Errorf("%s has %s, want %s", remotes[i].ID, got, want)
		}
	}
	successor := remotes[1]
	successor.ID = "its successor"
	if got := fmt.Sprint(Outdated(remotes[:2], []Remote{remotes[0], successor, remotes[2]})); got != "[10.46.2.2] [{tcp 192.0.2.11:8080 10.46.2.3:80}]" {
		t.Errorf("outdated: %s", got)
	}
}

func TestAFreedAddressIsKeptFromOtherWorkloads(t *testing.T) {
	now, web, db := time.Now(), config.Workload{Name: "shop", Group: "web"}, config.Workload{Name: "shop", Group: "db"}
	for _, tc := range []struct {
		name, freed, fixed string
		age                time.Duration
		by                 config.Workload
		want               string
	}{
		{"passed over", "10.46.0.2", "", 0, db, "10.46.0.3"},
		{"its own", "10.46.0.2", "", 0, web, "10.46.0.2"},
		{"after the time", "10.46.0.2", "", FreedFor, db, "10.46.0.2"},
		{"the oldest, with no other", "10.46.0.3 10.46.0.2", "", 0, db, "10.46.0.3"},
		{"asked for by its own", "10.46.0.3", `"10.46.0.3"`, 0, web, "10.46.0.3"},
		{"asked for by another", "10.46.0.3", `"10.46.0.3"`, 0, db, "address 10.46.0.3 was another workload's"},
	} {
		h := newHost(t)
		h.Cluster.Member = &store.Member{Claim: claimOf("10.46.0.0/24", "")}
		r := h.request("c", `"name": "cluster", "bridge": "gw.cluster", "ipam": {"subnet": "10.46.0.0/24", "rangeEnd": "10.46.0.3"}, "args": {"cni": {"ips": [`+tc.fixed+`]}}`)
		earlier := *r.Record
		earlier.Workload, r.Record.Workload = tc.by, web
		for _, addr := range addrsOf(tc.freed) {
			earlier.Addresses = []kernel.Address{kernel.LoneAddress(addr)}
			h.Freed = StillFreed(Free(h.Freed, &earlier, now.Add(-tc.age)), now)
		}
		admitted, conflicts := Admit(h.State, h.Facts, r)
		got := admitted.Record.Addresses[0].Prefix.Addr().String()
		if len(conflicts) > 0 {
			got = conflicts[0].Refusal.Error()
		}
		if !strings.HasPrefix(got, tc.want) {
			t.Errorf("%s: got %s, want %s", tc.name, got, tc.want)
		}
	}
}
