package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/test/rig"
)

// attachedBy attaches a container on a new host by a conflist,
// and lists its addresses, routes, DNS and MTU: both those that the
// runtime is told and those that the kernel has.
func attachedBy(t *testing.T, host *rig.Host, text string) []string {
	t.Helper()
	host.WriteFile("/run/resolv.conf", "nameserver 192.0.2.53\nsearch lan\n")
	web := host.Container("web")
	result := web.MustAdd(text, rig.Publish(8080, 80))

	facts := []string{fmt.Sprintf("dns %v", result.DNS), "bridge " + result.Interfaces[0].Name}
	for _, ip := range result.IPs {
		facts = append(facts, fmt.Sprintf("result: address %s via %s", &ip.Address, ip.Gateway))
	}
	for _, route := range result.Routes {
		facts = append(facts, fmt.Sprintf("result: route %s via %s", &route.Dst, route.GW))
	}
	for _, link := range web.Snapshot().Matching("link eth0") {
		_, state, _ := strings.Cut(link, " mtu ")
		facts = append(facts, "mtu "+strings.Join(strings.Fields(state)[:3], " "))
	}
	facts = append(facts, web.Snapshot().Matching("dev eth0")...)
	facts = append(facts, host.Snapshot().Matching("dev "+result.Interfaces[0].Name)...)
	slices.Sort(facts)
	return facts
}

func checkMigration(t *testing.T, name, original string) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		lan := rig.NewLAN(t)
		before, after := lan.Host("before"), lan.Host("after")
		before.CNIPath = []string{rig.ReferenceDir(t)}
		// gangway's default MTU would follow this, and the reference's does not.
		after.Run("ip", "link", "set", rig.Uplink, "mtu", "1400")

		path := "/run/" + name
		after.WriteFile(path, original)
		after.MustGangway("migrate", "-w", path)
		migrated := after.ReadFile(path)
		if !strings.Contains(migrated, `"type": "gangway"`) || strings.Contains(migrated, `"type": "bridge"`) {
			t.Fatalf("the file is not migrated:\n%s", migrated)
		}
		if diff := cmp.Diff(attachedBy(t, before, original), attachedBy(t, after, migrated)); diff != "" {
			t.Errorf("-reference +migrated:\n%s\nfrom %s", diff, migrated)
		}
	})
}

func TestMigratedChainsGiveTheSameNetwork(t *testing.T) {
	t.Parallel()
	const leases = `"type": "host-local", "subnet": "10.61.0.0/24"`
	for name, keys := range map[string]string{
		"defaults":    `"ipam": {` + leases + `}`,
		"no-type":     `"isDefaultGateway": true, "ipam": {"subnet": "10.61.0.0/24"}`,
		"resolv-conf": `"isGateway": true, "ipam": {` + leases + `, "resolvConf": "/run/resolv.conf", "rangeStart": "10.61.0.50"}`,
		"dns-and-routes": `"isDefaultGateway": true, "mtu": 1300, "dns": {"nameservers": ["10.61.0.1"], "options": ["ndots:2"]},
			"ipam": {` + leases + `, "routes": [{"dst": "198.51.100.0/24", "gw": "10.61.0.9", "priority": 5}]}`,
		"delegated": `"isGateway": true, "ipam": {"type": "static", "addresses": [{"address": "10.61.0.7/24", "gateway": "10.61.0.1"}],
			"routes": [{"dst": "0.0.0.0/0"}], "dns": {"domain": "lan"}}`,
	} {
		checkMigration(t, name+".conflist", rig.Chain("1.0.0", "old", `{"type": "bridge", `+keys+`}`))
	}
	checkMigration(t, "layer-2-with-ports.conflist", rig.Chain("1.0.0", "old", `{"type": "bridge", "ipam": {"type": ""}}`, portmapEntry, firewallEntry))
}

func TestValidateKnowsOfADropIn(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	host.WriteFile("/run/net.d/mynet.conflist", rig.Chain("1.0.0", "mynet", bridgeEntry, firewallEntry, portmapEntry))
	wantText(t, host.MustGangway("validate", "/run/net.d"), "note: ", "--drop-in")
	host.MustGangway("install", "--drop-in", "--dir", "/run/bin", "--conf-dir", "/run/net.d")
	wantNoText(t, host.MustGangway("validate", "/run/net.d"), "note: ")
	// An upgrade of the reference's package takes the name back.
	host.Sh("cp '%s/portmap' /run/bin", rig.ReferenceDir(t))
	wantText(t, host.MustGangway("validate", "/run/net.d"), "--drop-in")
}
