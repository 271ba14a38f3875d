package test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// The files in testdata/format1 are what the first release wrote for the
// container "web". Every later release must open them: never regenerate them.
const (
	format1Name   = "vethgaeod5os3h4"
	format1Origin = `"origin":{"boot":"4861647d-493d-bca4-6210-0495dddf193c","netns":19788}`
)

var storedOrigin = regexp.MustCompile(`"origin":\{"boot":"[^"]+","netns":(\d+)\}`)

func TestFormat1StillOpens(t *testing.T) {
	t.Parallel()
	for _, kept := range []string{"record.json plan.json", "record.json", "plan.json"} {
		t.Run(kept, func(t *testing.T) {
			s := newSite(t)
			fixture := func(name string) string {
				text, err := os.ReadFile(filepath.Join("testdata/format1", name))
				if err != nil {
					t.Fatal(err)
				}
				return string(text)
			}
			s.host.MustGangway("repair")
			origin := storedOrigin.FindStringSubmatch(s.host.Sh("cat /run/gangway/plan-*.json; rm -r /run/gangway"))
			for name, path := range map[string]string{
				"record.json": gangwayRecords + format1Name + ".json", "plan.json": fmt.Sprintf("/run/gangway/plan-%s.json", origin[1]),
			} {
				if strings.Contains(kept, name) {
					s.host.WriteFile(path, strings.Replace(fixture(name), format1Origin, origin[0], 1))
				}
			}
			web := s.host.Container("web")
			web.Serve(80, 81)
			s.host.Sh("ip link add %s up type veth peer name eth0 address ae:94:8f:f6:87:cb netns web; ip link set %[1]s alias '%s'",
				format1Name, strings.TrimSpace(fixture("alias")))
			web.Sh(`ip link set eth0 up; ip addr add 172.22.0.2/24 dev eth0; ip addr add fd00:22::2/64 dev eth0 nodad
				ip route add default via 172.22.0.1; ip route add default via fd00:22::1`)
			web.IPv4, web.IPv6 = addressesInside(web)

			s.host.MustGangway("repair")
			s.wantEgress(web)
			wantText(t, s.host.Snapshot().String(), "NOMAD-ADMIN", "10.244.0.0/16", mynetLeases+`172.22.0.2 "web\r\neth0"`)
			// Ports are in the record alone. masqAll hides the client.
			if strings.Contains(kept, "record") {
				web.MustCheck(mynet)
				s.client.ReachesAll(append(s.host.Port(8080), s.host.Port(8081)...), "web")
				s.host.Reaches(rig.TCP(rig.Localhost4, 9090), "web")
				_, err := s.host.Container("late").Add(othernet, rig.Publish(8081, 80))
				wantCNIError(t, err, "job default/web")
			}
			s.mustInvoke(bareDel("web"))
			wantNoText(t, s.host.Snapshot().String(), "vethg", "file ", "8080")
		})
	}
}
