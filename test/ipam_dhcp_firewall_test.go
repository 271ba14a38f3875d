package test

import (
	"fmt"
	"testing"
)

var dhcpBridgeAlone = chainOf(`{"type": "bridge", ` + ipamDHCP + `}`)

// The reference's bridge runs no iptables, and needs none while br_netfilter is off.
func TestDHCPUnderTheNameBridgeNeedsNoFirewallProgram(t *testing.T) {
	s := newDHCPSite(t)
	s.setBridgeNetfilter("0")
	viaLegacy.run(s.host, "-P FORWARD DROP")
	s.removeFirewallPrograms()
	s.serveDHCP()
	web := s.attach("web", dhcpBridgeAlone)
	s.wantOnLAN(web)
	web.MustCheck(dhcpBridgeAlone)
}

func TestDHCPOpensFORWARDBetweenClientAndServerAlone(t *testing.T) {
	s := newDHCPSite(t)
	s.setBridgeNetfilter("1")
	s.sh("iptables -D FORWARD -i br0 -o br0 -j ACCEPT")
	s.serveDHCP()
	web := s.attach("web", dhcpBridgeAlone)
	s.awaitRenewal(web)

	// The container counts what the LAN sends it. The last pair is the control.
	pairs := [][2]int{{67, 67}, {68, 68}, {67, 68}}
	for _, ports := range pairs {
		web.Sh("iptables -A INPUT -s %s -p udp --sport %d --dport %d", s.client.IPv4, ports[0], ports[1])
		s.client.Sh(`nft 'table ip t { chain out { type filter hook output priority raw; }; }; flush chain ip t out; add rule ip t out udp dport %d udp sport set %d'
			bash -c 'echo >/dev/udp/%s/%[1]d'`, ports[1], ports[0], web.IPv4)
	}
	const counted = `iptables -vxnL INPUT | awk '/spt:/ { printf "%d", $1 }'`
	s.await(web.Node, fmt.Sprintf(`%s | grep '1$'`, counted))
	wantText(t, web.Run("sh", "-c", counted), "001")

	web.MustDel(dhcpBridgeAlone)
	s.host.MustGangway("uninstall")
	wantNoText(t, s.host.Run("iptables", "-S"), "GANGWAY")
}
