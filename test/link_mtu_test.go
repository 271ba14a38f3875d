package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// secondUplink gives a host the link "tunnel", with an MTU of 1380.
const secondUplink = `ip link add tunnel mtu 1380 up type veth peer name far; ip link set far up
	ip addr add 203.0.113.1/24 dev tunnel; ip addr add 2001:db8:7::1/64 dev tunnel nodad
	`

func wantMTU(t *testing.T, c *rig.Container, mtu string) {
	t.Helper()
	wantText(t, c.Run("ip", "link", "show", "eth0"), " mtu "+mtu+" ")
}

func TestMTUOfTheSmallestWayOut(t *testing.T) {
	for name, tc := range map[string]struct{ setup, ipam, want string }{
		"IPv6 by a tunnel":     {"ip -6 route replace default dev tunnel", ipamDual, "1380"},
		"but no IPv6 is used":  {"ip -6 route replace default dev tunnel", ipamV4, "1500"},
		"one of two next hops": {"ip route replace default nexthop via 192.0.2.1 nexthop via 203.0.113.2", ipamV4, "1380"},
		"by a routing rule":    {"ip route add default dev tunnel table 7; ip rule add lookup 7", ipamDual, "1380"},
		"too small for IPv6":   {"ip route replace default dev tunnel mtu 1200", ipamDual, "1280"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.host.Sh("%s", secondUplink+tc.setup)
			wantMTU(t, s.attach("web", mynetWith(tc.ipam)), tc.want)
		})
	}
}

func TestNeighboursAgreeOnTheMTU(t *testing.T) {
	s := newSite(t)
	s.host.Sh(secondUplink)
	const vpnUp, vpnDown = "ip route add 128.0.0.0/1 dev tunnel", "ip route del 128.0.0.0/1"
	before := s.attach("before", mynet)
	s.host.Sh(vpnUp)
	during := s.attach("during", mynet)
	wantMTU(t, during, "1500")
	for _, target := range rig.Targets(80, during.Addrs()...) {
		if target.Protocol == "udp" {
			before.Sh(`head -c 1450 /dev/zero | tr '\0' x | socat -t 5 - 'UDP:%s,readbytes=100' | grep -q xxx`, target.AddrPort)
		}
	}

	// An empty bridge starts afresh, and one container that is down keeps it as it is.
	before.MustDel(mynet)
	during.MustDel(mynet)
	first := s.attach("first", mynet)
	wantMTU(t, first, "1380")
	first.Sh("ip link set eth0 down")
	s.host.Sh(vpnDown)
	wantMTU(t, s.attach("after", mynet), "1380")
}

func TestMTUOfSomeoneElsesBridge(t *testing.T) {
	eachName(t, "", func(s *site, conflist string) {
		s.host.Sh("ip link add %[1]s up type bridge; ip link add vm mtu 9000 master %[1]s type veth peer name vm0", mynetBridge)
		wantMTU(s.t, s.attach("web", conflist), "9000")
		wantText(s.t, s.host.Run("ip", "link", "show", mynetBridge), " mtu 9000 ")
	})
}
