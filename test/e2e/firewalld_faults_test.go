//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/test/rig"
)

func secondNetwork(keys string) string {
	return rig.Conflist("second", keys+`, "ipam": {"subnet": "172.23.0.0/24"}`)
}

func wantFailure(t *testing.T, err error, code uint, text string) {
	t.Helper()
	if rig.Code(err) != code || !strings.Contains(err.Error(), text) {
		t.Errorf("got code %d and %v, want code %d and %q", rig.Code(err), err, code, text)
	}
}

func TestFirewalldZoneThatWentFailsAlone(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		s.host.Sh("firewall-cmd --permanent --new-zone brief; firewall-cmd --reload")
		zoned := secondNetwork(`"firewalldZone": "brief"`)
		s.attach("db", zoned)
		s.host.Sh("firewall-cmd --permanent --delete-zone brief; firewall-cmd --reload")

		web := s.attach("web", walledNetwork(), rig.Publish(8080, 80))
		s.wantThrough(web)
		web.MustCheck(walledNetwork())
		_, err := s.host.Container("db2").Add(zoned)
		wantFailure(t, err, types.ErrInvalidNetworkConfig, "no such zone")
	})
}

func TestFirewalldThatHangs(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		s.attach("web", walledNetwork())
		s.host.Sh("kill -STOP $(cat /run/firewalld.pid); nft add table inet other")

		s.attach("db", secondNetwork(`"backend": "iptables"`))
		next := s.host.Container("next")
		_, err := next.Add(walledNetwork())
		wantFailure(t, err, types.ErrTryAgainLater, "firewalld did not answer")

		s.host.Sh("kill -CONT $(cat /run/firewalld.pid)")
		next.MustAdd(walledNetwork())
	})
}

// So it is for a runtime in a container, which has only the folders that it was given.
func TestFirewalldPartlyOutOfSight(t *testing.T) {
	eachFirewalld(t, "iptables", func(t *testing.T, s *walledSite) {
		s.host.Sh("mv /run/firewalld /run/hidden")
		web := s.attach("web", walledNetwork(`"backend": "firewalld"`), rig.Publish(8080, 80))
		s.wantSources("trusted", walledSubnets)
		s.wantThrough(web)

		s.host.Sh("mv /run/dbus /run/hidden-bus")
		_, err := s.host.Container("db").Add(secondNetwork(`"ipMasq": true`))
		wantFailure(t, err, types.ErrPluginNotAvailable, "/run/dbus")
		if out := s.host.Gangway("repair"); out.ExitCode != 1 {
			t.Errorf("repair with no bus in reach: %v", out)
		}
	})
}

func TestFirewalldAndALongListOfClusterCIDRs(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		ranges := []string{s.client.IPv4.String() + "/32"}
		for i := range 999 {
			ranges = append(ranges, fmt.Sprintf("10.%d.%d.0/25", i/256, i%256))
		}
		conflist := walledNetwork(`"clusterCIDRs": ["` + strings.Join(ranges, `", "`) + `"]`)
		_, err := s.host.Container("refused").Add(conflist)
		wantFailure(t, err, types.ErrInvalidNetworkConfig, "ipset:gangway-cluster4")

		// The recipe in docs/firewall.md.
		s.host.WriteFile("/run/ranges.txt", strings.Join(ranges, "\n"))
		s.host.Sh(`firewall-cmd --permanent --new-ipset gangway-cluster4 --type hash:net --family inet
		firewall-cmd --permanent --ipset gangway-cluster4 --add-entries-from-file /run/ranges.txt
		firewall-cmd --permanent --zone trusted --add-source ipset:gangway-cluster4
		firewall-cmd --reload`)
		web, other := s.attach("web", conflist), s.lan.Client("other")
		s.routeTo(s.client, web)
		s.routeTo(other, web)
		s.client.Reaches(rig.TCP(web.IPv4, 80), "web")
		other.Blocked(rig.TCP(web.IPv4, 80))
	})
}

func TestFirewalldZoneWithAWiderSource(t *testing.T) {
	eachFirewalld(t, "nftables", func(_ *testing.T, s *walledSite) {
		s.host.Sh(`firewall-cmd --permanent --zone internal --add-source 172.16.0.0/12
			firewall-cmd --permanent --new-ipset private6 --type hash:net --family inet6
			firewall-cmd --permanent --ipset private6 --add-entry fd00::/8
			firewall-cmd --permanent --zone internal --add-source ipset:private6
			firewall-cmd --reload`)
		web := s.attach("web", walledNetwork(), rig.Publish(8080, 80))
		s.wantNoEgress(web)
		s.host.Mend(s.host.Diagnose().Want("fault", "firewalld-zone", "zone internal has the source 172.16.0.0/12", "zone internal has the source ipset:private6"))
		s.wantHealthy(web)
	})
}

// For firewalld 2, each source costs more than the one before.
func TestFirewalldAndDozensOfClusterCIDRs(t *testing.T) {
	s := newWalledSite(t)
	s.host.StartFirewalld2("nftables")
	ranges := []string{s.client.IPv4.String() + "/32"}
	for i := range 31 {
		ranges = append(ranges, fmt.Sprintf("10.%d.0.0/24", i), fmt.Sprintf("fd00:99:0:%x::/64", i))
	}
	conflist := walledNetwork(`"clusterCIDRs": ["fd00:99:0:1f::/64", "` + strings.Join(ranges, `", "`) + `"]`)
	sources := func() []string { return strings.Fields(s.host.Sh("firewall-cmd --zone trusted --list-sources")) }

	// A firewalld that stops for a while uses up an ADD's time, however fast the machine is.
	pauses := s.host.Start(exec.Command("sh", "-c", `while sleep 0.15; do kill -STOP "$0"; sleep 0.9; kill -CONT "$0"; done`, strings.TrimSpace(s.host.ReadFile("/run/firewalld.pid"))))
	web := s.attach("web", conflist, rig.Publish(8080, 80))
	pauses.Kill()
	s.host.Sh("kill -CONT $(cat /run/firewalld.pid)")
	const all = 2 + 32 + 1 // the subnets, the scattered ranges, and the neighbours as one
	first := len(sources())
	if first <= 2 || first >= all {
		t.Fatalf("the ADD that ran out of time left %d sources", first)
	}
	s.wantThrough(web)

	s.attach("next", conflist)
	if second := len(sources()); second <= first {
		t.Errorf("the next ADD went from %d sources to %d", first, second)
	}
	s.host.MustGangway("repair")
	if got := sources(); len(got) != all || !slices.Contains(got, "fd00:99::/59") {
		t.Errorf("the sources are %q", got)
	}
	s.routeTo(s.client, web)
	s.client.Reaches(rig.TCP(web.IPv4, 80), "web")
}
