//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/test/rig"
)

// listedNetwork returns the conflist of the nth network, with the given keys.
func listedNetwork(n int, keys string) string {
	return rig.Conflist(fmt.Sprint("net-", n, ".x"),
		fmt.Sprintf(`%s, "ipam": {"ranges": [[{"subnet": "172.%[2]d.0.0/24"}], [{"subnet": "fd00:%[2]d::/64"}]]}`, keys, 22+n))
}

// listedKeys has the keys of one network each. Between them they must draw every
// kind of rule and set. listedSetups is for what no key brings about.
var (
	listedKeys = []string{
		`"ipspoofchk": true`,
		`"masqAll": true, "portIsolation": true, "ingressCIDRs": ["10.0.0.0/8", "11.0.0.1/32", "240.0.0.0/4", "::/0"]`,
		`"ingressPolicy": "isolated", "clusterCIDRs": ["10.244.0.0/16", "fd44::/48"], "nonMasqueradeCIDRs": ["0.0.0.0/1", "fd45::/48"]`,
		`"snatAddresses": ["192.0.2.10", "2001:db8:1::a"], "snat": false`,
		`"conditionsV4": ["!", "-d", "127.0.0.1", "-s", "192.0.2.0/24,10.0.0.0/8", "-i", "eth+"], "conditionsV6": ["!", "-i", "wg0"]`,
		`"bridge": "shared0"`,
	}
	listedSetups = []func(*walledSite){
		func(s *walledSite) { s.host.Sh("ip link add shared0 type bridge") },
		func(s *walledSite) {
			s.host.WritePolicy("all.json", `{"policies": [{"name": "each kind of \"rule\"", "select": {},
				"ingress": [{"from": [{"sameNamespace": true}, {"outside": true}, {}], "ports": ["80", "1-99/sctp"]}],
				"egress": [{"to": [{"host": true}, {"outside": true}, {"namespace": "a*"}, {"cidr": "::/0"},
					{"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}], "ports": ["443/tcp"]}, {"ports": ["443/udp"]}]},
				{"name": "audited", "audit": true, "select": {}, "ingress": []}]}`)
		},
	}
)

// A host that saves its ruleset boots with no firewall at all if the listing does not load.
func TestListingsLoadAgain(t *testing.T) {
	t.Parallel()
	for _, release := range []string{"0.9.8", "1.0.6", "1.1.3"} {
		t.Run(release, func(t *testing.T) {
			s := newWalledSite(t)
			nft := "nft-" + release
			for _, setup := range listedSetups {
				setup(s)
			}
			var containers []*rig.Container
			for n, keys := range listedKeys {
				port := 8000 + 10*n
				containers = append(containers, s.attach(fmt.Sprint("c", n), listedNetwork(n, keys+`, "backend": "none"`), rig.Ports(
					rig.Port{HostPort: port, ContainerPort: 80, Protocol: "tcp"},
					rig.Port{HostPort: port, ContainerPort: 80, Protocol: "udp"},
					rig.Port{HostPort: port + 1, ContainerPort: 80, Protocol: "tcp", HostIP: s.host.IPv4.String()},
					rig.Port{HostPort: port + 1, ContainerPort: 80, Protocol: "udp", HostIP: s.host.IPv6.String()},
					rig.Port{HostPort: port + 2, ContainerPort: 80, Protocol: "sctp", HostIP: s.host.IPv6.String()})))
			}
			wantWorking := func() {
				for n, c := range containers {
					s.client.ReachesAll(append(s.host.Port(8000+10*n), rig.TCP(s.host.IPv4, 8001+10*n), rig.UDP(s.host.IPv6, 8001+10*n)), c.Name)
				}
				containers[0].ReachesAll(s.host.Port(8000), containers[0].Name)
				containers[0].ReachesAll(s.lan.Internet.Port(443), "internet")
			}
			wantWorking()

			// Elements come in no fixed order, and CHECK compares them.
			rules := func() string { return s.host.Sh(`%s --stateless --terse list ruleset`, nft) }
			before := rules()
			s.host.Sh("%[1]s --version | grep -F v%[2]s; %[1]s list ruleset >/run/saved; %[1]s flush ruleset; %[1]s -f /run/saved", nft, release)
			if after := rules(); after != before {
				t.Errorf("the rules changed (-before +after):\n%s", cmp.Diff(before, after))
			}
			wantWorking()
			for n, c := range containers {
				c.MustCheck(listedNetwork(n, listedKeys[n]+`, "backend": "none"`))
			}
		})
	}
}
