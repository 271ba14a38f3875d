package migrate

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

const (
	leases = `"ipam":{"type":"host-local","subnet":"10.1.0.0/24"}`
	bridge = `{"type":"bridge",` + leases + `}`
	// oldDefaults is what an entry that set nothing gets.
	oldDefaults = `"bridge":"cni0","isGateway":false,"isDefaultGateway":false,"ipMasq":false,"hairpinMode":false,"mtu":1500,"ingressPolicy":"open"`
)

func list(entries string) string {
	return `{"cniVersion":"1.0.0","name":"net","plugins":[` + entries + `]}`
}

func fold(name, text string) (Result, error) { return Fold(validate.Check(name, []byte(text))) }

var folds = []struct{ name, file, in, want, notes string }{
	{
		"order is kept", "a.conflist",
		list(`{"type":"loopback"},{"type":"x","n":1e3},` + bridge + `,{"type":"tuning"},{"type":"portmap","capabilities":{"portMappings":true}},{"type":"bandwidth"}`),
		list(`{"type":"x","n":1e3},{"type":"gangway","capabilities":{"portMappings":true,"ips":true},` + oldDefaults + `,"takeOverHostPorts":true,` + leases +
			`},{"type":"tuning"},{"type":"bandwidth"}`),
		`kept "bridge": "cni0"|kept "ipMasq": false|kept "takeOverHostPorts": true|"backend": "none"|another container holds`,
	},
	{
		"a single plugin", "a.conf",
		`{"type":"bridge","name":"net",` + leases + `,"cniVersion":"0.4.0"}`,
		`{"cniVersion":"0.4.0","name":"net","type":"gangway","capabilities":{"ips":true},` + oldDefaults + `,` + leases + `}`,
		"no port is published",
	},
	{
		"ipam with no type", "a.conflist",
		list(`{"type":"bridge","capabilities":{"ipRanges":true},"ipam":{"subnet":"10.1.0.0/24"}}`),
		list(`{"type":"gangway",` + oldDefaults + `,"ipam":{}}`),
		"dropped plugins[0].ipam: the reference ignores|layer 2",
	},
	{
		"ignored keys", "a.conflist",
		list(`{"type":"bridge","ipMask":true,"snat":false,"vlan":0,"capabilities":{"portMappings":true,"ips":true},` +
			`"ipam":{"type":"host-local","gateway":"10.1.0.9","ranges":[[{"subnet":"10.1.0.0/24","gatewya":1}]]}},` +
			`{"type":"firewall","backend":"firewalld","iptablesAdminChainName":"A","mtu":9000},{"type":"portmap","backend":"nftables"}`),
		list(`{"type":"gangway","capabilities":{"ips":true},"backend":"firewalld",` + oldDefaults + `,"takeOverHostPorts":true,` +
			`"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}]]}}`),
		"[0].ipMask|[0].snat|[0].vlan|[0].capabilities.portMappings|ipam.gateway|ranges[0][0].gatewya|[1].iptablesAdminChainName|[1].mtu|[2].backend",
	},
	{
		"a delegate's keys", "a.conflist",
		list(`{"type":"bridge","ipam":{"type":"static","subent":1}}`),
		list(`{"type":"gangway","capabilities":{"ips":true},` + oldDefaults + `,"ipam":{"type":"static","subent":1}}`),
		"",
	},
	{
		"layer 2 takes no ports", "a.conflist",
		list(`{"type":"bridge"},{"type":"portmap","capabilities":{"portMappings":true}}`),
		list(`{"type":"gangway",` + oldDefaults + `,"ipam":{}}`),
		"dropped plugins[1].capabilities.portMappings: the reference portmap publishes nothing",
	},
	{
		"VLANs and the runtime's limits", "a.conflist",
		list(`{"type":"bridge","vlan":7,"vlanTrunk":[{"id":8}],"ipam":{"type":"static"}},{"type":"bandwidth","capabilities":{"bandwidth":true}}`),
		list(`{"type":"gangway","capabilities":{"bandwidth":true,"ips":true},"vlan":7,"vlanTrunk":[{"id":8}],` + oldDefaults + `,"ipam":{"type":"static"}}`),
		"plugins[1]: gangway applies",
	},
	{
		"podman needs ips even where the file turns it off", "a.conflist",
		list(`{"type":"bridge","capabilities":{"ips":false},` + leases + `}`),
		list(`{"type":"gangway","capabilities":{"ips":true},` + oldDefaults + `,` + leases + `}`),
		"",
	},
	{"nothing to do", "a.conflist", list(`{"type":"gangway","ipam":{}}`), list(`{"type":"gangway","ipam":{}}`), "already"},
}

func TestFold(t *testing.T) {
	for _, tc := range folds {
		t.Run(tc.name, func(t *testing.T) {
			result, err := fold(tc.file, tc.in)
			if err != nil {
				t.Fatal(err)
			}
			var got bytes.Buffer
			if err := json.Compact(&got, result.Data); err != nil || got.String() != tc.want {
				t.Errorf("%v\n got %s\nwant %s", err, &got, tc.want)
			}
			notes := strings.Join(result.Notes, "\n")
			for part := range strings.SplitSeq(tc.notes, "|") {
				if !strings.Contains(notes, part) {
					t.Errorf("no note has %s:\n%s", part, notes)
				}
			}
		})
	}
}

func TestFoldRefusesWhatItCannotKeep(t *testing.T) {
	for entries, want := range map[string]string{
		`{"type":"bridge","vlan":4095}`:                      "plugins[0].vlan 4095",
		bridge + `,{"type":"portmap","conditionsV4":["-s"]}`: "plugins[1].conditionsV4",
		bridge + `,{"type":"firewall"},{"type":"firewall"}`:  "more than one firewall",
		`{"type":"ptp",` + leases + `},{"type":"portmap"}`:   "no bridge entry",
		`{"type":"gangway","ipam":{}},{"type":"portmap"}`:    "does the work of portmap",
		bridge + `,`: "trailing comma",
		`{"type":"bridge","dns":{"nameservers":["dns.example"]}}`: "dns.nameservers[0]",

		`{"type":"bridge",` + leases + `,"runtimeConfig":{"mac":"02:00:00:00:00:01"}},{"type":"portmap","capabilities":{"portMappings":true}}`: "runtimeConfig",
	} {
		if _, err := fold("a.conflist", list(entries)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", entries, err, want)
		}
	}
}

// sameSettings fails unless the gangway entry of migrated asks for what the
// reference entries of original did.
func sameSettings(t *testing.T, original *validate.File, migrated []byte) {
	t.Helper()
	got := *validate.Check(original.Path, migrated).Find(config.RoleGangway)[0].Request
	m := migration{file: original}
	want := *m.request(config.RoleBridge)
	want.Role, want.Network.Parts = config.RoleGangway, config.AllParts
	want.Network.Firewall = config.Firewall{AdminChain: "CNI-ADMIN", Zone: "trusted", Policy: config.PolicyOpen}
	want.Network.Publish = config.Publish{SNAT: true}
	want.Interface.BridgeMTUFirst = false // Fold writes the reference's mtu out
	want.Interface.HearRouters = false    // a difference that Fold reports
	want.KeepLoopbackResolvers = false    // no container can reach those
	if firewall := m.request(config.RoleFirewall); firewall != nil {
		// These two are among the differences that Fold reports.
		want.Network.Firewall = firewall.Network.Firewall
		want.Network.Firewall.AcceptFirst, want.Network.Firewall.NeedsIptables = false, got.Network.Firewall.NeedsIptables
		if want.Network.Firewall.Backend == config.BackendFirewalld {
			want.Network.Firewall.AdminChain = "CNI-ADMIN"
		}
	}
	if portmap := m.request(config.RolePortmap); portmap != nil {
		want.Network.Publish = portmap.Network.Publish
		if !layer2(&want) {
			want.TakeOverHostPorts, want.Ports = true, portmap.Ports
		}
	}
	if got.IPAM.Delegate != nil && want.IPAM.Delegate != nil {
		got.IPAM.Delegate.Config = want.IPAM.Delegate.Config
	}
	got.Prev, want.Prev = nil, nil
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s\n got %+v\nwant %+v", original.Data, got, want)
	}
}

func TestFoldSaysThatRoutersAreNoLongerHeard(t *testing.T) {
	for ipam, want := range map[string]bool{leases: true, `"ipam":{}`: false} {
		result, err := fold("a.conflist", list(`{"type":"bridge",`+ipam+`}`))
		if got := strings.Contains(fmt.Sprint(result.Notes), "router advertisements"); err != nil || got != want {
			t.Errorf("%s: got %q, %v", ipam, result.Notes, err)
		}
	}
}

func TestFoldSaysWhenTheOrderOfAddressesChanges(t *testing.T) {
	const v4, v6 = `[{"subnet":"10.1.0.0/24"}]`, `[{"subnet":"fd00:1::/64"}]`
	for ipam, want := range map[string]string{
		`"type":"host-local","ranges":[` + v6 + `,` + v4 + `]`: "differs: the result lists IPv4",
		`"type":"host-local","ranges":[` + v4 + `,` + v6 + `]`: "",
		`"type":"host-local","ranges":[` + v6 + `]`:            "",
		`"type":"static"`: "differs: if IPv6 comes first",
		`"type":"dhcp"`:   "",
	} {
		result, err := fold("a.conflist", list(`{"type":"bridge","ipam":{`+ipam+`}}`))
		notes := fmt.Sprint(result.Notes)
		if err != nil || strings.Contains(notes, "the first address") != (want != "") || !strings.Contains(notes, want) {
			t.Errorf("%s: got %s, %v", ipam, notes, err)
		}
	}
}

func TestFoldGivesNoAdviceToRouteALANThatHasDHCP(t *testing.T) {
	for ipam, want := range map[string]bool{leases: true, `"ipam":{"type":"dhcp"}`: false} {
		result, err := fold("a.conflist", list(`{"type":"bridge",`+ipam+`}`))
		if got := strings.Contains(fmt.Sprint(result.Notes), "set it to true"); err != nil || got != want {
			t.Errorf("%s: got %q, %v", ipam, result.Notes, err)
		}
	}
}

func TestFoldKeepsEverySetting(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	// Any key may land in any entry: where it is not that plugin's, it must not come to life.
	keys := []string{
		`"bridge":"br0"`, `"isGateway":true`, `"isDefaultGateway":true`, `"ipMasq":true`, `"mtu":0`, `"promiscMode":true`,
		`"portIsolation":true`, `"macspoofchk":true`, `"enabledad":true`, `"forceAddress":true`, `"hairpinMode":null`,
		`"dns":{"nameservers":["10.1.0.1"]}`, `"args":{"cni":{"ips":["10.1.0.7"],"mac":"02:00:00:00:00:01"}}`,
		`"ingressPolicy":"same-bridge"`, `"iptablesAdminChainName":"OPS"`, `"firewalldZone":"dmz"`, `"SNAT":false`, `"masqAll":true`,
		`"conditionsV4":["!","-d","127.0.0.1"]`, `"conditionsV6":["-i","eth+"]`, `"nonMasqueradeCIDRs":["::/0"]`,
		`"markMasqBit":0`, `"clusterCIDRs":["10.0.0.0/8"]`, `"takeOverHostPorts":false`,
		`"vlan":7`, `"preserveDefaultVlan":false`, `"ipspoofchk":true`, `"conditionsV4":["!","-s","10.9.0.0/16"]`, `"conditionsV6":["-i","eth0"]`,
		`"nonMasqueradeCIDRs":["10.0.0.0/8"]`, `"snatAddresses":["192.0.2.10"]`,
	}
	entry := func(role string, oneOf ...string) string {
		members := []string{fmt.Sprintf(`"type":%q`, role), oneOf[r.IntN(len(oneOf))]}
		for _, key := range keys {
			if r.IntN(3) == 0 {
				members = append(members, key)
			}
		}
		return "{" + strings.Join(members, ",") + "}"
	}
	for range 300 {
		entries := []string{
			entry("bridge", leases, `"ipam":{"subnet":"10.1.0.0/24"}`, `"ipam":null`, `"ipam":{"type":"dhcp"}`),
			entry("firewall", `"backend":""`, `"backend":"iptables"`, `"backend":"firewalld"`, `"backend":"none"`),
			entry("portmap", `"backend":"iptables"`, `"backend":"nftables"`),
		}
		original := validate.Check("a.conflist", []byte(list(strings.Join(entries[:1+r.IntN(3)], ","))))
		result, err := Fold(original)
		if err != nil {
			t.Fatalf("%s: %v", original.Data, err)
		}
		sameSettings(t, original, result.Data)
	}
}

func FuzzFold(f *testing.F) {
	for _, tc := range folds {
		f.Add([]byte(tc.in))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		original := validate.Check("a", data)
		result, err := Fold(original)
		if err != nil || len(original.Find(config.RoleBridge)) == 0 {
			return
		}
		sameSettings(t, original, result.Data)
		if again, err := fold("a", string(result.Data)); err != nil || !bytes.Equal(again.Data, result.Data) {
			t.Fatalf("a second run changes %s: %v", result.Data, err)
		}
	})
}

func TestRewriteKeepsEveryBackupTheModeAndALink(t *testing.T) {
	dir := t.TempDir()
	path, link := filepath.Join(dir, "a.conflist"), filepath.Join(dir, "link")
	if err := os.WriteFile(path, []byte("1"), 0o400); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink(path, link); err != nil {
		t.Fatal(err)
	}
	for _, data := range []string{"2", "3"} {
		if _, err := Rewrite(link, []byte(data)); err != nil {
			t.Fatal(err)
		}
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, entry := range entries {
		data, _ := os.ReadFile(filepath.Join(dir, entry.Name()))
		info, _ := entry.Info()
		got = append(got, fmt.Sprintf("%s %s %.4s", entry.Name(), data, info.Mode()))
	}
	if want := "[a.conflist 3 -r-- a.conflist.2.bak 2 -r-- a.conflist.bak 1 -r-- link 3 Lrwx]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}
