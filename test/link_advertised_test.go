package test

import "testing"

func TestLinkThatComesLaterHearsItsRouter(t *testing.T) {
	s := newOpenSite(t)
	web := s.attach("web", mynet)
	modem := s.host.Container("modem").Node
	modem.SetSysctl("ipv6/conf/default/accept_dad", "0")
	s.host.Sh("ip link add wwan0 up type veth peer name eth0 netns modem")
	modem.Sh("ip link set eth0 up")
	wantLearned(t, modem, "eth0", "2001:db8:6::/64", s.host.Node)

	// A bridge that comes later too forwards, and costs the link no route.
	db := s.attach("db", othernet)
	wantText(t, s.host.Sh("ip -6 route show default dev wwan0"), "via fe80:")
	s.wantEgress(web)
	s.wantEgress(db)
}
