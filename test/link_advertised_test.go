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

func TestUninstallPutsAcceptRABack(t *testing.T) {
	s := newOpenSite(t)
	s.host.Sh("ip link add wwan0 type veth peer name wwan1; sysctl -qw net.ipv6.conf.eth0.accept_ra=1 net.ipv6.conf.wwan0.accept_ra=2 net.ipv6.conf.wwan1.accept_ra=0")
	settings := func() string { return s.host.Sh("cd /proc/sys/net/ipv6/conf; grep . */accept_ra */forwarding") }
	wantLearned(t, s.client, "eth0", "2001:db8:6::/64", s.host.Node)
	before := settings()

	web := s.attach("web", mynet)
	wantText(t, s.host.Sh("ip -6 route show default proto ra"), "via fe80:")
	wantLearned(t, s.client, "eth0", "2001:db8:7::/64", s.host.Node)
	web.MustDel(mynet)
	s.host.Sh("rm -rf /run/gangway")
	s.host.MustGangway("uninstall")
	if after := settings(); after != before {
		t.Errorf("the settings were\n%s\nand are\n%s", before, after)
	}
	wantText(t, s.host.Sh("ip -6 route show default proto ra"), "via fe80:")
}
