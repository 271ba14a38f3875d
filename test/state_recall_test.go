package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// restrictions holds settings that a repair must not lose.
var restrictions = []string{
	`"ingressPolicy": "published"`,
	`"ingressPolicy": "open"`,
	`"ingressPolicy": "same-bridge"`,
	`"ingressPolicy": "isolated"`,
	`"portIsolation": true`,
	`"macspoofchk": true`,
	`"hairpinMode": false`,
	`"ipMasq": false`,
	`"snat": false`,
	`"masqAll": true`,
	`"iptablesAdminChainName": "OPS"`,
	`"ingressCIDRs": ["10.0.0.0/8", "192.0.2.7/32", "fd44::/20"]`,
	`"clusterCIDRs": ["172.16.0.0/12", "fd00::/16"]`,
	`"clusterCIDRs": ["10.244.0.0/16"], "ingressCIDRs": ["192.0.2.64/26"]`,
	`"backend": "none"`,
	`"isGateway": false`,
	`"nonMasqueradeCIDRs": ["10.8.0.0/24", "::/0"], "snatAddresses": ["192.0.2.10"]`,
	`"conditionsV4": ["-s", "10.0.0.0/8", "!", "-d", "127.0.0.1"], "conditionsV6": ["!", "-i", "wg+"]`,
}

func TestSettingsOutliveBothStateFolders(t *testing.T) {
	t.Parallel()
	// rulesAndLinks is what a host has after a repair, with or without a loss before it.
	rulesAndLinks := func(s *site) rig.Snapshot {
		s.host.MustGangway("repair")
		return s.host.Snapshot().Without("file ")
	}
	const loss = "rm -r /run/gangway /var/lib/cni/*"
	options := sending(rig.Publish(8080, 80), tcpOn("127.0.0.1", 8081), rig.Capability("mac", "02:00:00:00:22:02"))
	for _, keys := range restrictions {
		t.Run(keys, func(t *testing.T) {
			s := newSite(t)
			conflist := mynetWith(ipamDual, keys)
			s.attach("web", conflist, options...)
			want := rulesAndLinks(s)
			s.host.Sh(loss)
			if diff := want.Diff(rulesAndLinks(s)); diff != "" {
				t.Errorf("the repair changed the host:\n%s", diff)
			}
		})
	}
}

func TestLostNetworkStaysClosedBesideANewOne(t *testing.T) {
	s := newSite(t)
	admitted := s.lan.Client("admitted")
	conflist := mynetWith(ipamV4, `"conditionsV4": ["-s", "`+admitted.IPv4.String()+`"]`)
	web, port := s.attach("web", conflist, rig.Publish(8080, 80)), rig.TCP(s.host.IPv4, 8080)
	s.host.Sh("rm -r /run/gangway /var/lib/cni/*")

	s.wantWorking(s.attach("db", othernet, rig.Publish(9090, 80)), 9090)
	admitted.Reaches(port, "web")
	s.client.Blocked(port)
	s.wantEgress(web)

	// With the rules gone too, nothing tells who was admitted.
	s.host.Sh("nft delete table inet gangway")
	s.host.MustGangway("repair")
	s.wantEgress(web)
	s.client.Blocked(port)

	s.attach("next", conflist)
	admitted.Reaches(port, "web")
	s.client.Blocked(port)
}

func TestLostNetworkOnTheLANTurnsNoForwardingOn(t *testing.T) {
	s := newSite(t)
	s.bridgeTheLAN()
	s.host.Sh("iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT")
	web := s.attach("web", mynetWith(onTheLAN, lanRanges))
	s.host.Sh("rm -r /run/gangway /var/lib/cni/*")
	s.host.MustGangway("repair")
	for _, key := range []string{"ipv4/conf/br0/forwarding", "ipv6/conf/all/forwarding"} {
		if got := s.host.Sysctl(key); got != "0" {
			t.Errorf("%s is %s", key, got)
		}
	}
	s.client.ReachesAll(web.Port(80), "web")
}
