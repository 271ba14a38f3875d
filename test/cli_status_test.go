package test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// repaired runs repair, and returns the faults that it mended.
func (s *site) repaired() string {
	s.t.Helper()
	var report struct{ Mended []struct{ Message string } }
	if err := json.Unmarshal([]byte(s.host.MustGangway("repair", "--json")), &report); err != nil {
		s.t.Fatal(err)
	}
	return fmt.Sprint(report.Mended)
}

func TestRepairSaysWhatItDid(t *testing.T) {
	s := newSite(t)
	s.host.WritePolicy("site.json", `{"policies": [{"name": "closed", "select": {"namespace": "a"}, "ingress": []}]}`)
	s.attach("web", mynet, rig.Publish(8080, 80))
	s.attach("far", othernet, rig.Publish(9090, 80))
	for damage, want := range map[string]string{
		"nft flush ruleset":                                       "restored gangway's rules after a flush, for 2 containers",
		"ip addr del 172.22.0.1/24 dev gw-mynet":                  "put the gateway address 172.22.0.1/24 on bridge gw-mynet",
		"nft flush chain inet gangway forward":                    "corrected chain forward of nftables table inet gangway",
		"nft delete element inet gangway ports4 '{ tcp . 8080 }'": "restored host port 8080/tcp of container web (network mynet)",
	} {
		s.host.Sh("%s", damage)
		if got := s.host.MustGangway("repair"); got != "mended: "+want+"\n" {
			t.Errorf("after %s, repair said:\n%s", damage, got)
		}
	}
}

func TestStatus(t *testing.T) {
	s := newSite(t)
	wantText(t, s.host.MustGangway("status"), "neither the watcher nor an agent runs", "networks  none", "policies  none")

	const source = rig.PolicyDir + "/site.json"
	s.host.WritePolicy("site.json", `{"policies": [{"name": "closed", "select": {"namespace": "a"}, "ingress": []}]}`)
	wantText(t, s.host.MustGangway("status"), "have changed")
	wantNoText(t, s.host.MustGangway("metrics"), "closed")
	s.attach("web", mynetWith(ipamV4))
	startWatcher(t, s.host)
	s.host.WritePolicy("typo.json", `{"policies": [{"name": "x", "ingres": []}]}`)

	out := s.host.MustGangway("status")
	wantText(t, out, "the watcher runs", "mynet: 1 attached, 252 free in 172.22.0.0/24", "closed, from "+source, "invalid policy file", "ingres")
	if lines := strings.Count(out, "\n"); lines > 6 {
		t.Errorf("status takes %d lines:\n%s", lines, out)
	}
	var report struct {
		Daemons  []struct{ Name string }
		Networks []struct{ Name string }
		Policies []struct {
			Source string
			Names  []string
		}
		Peers *struct{}
	}
	if err := json.Unmarshal([]byte(s.host.MustGangway("status", "--json")), &report); err != nil {
		t.Fatal(err)
	}
	wantText(t, fmt.Sprint(report), "{[{watcher}] [{mynet}] [{"+source+" [closed]}] <nil>}")
	wantText(t, s.host.MustGangway("metrics"), `gangway_policy_in_force{policy="closed",source="`+source+`"} 1`)
}
