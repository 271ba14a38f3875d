package test

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/test/rig"
)

var updateGolden = flag.Bool("update", false, "rewrite testdata/*.rules from the kernel")

// After a deliberate change to the rules, run:
//
//	go test -exec $PWD/scripts/as-root.sh ./test -run Golden -update
func TestGoldenRulesets(t *testing.T) {
	for name, attach := range map[string]func(*site){
		"nomad": func(s *site) {
			s.attach("pihole", rig.Example(s.t, "nomad.conflist"), rig.Publish(53, 53), rig.Publish(80, 80))
		},
		"two-networks": func(s *site) {
			s.attach("web", mynet, tcpOn("", 8080), tcpOn("127.0.0.1", 8081), tcpOn("2001:db8:1::a", 8082))
			s.attach("db", rig.Conflist("othernet", `"ipMasq": false, "masqAll": true, "iptablesAdminChainName": "OTHER-ADMIN",
				"ipam": {"subnet": "172.23.0.0/24"}`), rig.Ports(rig.Port{HostPort: 3868, ContainerPort: 38, Protocol: "sctp"}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			attach(s)
			release := "# " + s.host.Run("nft", "--version")
			got := release + s.host.Nft("table", "inet", "gangway") +
				"\n# iptables\n" + s.host.IptablesSave("iptables") +
				"\n# ip6tables\n" + s.host.IptablesSave("ip6tables")
			path := filepath.Join("testdata", name+".rules")
			if *updateGolden {
				if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			golden, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			want := string(golden)
			if !strings.HasPrefix(want, release) {
				want, got = withoutWording(want), withoutWording(got)
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("the rules differ from %s (-want +got); if that is meant, run with -update:\n%s", path, diff)
			}
		})
	}
}

var ruleFacts = regexp.MustCompile(`(?m)^\t(chain|map|set) \w+|hook \w+|comment ".*\]"$|^\t\t\t.*,$|^-A .*`)

// withoutWording keeps what every release of nft prints alike: the chains, sets
// and elements, and each rule's comment, which ends in a hash of the rule.
func withoutWording(rules string) string {
	return strings.Join(ruleFacts.FindAllString(rules, -1), "\n")
}
