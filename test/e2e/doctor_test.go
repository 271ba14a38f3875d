//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// wantHealthy checks that traffic flows, and that doctor agrees.
func (s *walledSite) wantHealthy(c *rig.Container) {
	s.t.Helper()
	s.wantThrough(c)
	s.host.Diagnose().WantNone()
	s.host.Diagnose("--port", "8080").WantNone()
}

func TestDoctorWithFirewalld(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nftables", "iptables"} {
		t.Run(backend, func(t *testing.T) {
			eachFirewalld(t, backend, func(_ *testing.T, s *walledSite) {
				web := s.attach("web", walledNetwork(), rig.Publish(8080, 80))
				s.wantHealthy(web)

				s.host.Run("firewall-cmd", "--reload")
				before := s.host.Snapshot()
				found := s.host.Diagnose().Want("fault", "firewall-rules", "firewalld zone trusted lacks the source 172.22.0.0/24")
				s.host.Unchanged(before)
				s.wantNoEgress(web)
				s.host.Mend(found)
				s.wantHealthy(web)
			})
		})
	}
}

func TestDoctorWithAFirewalldZoneThatDoesNotForward(t *testing.T) {
	eachFirewalld(t, "nftables", func(_ *testing.T, s *walledSite) {
		web := s.attach("web", walledNetwork(`"firewalldZone": "work"`), rig.Publish(8080, 80))
		s.wantNoEgress(web)
		s.host.Mend(s.host.Diagnose().Want("fault", "firewalld-zone", "172.22.0.0/24 is in firewalld zone work", "egress from 172.22.0.2"))
		s.wantHealthy(web)
		s.host.Sh("firewall-cmd --reload")
		s.host.MustGangway("repair")
		s.wantHealthy(web)

		s.attach("next", walledNetwork(fmt.Sprintf(`"ingressCIDRs": ["%s/32"]`, s.client.IPv4)))
		s.routeTo(s.client, web)
		s.client.Blocked(rig.TCP(web.IPv4, 80))
		s.host.Mend(s.host.Diagnose().Want("fault", "firewalld-zone", "ingressCIDRs", "policy"))
		s.client.Reaches(rig.TCP(web.IPv4, 80), "web")
		s.wantHealthy(web)
	})
}

func TestDoctorLeavesANetworkInItsOwnFirewalldZone(t *testing.T) {
	eachFirewalld(t, "nftables", func(_ *testing.T, s *walledSite) {
		s.followRecipe("--new-zone containers")
		web := s.attach("web", walledNetwork(fmt.Sprintf(`"firewalldZone": "containers", "ingressCIDRs": ["%s/32"]`, s.client.IPv4)), rig.Publish(8080, 80))
		s.routeTo(s.client, web)
		s.client.Blocked(rig.TCP(web.IPv4, 80))
		s.host.Mend(s.host.Diagnose().Want("fault", "firewalld-zone", "ingressCIDRs", "policy"))
		s.client.Reaches(rig.TCP(web.IPv4, 80), "web")
		s.wantSources("containers", walledSubnets)
		s.wantHealthy(web)
	})
}

// A node that passes on a NodePort's traffic sends it from its own address.
func TestDoctorWithFirewalldInACluster(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		pod, node := s.attach("pod", walledNetwork(`"clusterCIDRs": ["172.22.0.0/16", "fd00:22::/48"]`), rig.Publish(8080, 80)), s.client
		s.routeTo(node, pod)
		node.Blocked(pod.Port(80)...)
		s.host.Diagnose().Want("note", "firewalld-zone", "any nodes in "+rig.LAN4.String())

		s.host.Sh("ip route add 172.22.1.0/24 via %s; ip route add fd00:22:0:1::/64 via %s", node.IPv4, node.IPv6)
		diagnosis := s.host.Diagnose()
		for _, addr := range node.Addrs() { // firewalld 2 has a rule for each family
			s.host.Mend(diagnosis.Want("fault", "firewalld-zone", "node "+addr.String()))
		}
		node.ReachesAll(pod.Port(80), "pod")
		s.wantWalled(node)
		for _, f := range s.host.Diagnose().Findings {
			if f.Check != "br-netfilter" { // which only the real machine can load
				t.Errorf("doctor still finds %+v", f)
			}
		}
	})
}

func TestDoctorWithUfw(t *testing.T) {
	s := newUfwSite(t)
	s.host.Sh("ufw --force enable")
	web := s.attach("web", walledNetwork(), rig.Publish(8080, 80))
	s.wantHealthy(web)

	s.host.Sh("ufw route deny out on gw-mynet to any port 80")
	s.client.Blocked(s.host.Port(8080)...)
	s.host.Diagnose().Want("fault", "iptables-drop", "ufw-user-forward", "8080/tcp", "ufw delete")
	s.host.Sh("ufw route delete deny out on gw-mynet to any port 80")
	s.wantHealthy(web)
}
