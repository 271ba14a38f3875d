package test

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// nftForward makes a table of someone else's, whose forward chain holds body.
func nftForward(body string) string {
	return "nft 'table inet host { chain forward { type filter hook forward priority 0; " + body + "; }; }'"
}

// sh runs a script as it is, with no formatting.
func (s *site) sh(script string) {
	s.t.Helper()
	s.host.Run("sh", "-ec", script)
}

// Each host here forwards for its containers, as real packets show, so doctor must be silent.
func TestDoctorRaisesNoAlarmOnAHealthyHost(t *testing.T) {
	for name, script := range map[string]string{
		"FORWARD at DROP": "true",
		"legacy too":      "iptables-legacy -P FORWARD DROP; ip6tables-legacy -A FORWARD -j REJECT; iptables-legacy -t nat -A POSTROUTING -o tun0 -j MASQUERADE",
		"Docker": `ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0
			for chain in DOCKER DOCKER-USER DOCKER-ISOLATION-STAGE-1 DOCKER-ISOLATION-STAGE-2; do iptables -N $chain; done
			iptables -A FORWARD -j DOCKER-USER; iptables -A FORWARD -j DOCKER-ISOLATION-STAGE-1
			iptables -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
			iptables -A FORWARD -o docker0 -j DOCKER; iptables -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
			iptables -A DOCKER ! -i docker0 -o docker0 -j DROP; iptables -A DOCKER-USER -j RETURN
			iptables -A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
			iptables -A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
			iptables -t raw -A PREROUTING -d 172.17.0.2 ! -i docker0 -j DROP
			iptables -t nat -N DOCKER; iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
			iptables -t nat -A DOCKER ! -i docker0 -p tcp --dport 9090 -j DNAT --to-destination 172.17.0.2:80`,
		"ufw": `for chain in before user after-logging reject; do iptables -N ufw-$chain-forward; done
			for chain in before after-logging reject; do iptables -A FORWARD -j ufw-$chain-forward; done
			iptables -A ufw-before-forward -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
			iptables -A ufw-before-forward -p icmp --icmp-type 8 -j ACCEPT; iptables -A ufw-before-forward -j ufw-user-forward
			iptables -A ufw-after-logging-forward -m limit --limit 3/min -j LOG --log-prefix '[UFW BLOCK] '
			iptables -A ufw-reject-forward -j REJECT; ip6tables -A FORWARD -m rt --rt-type 0 -j DROP; iptables -P INPUT DROP`,
		"kube-proxy": kubeProxy("30080") + `
			iptables -N KUBE-FORWARD; iptables -N KUBE-SERVICES; iptables -A FORWARD -j KUBE-FORWARD
			iptables -A FORWARD -m conntrack --ctstate NEW -m comment --comment 'kubernetes service portals' -j KUBE-SERVICES
			iptables -A KUBE-SERVICES -d 10.96.0.9 -p tcp --dport 80 -j REJECT
			iptables -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP; iptables -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT`,
		"a native rule in iptables' table": "nft add rule ip filter FORWARD ct state invalid drop",
		"a table that accepts by sets": nftForward(`policy drop; ct state vmap { established : accept, invalid : drop };
			iifname "gw-*" accept; ip daddr { 10.0.0.0/8, 172.22.0.0/24 } meta l4proto . th dport { tcp . 80, udp . 80 } th dport { 22, 70-90 } accept;
			ip6 daddr fd00:22::/64 meta l4proto tcp ct original proto-dst 8080 accept; ip6 daddr fd00:22::2 udp dport 1-1023 accept`),
		"a table that accepts by a mark": `nft 'table inet marks { chain pre { type filter hook prerouting priority mangle; meta mark set meta mark | 4; }; }'
			` + nftForward("policy drop; ct state established accept; meta mark & 4 == 4 accept"),
		"a drop of what masquerade missed": "nft 'table ip leaks { chain late { type filter hook postrouting priority 200; oifname eth0 ip saddr 172.16.0.0/12 drop; }; }'",
		"notrack elsewhere, or too late": `iptables -t raw -A PREROUTING -p udp --dport 5353 -j NOTRACK
			nft 'table inet host { chain pre { type filter hook prerouting priority mangle; notrack; }; }'`,
		"a reverse path filter": `iptables -t mangle -N back; iptables -t mangle -A PREROUTING -j back; iptables -t raw -A PREROUTING -m rpfilter --invert -j DROP
			iptables -t mangle -A back -m rpfilter --validmark -j RETURN; iptables -t mangle -A back -j DROP
			nft 'table ip host { chain back { type filter hook prerouting priority mangle; policy drop; fib saddr . iif oif 0 drop; fib saddr . mark . iif oif exists accept; }; }'`,
		"a dormant table":   "nft 'table inet host { flags dormant; chain forward { type filter hook forward priority 0; policy drop; }; }'",
		"DNAT that is late": "nft 'table ip late { chain pre { type nat hook prerouting priority -90; tcp dport 8080 dnat to 10.0.0.1; }; }'",
		"a VPN's routes":    "ip route add 0.0.0.0/1 via 192.0.2.1; ip route add 128.0.0.0/1 via 192.0.2.1; ip route add blackhole 172.16.0.0/12",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.sh(script)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			s.wantEgress(web)
			s.wantPublished(web, 8080)
			s.host.Diagnose().WantNone()
			s.host.Diagnose("--port", "8080").WantNone()
			wantText(t, s.host.MustGangway("doctor"), "1 network, 1 attachment: no faults\n")
		})
	}
}

// kubeProxy writes a NodePort as kube-proxy's iptables mode does.
func kubeProxy(port string) string {
	return `for chain in SERVICES NODEPORTS MARK-MASQ SVC-A SEP-A SEP-B; do iptables -t nat -N KUBE-$chain; done
		iptables -t nat -A PREROUTING -j KUBE-SERVICES; iptables -t nat -A OUTPUT -j KUBE-SERVICES
		iptables -t nat -A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
		iptables -t nat -A KUBE-NODEPORTS -p tcp --dport ` + port + ` -j KUBE-SVC-A
		iptables -t nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000; iptables -t nat -A KUBE-SVC-A -j KUBE-MARK-MASQ
		iptables -t nat -A KUBE-SVC-A -m statistic --mode random --probability 0.5 -j KUBE-SEP-A; iptables -t nat -A KUBE-SVC-A -j KUBE-SEP-B
		iptables -t nat -A KUBE-SEP-A -p tcp -j DNAT --to-destination 172.22.0.98:80
		iptables -t nat -A KUBE-SEP-B -p tcp -m comment --comment default/shop -j DNAT --to-destination 172.22.0.99:80`
}

// Each cause really closes the port. doctor names it, and its commands open the port again.
func TestDoctorFindsWhatClosesAPort(t *testing.T) {
	for _, tc := range []struct {
		name, cause, check string
		says               []string
		// undo stands in where no command can be given.
		undo string
	}{
		{name: "nftables policy", cause: nftForward("policy drop; tcp dport 22 accept"), check: "nftables-drop",
			says: []string{"policy of chain forward", "table inet host", "egress from 172.22.0.2", "8080/tcp", "nft 'insert rule inet host forward iifname"}},
		{name: "nftables reject behind a map", check: "nftables-drop", says: []string{"chain wan", "no entry"},
			cause: `nft 'table ip host { chain wan { reject comment "no entry"; }; chain forward { type filter hook forward priority 5; iifname vmap { "eth0" : goto wan }; }; }'`},
		{name: "nftables drops replies", cause: nftForward("policy drop; ct state new accept"), check: "nftables-drop"},
		{name: "nftables drops before DNAT", check: "nftables-drop", says: []string{"chain early"},
			cause: "nft 'table inet host { chain early { type filter hook prerouting priority raw; fib daddr type local tcp dport 8080 drop; }; }'"},
		{name: "DOCKER-USER", check: "iptables-drop", says: []string{"chain DOCKER-USER", "iptables-nft"},
			cause: `iptables -N DOCKER-USER; iptables -I FORWARD 2 -j DOCKER-USER; iptables -A DOCKER-USER -m comment --comment "-j it's \"\$(shut)\"" -j DROP`},
		{name: "a drop of one port", cause: "iptables -I FORWARD 2 -p tcp -m multiport --dports 25,79:81 -j REJECT", check: "iptables-drop", says: []string{"8080/tcp"}},
		{name: "a catch-all ahead of gangway", cause: "iptables -I FORWARD 2 -j DROP", check: "iptables-drop", says: []string{"gangway repair"}},
		{name: "a goto ahead of gangway", cause: "iptables -N MINE; iptables -I FORWARD 2 -g MINE", check: "iptables-drop", says: []string{"(-g MINE)", "past gangway's accepts"}},
		{name: "a return ahead of gangway", cause: "iptables -I FORWARD 2 -i eth0 -j RETURN", check: "iptables-drop", says: []string{"(-i eth0 -j RETURN)", "past gangway's accepts"}},
		{name: "a reject of all TCP", cause: "iptables -I FORWARD 2 -p tcp -j REJECT", check: "iptables-drop", says: []string{"blocks egress from 172.22.0.2"}},
		{name: "a drop after routing", cause: "iptables-legacy -t mangle -A POSTROUTING -s 172.16.0.0/12 -o eth0 -j DROP", check: "iptables-drop", says: []string{"POSTROUTING"}},
		{name: "nftables drops after routing", check: "nftables-drop", says: []string{"chain late"},
			cause: `nft 'table ip host { chain late { type filter hook postrouting priority 0; oifname "gw-*" drop; }; }'`},
		{name: "NOTRACK", cause: "iptables -t raw -A PREROUTING -p tcp --dport 8080 -j CT --notrack", check: "untracked", says: []string{"8080/tcp"}},
		{name: "nftables' notrack", check: "untracked",
			cause: "nft 'table inet host { chain early { type filter hook prerouting priority raw; tcp dport 8080 notrack accept; }; }'"},
		{name: "a legacy policy", cause: "iptables-legacy -P FORWARD DROP", check: "iptables-drop", says: []string{"iptables-legacy", "gangway repair"}},
		{name: "a legacy rule", check: "iptables-drop", says: []string{"iptables-legacy table mangle"},
			cause: "iptables-legacy -t mangle -A FORWARD -m conntrack --ctstate DNAT --ctorigdstport 8080 -j DROP"},
		{name: "a policy in mangle", cause: "iptables -t mangle -P FORWARD DROP", check: "iptables-drop", says: []string{"-t mangle -I FORWARD"}},
		{name: "flushed iptables", cause: "iptables -F", check: "firewall-rules", says: []string{"GANGWAY-FORWARD"}},
		{name: "a deleted table", cause: "nft delete table inet gangway", check: "nat-rules"},
		{name: "a deleted port", cause: "nft flush map inet gangway ports4", check: "ports"},
		{name: "a bridge that is down", cause: "ip link set gw-mynet down", check: "links", says: []string{"bridge gw-mynet is down"}},
		{name: "a deleted bridge", cause: "ip link del gw-mynet", check: "links"},
		{name: "forwarding off", cause: forwardingOff, check: "sysctls", says: []string{"ip_forward"}},
		{name: "forwarding off on the uplink", cause: "sysctl -w net.ipv4.conf.eth0.forwarding=0", check: "sysctls", says: []string{"eth0.forwarding"}},
		{name: "leftover DNAT", check: "shadowed-port", says: []string{"8080/tcp", "CNI-DN-1", "172.22.0.99:80"},
			cause: `iptables -t nat -N CNI-DN-1; iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-DN-1
				iptables -t nat -A CNI-DN-1 -p tcp --dport 8080 -j DNAT --to-destination 172.22.0.99:80`},
		{name: "legacy REDIRECT", cause: "iptables-legacy -t nat -A PREROUTING -p tcp --dport 8080 -j REDIRECT --to-ports 81", check: "shadowed-port"},
		{name: "DNAT by a map", check: "shadowed-port", says: []string{"table ip old", "172.22.0.99:81"},
			cause: "nft 'table ip old { chain pre { type nat hook prerouting priority dstnat; dnat ip to tcp dport map { 8080 : 172.22.0.99 . 81 }; }; }'"},
		{name: "a NodePort", cause: kubeProxy("8080"), check: "shadowed-port", says: []string{"Kubernetes Service", "default/shop"}, undo: "iptables -t nat -F KUBE-NODEPORTS"},
		{name: "a NodePort in nftables mode", check: "shadowed-port", says: []string{"Kubernetes Service", "172.22.0.99:80"}, undo: "nft delete table ip kube-proxy",
			cause: `nft 'table ip kube-proxy { chain endpoint { meta l4proto tcp dnat to 172.22.0.99:80; }; chain service { numgen random mod 1 vmap { 0 : goto endpoint }; }
				chain pre { type nat hook prerouting priority dstnat; fib daddr type local meta l4proto . th dport vmap { tcp . 8080 : goto service }; }; }'`},
		{name: "a narrower route", cause: "ip route add 172.22.0.0/25 via 192.0.2.1", check: "overlap", says: []string{"172.22.0.0/25 by eth0"}},
		{name: "a blackhole", cause: "ip route add blackhole 172.22.0.2", check: "overlap"},
		{name: "policy routing", cause: "ip route add 172.16.0.0/12 via 192.0.2.1 table 52; ip rule add lookup 52", check: "overlap", says: []string{"routing rule"}},
		{name: "a lost address", cause: "ip -n web addr del 172.22.0.2/24 dev eth0", check: "container", says: []string{"lacks its address"},
			undo: "ip -n web addr add 172.22.0.2/24 dev eth0; ip -n web route add default via 172.22.0.1"},
		// These are the rules of firewalld 2.3 with StrictForwardPorts=yes.
		{name: "strict forward ports", check: "firewalld-strict", says: []string{"StrictForwardPorts", "8080/tcp"}, undo: "nft delete table inet firewalld",
			cause: `nft 'table inet firewalld { chain filter_FORWARD_dnat { meta l4proto tcp ct original proto-dst 9090 accept; reject with icmpx admin-prohibited; }
				chain filter_FORWARD { type filter hook forward priority 10; ct state { established, related } accept; ct status dnat jump filter_FORWARD_dnat; }; }'`},
	} {
		t.Run(tc.name, func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			s.sh(tc.cause)
			s.client.Blocked(rig.TCP(s.host.IPv4, 8080))

			before := s.host.Snapshot()
			found := s.host.Diagnose().Want("fault", tc.check, tc.says...)
			s.host.Diagnose("--port", "8080/tcp").Want("fault", tc.check)
			wantText(t, s.host.Gangway("doctor").Stdout, append(found.Commands, "fault: "+found.Message, found.Effect, "remedy: ")...)
			s.host.Unchanged(before)

			if tc.undo != "" {
				s.sh(tc.undo)
			} else {
				s.host.Mend(found)
			}
			s.wantPublished(web, 8080)
			s.wantEgress(web)
			s.host.Diagnose().WantNone()
		})
	}
}

func TestDoctorNotesWhatBreaksNothing(t *testing.T) {
	for _, tc := range []struct{ name, cause, check, says string }{
		{"an admin chain's drop", "iptables -A CNI-ADMIN -p udp -j DROP", "admin-chain", "8080/udp"},
		{"an admin chain's drop of other traffic", "iptables -A CNI-ADMIN -d 10.9.0.0/16 -j DROP", "admin-chain", "CNI-ADMIN"},
		{"a port kept to the LAN", nftForward("ct state new ct status dnat ip saddr != 192.0.2.0/24 drop"), "nftables-drop", "some peers"},
		{"a NetworkPolicy", "iptables -N KUBE-ROUTER-FORWARD; iptables -I FORWARD 2 -j KUBE-ROUTER-FORWARD; iptables -A KUBE-ROUTER-FORWARD -d 172.22.0.2 -p udp -j REJECT",
			"network-policy", "8080/udp"},
		{"no default route", "ip route del default", "route", "no default route in IPv4"},
		{"a wider route", "ip route add 172.16.0.0/12 via 192.0.2.1", "overlap", "172.16.0.0/12"},
		{"a jump out of place", "iptables -I FORWARD -p icmp -j ACCEPT", "firewall-rules", "GANGWAY-ADMIN"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			s := newSite(t)
			s.attach("web", mynet, rig.Publish(8080, 80))
			s.sh(tc.cause)
			s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
			s.host.Diagnose().Want("note", tc.check, tc.says)
			wantText(t, s.host.MustGangway("doctor"), "no faults, 1 note")
		})
	}
}

func TestDoctorOpensAFirewallThatGangwayMayNotTouch(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(ipamV4, `"backend": "none"`), rig.Publish(8080, 80))
	web.Blocked(rig.TCP(s.internet.IPv4, 443))
	s.host.Mend(s.host.Diagnose().Want("fault", "iptables-drop", "policy of chain FORWARD"))
	s.wantEgress(web)
	s.wantPublished(web, 8080)
	s.host.Diagnose().WantNone()
}

func TestDoctorNotesEgressThatIsNarrowed(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(ipamV4))
	s.internet.Serve(22)
	s.sh("iptables -I FORWARD 2 -p tcp --dport 443 -j DROP; iptables -I FORWARD 2 -p udp -j DROP")
	web.Blocked(rig.TCP(s.internet.IPv4, 443))
	web.Reaches(rig.TCP(s.internet.IPv4, 22), "internet")
	wantText(t, s.host.MustGangway("doctor"), "no faults, 2 notes")
}

func TestDoctorFindsADropOfIPv6OnAnIdleNetwork(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet).MustDel(mynet)
	s.host.Diagnose().WantNone()
	s.sh("ip6tables -I FORWARD 2 -i gw-mynet -j DROP")
	s.host.Mend(s.host.Diagnose().Want("fault", "iptables-drop", "ip6tables-nft", "egress from fd00:22::2"))
	s.wantEgress(s.attach("next", mynet))
}

func TestDoctorOnAKubernetesNode(t *testing.T) {
	s := newSite(t)
	s.setBridgeNetfilter("1") // skips where the module is not loaded
	s.host.SetSysctl("bridge/bridge-nf-call-iptables", "0")
	s.attach("job", othernet)
	s.attach("under-podman", othernet, rig.Arg("K8S_POD_NAME", "web"))
	s.host.Diagnose().WantNone()

	pod := s.attach("pod", mynetWith(ipamV4, `"clusterCIDRs": ["172.22.0.0/16"]`))
	s.attach("dns", mynetWith(ipamV4, `"clusterCIDRs": ["172.22.0.0/16"]`))
	s.sh("ip route add 172.22.0.0/16 via 192.0.2.1; iptables -t nat -A PREROUTING -d 192.0.2.200 -j DNAT --to-destination 172.22.0.3")
	service := rig.TCP(netip.MustParseAddr("192.0.2.200"), 80)
	pod.Blocked(service)
	s.host.Mend(s.host.Diagnose().Want("fault", "br-netfilter", "bridge-nf-call-iptables"))
	pod.Reaches(service, "dns")
	s.host.Diagnose().WantNone()

	s.sh(nftForward(`policy drop; ct state established accept; iifname "gw-*" accept`))
	s.sh("ip route add 172.22.1.0/24 via 192.0.2.77")
	s.host.Mend(s.host.Diagnose().Want("fault", "nftables-drop", "pods on other nodes", "NodePorts", "node 192.0.2.77"))
	s.host.Diagnose().WantNone()
}

func TestDoctorFindsADropOfAnAdmittedSource(t *testing.T) {
	for _, sources := range []string{"192.0.2.0/24", "0.0.0.0/0"} {
		t.Run(sources, func(t *testing.T) { wantDropOfAdmittedFound(t, sources) })
	}
}

func wantDropOfAdmittedFound(t *testing.T, sources string) {
	s := newSite(t)
	web := s.attach("web", mynetWith(ipamV4, `"ingressCIDRs": ["`+sources+`"]`))
	s.client.Sh("ip route add 172.22.0.0/24 via %s", s.host.IPv4)
	s.host.Diagnose().WantNone()
	s.sh(nftForward(`policy drop; ct state established accept; iifname "gw-*" accept`))
	s.client.Blocked(rig.TCP(web.IPv4, 80))
	s.host.Mend(s.host.Diagnose().Want("fault", "nftables-drop", "ingressCIDRs "+sources))
	s.client.Reaches(rig.TCP(web.IPv4, 80), "web")
	s.host.Diagnose().WantNone()
}

func TestDoctorFindsAnMTUAboveTheUplinks(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	s.sh("ip link set eth0 mtu 1400")
	s.host.Mend(s.host.Diagnose().Want("fault", "mtu", "MTU 1500", "1400 of the uplink eth0"))
	wantText(t, web.Run("ip", "link", "show", "eth0"), "mtu 1400")
	s.host.Diagnose().WantNone()
}

func TestDoctorWatchesARangeFill(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"ipam": {"ranges": [[
		{"subnet": "172.22.0.0/24", "rangeEnd": "172.22.0.2"}, {"subnet": "172.22.1.0/24", "rangeEnd": "172.22.1.10"}]]}`)
	for i := range 8 {
		s.attach(fmt.Sprint("c", i), conflist)
	}
	s.host.Diagnose().WantNone()
	s.attach("ninth", conflist)
	s.host.Diagnose().Want("note", "range", "1 of its 10 addresses")
	last := s.attach("tenth", conflist)
	s.host.Diagnose().Want("fault", "range", "0 of its 10 addresses")

	s.end(last)
	s.host.Diagnose().Want("note", "range", "1 of its 10 addresses")
}

// end destroys c with no DEL, and waits until gangway can tell.
func (s *site) end(c *rig.Container) {
	s.t.Helper()
	c.Destroy()
	rig.Eventually(s.t, 30*time.Second, func() error {
		if out := s.host.MustGangway("ls", "--address", c.IPv4.String()); !strings.Contains(out, "dead") {
			return errors.New(out)
		}
		return nil
	})
}

func TestDoctorNotesTheDeadAndTheLingering(t *testing.T) {
	s := newSite(t)
	s.end(s.attach("web", mynet, rig.Publish(8080, 80)))
	before := s.host.Snapshot()
	dead := s.host.Diagnose().Want("note", "dead", "container web")
	s.host.MustGangway("doctor")
	s.host.Diagnose("--port", "8080").Want("fault", "dead")
	s.host.Unchanged(before)
	s.host.Mend(dead)
	s.host.Diagnose().WantNone()

	s.attach("db", mynet)
	s.sh("umount -l /run/netns/db")
	s.host.Mend(s.host.Diagnose().Want("note", "lingering", "gangway detach db"))
	s.host.Diagnose().WantNone()
}

func TestDoctorNotesAHostThatHasBecomeARouter(t *testing.T) {
	s := newSite(t)
	storage := s.host.Container("storage")
	storage.Serve(80)
	s.sh(`ip link add eth1 up type veth peer name eth0 netns storage; ip addr add 203.0.113.1/24 dev eth1
		ip -n storage addr add 203.0.113.2/24 dev eth0; ip -n storage link set eth0 up; ip -n storage route add default via 203.0.113.1`)
	s.client.Sh("ip route add 203.0.113.0/24 via %s", s.host.IPv4)
	behind := rig.TCP(netip.MustParseAddr("203.0.113.2"), 80)
	web := s.attach("web", mynetWith(ipamV4), rig.Publish(8080, 80))
	s.host.Diagnose().WantNone()

	s.sh("iptables -P FORWARD ACCEPT; sysctl -w net.ipv4.ip_forward=1")
	s.host.MustGangway("repair")
	s.client.Reaches(behind, "storage")
	s.host.Mend(s.host.Diagnose().Want("note", "router", "eth0 to eth1", "eth1 to eth0"))
	s.client.Blocked(behind)
	s.wantPublished(web, 8080)
	s.host.Diagnose().WantNone()
}

func TestDoctorUnderTheReferencesNames(t *testing.T) {
	for _, names := range [][]string{referenceNames, {"portmap"}, {"firewall", "portmap"}, {"host-local"}} {
		t.Run(strings.Join(names, ","), func(t *testing.T) {
			s := newSite(t)
			useNames(t, s.host, names...)
			s.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
			web := s.attach("web", oldChain("iptables", 20), rig.Publish(8080, 80))
			s.wantEgress(web)
			s.host.Diagnose().WantNone()
			wantText(t, s.host.MustGangway("ls"), "172.22.0.2,fd00:22::2", "alive")
			if !slices.Contains(names, "portmap") {
				return
			}
			s.wantPublished(web, 8080)
			s.host.Diagnose("--port", "8080").WantNone()
			s.sh(nftForward("policy drop"))
			s.host.Mend(s.host.Diagnose("--port", "8080").Want("fault", "nftables-drop"))
			s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
		})
	}
}

func TestDoctorSaysWhatItCouldNotRead(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet)
	s.host.WriteFile("/run/broken/iptables-legacy", "#!/bin/sh\necho out of order >&2; exit 3\n")
	s.sh("iptables-legacy -t mangle -P FORWARD DROP; chmod +x /run/broken/iptables-legacy")
	wantText(t, s.host.Sh("PATH=/run/broken:$PATH %s doctor", rig.Gangway(t)), "note: list table mangle with iptables-legacy", "out of order")
}

func TestDoctorOnAnUntouchedHost(t *testing.T) {
	s := newSite(t)
	before := s.host.Snapshot()
	wantText(t, s.host.MustGangway("doctor"), "no networks, no attachments: no faults")
	s.host.Diagnose("--port", "80").Want("fault", "unpublished")
	s.host.Unchanged(before)
	if tables := s.host.Try("cat", "/proc/net/ip_tables_names", "/proc/net/ip6_tables_names").Stdout; tables != "" {
		t.Errorf("legacy tables were loaded: %s", tables)
	}
}
