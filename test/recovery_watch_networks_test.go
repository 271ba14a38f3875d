package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// At boot the watcher sets networks up before the host has all of its own addresses.
func TestWatcherGivesASubnetBackToTheHost(t *testing.T) {
	s := newSite(t)
	s.host.OwnEtc()
	const dir = "/var/lib/net.d"
	clash := rig.Conflist("clash", `"ipam": {"subnet": "192.0.2.0/24", "gateway": "192.0.2.99"}`)
	s.host.WriteFile("/run/clash.conflist", clash)
	s.host.MustGangway("install", "--no-watcher", "--dir", "/var/lib/bin", "--conflist", "/run/clash.conflist", "--conf-dir", dir)
	s.host.WriteFile(dir+"/mynet.conflist", mynetWith(ipamV4))
	s.host.WriteFile(dir+"/renamed.conflist", rig.Conflist("renamed", ipamV4))
	s.host.WriteFile(dir+"/used.conflist", othernet)
	s.client.Serve(443)
	s.sh("ip -4 addr flush dev eth0")
	w := startWatcher(t, s.host)
	links := s.host.Run("ip", "link")
	wantText(t, links, "gw-clash", mynetBridge)
	wantNoText(t, links, "gw-renamed")
	web := s.attach("web", othernet)

	s.host.Sh("ip addr add 172.23.0.200/32 dev eth0; ip addr add %s/24 dev eth0", s.host.IPv4)
	s.await(s.host.Node, "! ip link show gw-clash")
	s.host.Reaches(rig.TCP(s.client.IPv4, 443), "client")
	w.awaitText("overlaps")
	_, err := s.host.Container("late").Add(clash)
	wantCNIError(t, err, "overlaps", "eth0")
	wantText(t, s.host.Run("ip", "link"), mynetBridge)
	s.host.ReachesAll(web.Port(80), "web")
}
