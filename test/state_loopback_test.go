package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// An idle network goes with a lost plan, and its guard with it.
func TestLoopbackClosesWithItsGuardAfterThePlanIsLost(t *testing.T) {
	const localnet = "ipv4/conf/br0/route_localnet"
	s := newSite(t)
	s.host.Sh("ip link add br0 up type bridge")
	conflist := mynetWith(ipamDual, `"bridge": "br0"`)
	s.attach("web", conflist, rig.Publish(8080, 80)).MustDel(conflist)
	if got := s.host.Sysctl(localnet); got != "1" {
		t.Fatalf("route_localnet is %s before the loss", got)
	}
	s.host.Sh("rm -r /run/gangway")
	s.host.MustGangway("repair")
	wantNoText(t, s.host.Sh("nft list ruleset"), "br0")
	if got := s.host.Sysctl(localnet); got != "0" {
		t.Errorf("route_localnet is %s, and nothing guards the host's loopback", got)
	}
}
