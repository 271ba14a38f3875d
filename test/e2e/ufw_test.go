//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// newUfwSite has ufw as its package leaves it: installed, and off.
func newUfwSite(t *testing.T) *walledSite {
	t.Helper()
	s := newWalledSite(t)
	installUfw(s.host)
	return s
}

func installUfw(h *rig.Host) {
	h.InstallFirewall("ufw")
	// Modules and some sysctls belong to the real machine.
	h.Sh(`cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw
		sed -i 's/^IPT_MODULES=.*/IPT_MODULES=""/; s|^IPT_SYSCTL=.*|IPT_SYSCTL=/dev/null|' /etc/default/ufw`)
}

func TestUfw(t *testing.T) {
	s := newUfwSite(t)
	s.host.Sh("ufw --force enable")
	s.wantWalled(s.client)
	conflist := walledNetwork()
	web := s.attach("web", conflist, rig.Publish(8080, 80))
	s.routeTo(s.client, web)
	s.wantThrough(web)

	for _, command := range []string{"reload", "default reject routed", "logging high", "deny 8080"} {
		s.host.Sh("ufw %s", command)
		s.wantThrough(web)
		s.client.Blocked(web.Port(80)...)
		web.MustCheck(conflist)
	}
	s.wantWalled(s.client)
	s.wantWalled(web.Node)
	s.host.Serve(4646)
	recipe := strings.Split(rig.Recipe(t, "firewall.md", "ufw route deny"), "\n")
	closeEgress, closePort, openHost := recipe[0], recipe[1], recipe[2]
	s.host.Run("sh", "-ec", openHost)
	web.ReachesAll(s.host.Port(4646), "host")

	s.host.Run("sh", "-ec", closeEgress)
	s.wantNoEgress(web)
	s.client.ReachesAll(s.host.Port(8080), "web")
	s.host.Run("sh", "-ec", closePort+"\nufw reload")
	s.attach("next", conflist)
	s.wantNoEgress(web)
	s.client.Blocked(s.host.Port(8080)...)
}

func TestUfwEnabledAfterTheContainer(t *testing.T) {
	s := newUfwSite(t)
	friend := s.lan.Client("friend")
	web := s.attach("web", walledNetwork(fmt.Sprintf(`"ingressCIDRs": ["%s/32", "%s/128"]`, friend.IPv4, friend.IPv6)), rig.Publish(8080, 80))
	s.routeTo(friend, web)
	s.host.Sh("ufw route deny in on gw-mynet to any port 444; ufw --force enable")
	s.wantWalled(s.client)
	s.wantThrough(web)

	// ufw appended its chains behind gangway's jump.
	s.lan.Internet.Serve(444)
	web.ReachesAll(s.lan.Internet.Port(444), "internet")
	s.host.MustGangway("repair")
	web.Blocked(s.lan.Internet.Port(444)...)
	s.wantThrough(web)
	friend.ReachesAll(web.Port(80), "web")

	s.host.Sh("iptables -D FORWARD -j GANGWAY-FORWARD; ip6tables -D FORWARD -j GANGWAY-FORWARD")
	s.wantNoEgress(web)
}
