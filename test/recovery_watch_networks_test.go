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

// migrate writes cni0 into a conflist that names no bridge.
func TestWatcherMakesANamedBridgeOnlyIfNobodyElseMay(t *testing.T) {
	t.Parallel()
	migrated := rig.Conflist("migrated", `"bridge": "cni0", "ipam": {"subnet": "172.24.0.0/24"}`)
	for name, c := range map[string]struct {
		other string
		made  bool
	}{
		"beside a network manager's": {rig.Conflist("other", `"bridge": "br0", `+ipamV4), true},
		"beside loopback":            {rig.Chain("1.0.0", "lo", `{"type": "loopback"}`), true},
		"beside its own copy":        {migrated, true},
		"beside flannel":             {rig.Chain("1.0.0", "other", `{"type": "flannel"}`), false},
		"beside the reference's":     {rig.Chain("1.0.0", "other", `{"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}`), false},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.host.OwnEtc()
			s.sh("mkdir -p /etc/cni; mount -t tmpfs tmpfs /etc/cni") // or it is the real machine's
			s.host.WriteFile("/etc/cni/net.d/migrated.conflist", migrated)
			s.host.WriteFile("/etc/cni/net.d/other.conflist", c.other)
			s.host.WriteFile("/etc/cni/net.d/plain.conflist", othernet)
			startWatcher(t, s.host)
			addresses := s.host.Run("ip", "addr")
			wantText(t, addresses, "172.23.0.1/")
			wantNoText(t, addresses, "br0")
			if !c.made {
				wantNoText(t, addresses, "cni0")
				return
			}
			wantText(t, addresses, "172.24.0.1/24")
			s.attach("web", migrated).Reaches(rig.TCP(s.internet.IPv4, 443), "internet")
		})
	}
}
