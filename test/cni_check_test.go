package test

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// editRules is a script that loads gangway's table again after a sed command.
func editRules(sed string) string {
	return `rules=$(nft list table inet gangway | sed '` + sed + `'); nft delete table inet gangway; echo "$rules" | nft -f -`
}

func TestCheckNamesTheDamage(t *testing.T) {
	for name, tc := range map[string]struct {
		// host and container are scripts. VETH stands for the host's end.
		host, container string
		want            string
	}{
		"IPv4 address gone":    {container: "ip addr del 172.22.0.2/24 dev eth0", want: "172.22.0.2"},
		"IPv6 address gone":    {container: "ip addr del fd00:22::2/64 dev eth0", want: "fd00:22::2"},
		"wrong prefix length":  {container: "ip addr add 172.22.0.2/16 dev eth0; ip addr del 172.22.0.2/24 dev eth0", want: "172.22.0.2/24"},
		"gateway gone":         {host: "ip addr del 172.22.0.1/24 dev gw-mynet", want: "172.22.0.1"},
		"IPv4 route gone":      {container: "ip route del default", want: "route"},
		"IPv6 route gone":      {container: "ip -6 route del default", want: "route"},
		"interface down":       {container: "ip link set eth0 down", want: "eth0"},
		"interface gone":       {container: "ip link del eth0", want: "VETH"},
		"veth down":            {host: "ip link set VETH down", want: "VETH"},
		"veth off the bridge":  {host: "ip link set VETH nomaster", want: "VETH"},
		"bridge down":          {host: "ip link set gw-mynet down", want: "gw-mynet"},
		"bridge gone":          {host: "ip link del gw-mynet", want: "gw-mynet"},
		"forwarding off":       {host: forwardingOff, want: "forward"},
		"lease gone":           {host: "rm " + mynetLeases + "172.22.0.2", want: "lease"},
		"someone else's lease": {host: `printf 'other\r\neth0' >` + mynetLeases + "fd00:22::2", want: "lease"},
		"port gone":            {host: editRules(`/elements = .*tcp \. 8080/d`), want: "8080/tcp"},
		"port leads elsewhere": {host: editRules(`s/172.22.0.2 \. 80/172.22.0.9 . 80/`), want: "8080/tcp"},
		"masquerade gone":      {host: editRules(`/masquerade/d`), want: "masquerade"},
		"table gone":           {host: "nft delete table inet gangway", want: "inet gangway"},
		"IPv4 jump gone":       {host: "iptables -D FORWARD -j GANGWAY-FORWARD", want: "GANGWAY-FORWARD"},
		"IPv6 jump gone":       {host: "ip6tables -D FORWARD -j GANGWAY-FORWARD", want: "GANGWAY-FORWARD"},
		"admin jump gone":      {host: "iptables -D FORWARD -j GANGWAY-ADMIN", want: "GANGWAY-ADMIN"},
		"admin rules gone":     {host: "iptables -F GANGWAY-ADMIN", want: "GANGWAY-ADMIN"},
		"one accept gone":      {host: "iptables -D GANGWAY-FORWARD 1", want: "GANGWAY-FORWARD"},
		"accept made a drop":   {host: "iptables -R GANGWAY-FORWARD 1 -i gw-mynet -j DROP", want: "GANGWAY-FORWARD"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			web := s.host.Container("web")
			veth := strings.NewReplacer("VETH", web.MustAdd(mynet, tcpOn("", 8080)).Interfaces[1].Name)
			web.MustCheck(mynet)

			s.host.Run("sh", "-ec", veth.Replace(tc.host))
			web.Run("sh", "-ec", tc.container)
			wantCNIError(t, s.checkChangingNothing(web, mynet), veth.Replace(tc.want))
			web.MustDel(mynet)
		})
	}
}

func (s *site) checkChangingNothing(c *rig.Container, conflist string) error {
	s.t.Helper()
	state := func() rig.Snapshot {
		return append(append(s.host.Snapshot(), c.Snapshot()...), "forwarding "+s.host.Sysctl("ipv4/conf/default/forwarding"))
	}
	before := state()
	err := c.Check(conflist)
	if diff := before.Diff(state()); diff != "" {
		s.t.Errorf("CHECK made changes:\n%s", diff)
	}
	return err
}

func TestCheckPassesAHealthyContainer(t *testing.T) {
	for name, tc := range map[string]struct{ host, container, conflist string }{
		"untouched":       {},
		"new MAC and MTU": {container: "ip link set eth0 address 02:00:00:00:aa:01 mtu 1400"},
		"more of its own": {container: "ip addr add 203.0.113.5/24 dev eth0; ip route add 10.0.0.0/8 via 172.22.0.1"},
		"VPN's routes": {container: `ip link add tun0 up type veth peer name far; ip route replace default dev tun0
			ip -6 route del default; ip route add ::/1 dev tun0; ip route add 8000::/1 dev tun0
			ip route add 192.0.2.0/24 via 172.22.0.1; ip route add 2001:db8:1::/64 via fd00:22::1`},
		"link down and up": {container: `ip link set eth0 down; ip link set eth0 up
			ip route add default via 172.22.0.1; ip route add default via fd00:22::1`},
		"new uplink MTU":   {host: "ip link set eth0 mtu 1400"},
		"operator's rules": {host: "iptables -A CNI-ADMIN -s 203.0.113.0/24 -j DROP"},
		"rules reloaded":   {host: editRules("") + "; iptables-save | iptables-restore"},
		"rules around the jumps": {host: `for c in iptables ip6tables; do
			$c -N THEIRS; $c -I FORWARD -j THEIRS; $c -A FORWARD -j THEIRS; done`},
		"jumps swapped":   {host: "iptables -D FORWARD -j GANGWAY-ADMIN; iptables -A FORWARD -j GANGWAY-ADMIN"},
		"conflist edited": {conflist: mynetWith(`"bridge": "br7", "mtu": 1300, "ipMasq": false, "iptablesAdminChainName": "NEW", "ipam": {"subnet": "172.29.0.0/24"}`)},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			s.host.Run("sh", "-ec", tc.host)
			web.Run("sh", "-ec", tc.container)
			s.wantPublished(web, 8080)
			if tc.conflist == "" {
				tc.conflist = mynet
			}
			if err := s.checkChangingNothing(web, tc.conflist); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestCheckPassesRoutesThatAVPNReplaced(t *testing.T) {
	bothWays(t, func(t *testing.T, s *site) {
		chain := chainOf(strings.Replace(bridgeEntry, `"routes": [`, `"routes": [{"dst": "10.0.0.0/8"}, `, 1))
		web := s.attach("web", chain)
		web.Sh(`ip link add tun0 up type veth peer name far; ip route replace 10.0.0.0/8 dev tun0
			ip route replace blackhole default; ip -6 route del default; ip -6 route add unreachable default`)
		web.MustCheck(chain)
		web.Sh("ip route del 10.0.0.0/8")
		if web.Check(chain) == nil {
			t.Error("CHECK passes with a route gone")
		}
	})
}

func TestCheckIgnoresOthersDamage(t *testing.T) {
	s := newSite(t)
	web, neighbour := s.attach("web", mynet, tcpOn("", 8080)), s.attach("neighbour", mynet)
	stranger := s.attach("stranger", othernet)
	s.host.Sh("ip link del gw-othernet; rm %s%s", mynetLeases, neighbour.IPv4)
	wantCNIError(t, neighbour.Check(mynet))
	wantCNIError(t, stranger.Check(othernet))
	web.MustCheck(mynet)
}

func TestCheckOfAnUnknownContainer(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet)
	wantCNIError(t, s.checkChangingNothing(s.host.Container("ghost"), mynet), "ghost")
}
