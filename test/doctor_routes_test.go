package test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// The host's address on its second uplink, and a client beyond that link's router.
var (
	secondAddress = [2]netip.Addr{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("2001:db8:3::1")}
	distantClient = [2]netip.Addr{netip.MustParseAddr("203.0.113.200"), netip.MustParseAddr("2001:db8:4::200")}
	tunnelAddress = [2]netip.Addr{netip.MustParseAddr("100.64.0.1"), netip.MustParseAddr("fd7a::1")}
)

// cable joins a new link of the host's to a machine that serves on port 443.
// own and theirs are the two ends' addresses in each family.
func (s *site) cable(link, name string, own, theirs [2]string) *rig.Node {
	s.t.Helper()
	peer := s.host.Container(name)
	peer.Serve(443)
	peer.IPv4, peer.IPv6 = netip.MustParsePrefix(theirs[0]).Addr(), netip.MustParsePrefix(theirs[1]).Addr()
	s.host.Sh(`ip link add %[1]s type veth peer name eth0 netns %[2]s; sysctl -w net.ipv6.conf.%[1]s.accept_dad=0
		ip link set %[1]s up; ip addr add %[3]s dev %[1]s; ip addr add %[4]s dev %[1]s nodad`, link, name, own[0], own[1])
	peer.Sh(`sysctl -w net.ipv6.conf.eth0.accept_dad=0; ip link set lo up; ip link set eth0 up
		ip addr add %s dev eth0; ip addr add %s dev eth0 nodad`, theirs[0], theirs[1])
	return peer.Node
}

// secondUplink adds eth1 and its router, with a default route in table 2 that no rule uses yet.
// It also returns a client beyond that router.
func (s *site) secondUplink() (router, distant *rig.Node) {
	s.t.Helper()
	router = s.cable("eth1", "isp", [2]string{"203.0.113.1/25", "2001:db8:3::1/64"}, [2]string{"203.0.113.2/25", "2001:db8:3::2/64"})
	far := s.host.Container("distant")
	far.IPv4, far.IPv6 = distantClient[0], distantClient[1]
	s.sh(`ip route add default via 203.0.113.2 table 2; ip route add default via 2001:db8:3::2 table 2
		ip link add far netns isp type veth peer name eth0 netns distant`)
	router.Sh(`sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.far.accept_dad=0; ip link set far up
		ip addr add 203.0.113.129/25 dev far; ip addr add 2001:db8:4::1/64 dev far nodad`)
	far.Sh(`sysctl -w net.ipv6.conf.eth0.accept_dad=0; ip link set eth0 up; ip addr add %s/25 dev eth0; ip addr add %s/64 dev eth0 nodad
		ip route add default via 203.0.113.129; ip route add default via 2001:db8:4::1`, far.IPv4, far.IPv6)
	return router, far.Node
}

// tunnel adds a link as Tailscale does: with no subnet, and with its peer in table 52.
func (s *site) tunnel() *rig.Node {
	s.t.Helper()
	peer := s.cable("tailscale0", "peer", [2]string{"100.64.0.1/32", "fd7a::1/128"}, [2]string{"100.64.7.7/10", "fd7a::77/48"})
	s.sh(`ip route add 100.64.7.7 dev tailscale0 table 52; ip route add fd7a::77 dev tailscale0 table 52
		ip -4 rule add lookup 52 priority 5270; ip -6 rule add lookup 52 priority 5270`)
	return peer
}

func TestDoctorFindsAContainerWithNoRouteBack(t *testing.T) {
	for name, keys := range map[string]string{
		"no default route": ipamDual + `, "isDefaultGateway": false`,
		"flannel's routes": `"isDefaultGateway": false, "ipam": {"subnet": "172.22.0.0/24", "routes": [{"dst": "172.22.0.0/16"}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynetWith(keys), rig.Publish(8080, 80))
			s.client.Blocked(s.host.Port(8080)...)
			s.host.Diagnose().Want("fault", "container-route", "no route back", "isDefaultGateway")
			s.host.Diagnose("--port", "8080").Want("fault", "container-route")

			web.MustDel(mynet)
			s.attach("next", mynetWith(keys, `"masqAll": true`), rig.Publish(8080, 80))
			s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "next")
			s.host.Diagnose("--port", "8080").WantNone()
			s.host.Diagnose().Want("note", "container-route", "no route to other machines")
		})
	}
}

func TestDoctorFindsRepliesThatLeaveByTheWrongUplink(t *testing.T) {
	s := newSite(t)
	_, distant := s.secondUplink()
	s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Serve(22)
	s.host.Diagnose().WantNone()
	s.host.Sh("ip -4 rule add from %s lookup 2; ip -6 rule add from %s lookup 2", secondAddress[0], secondAddress[1])
	distant.ReachesAll(rig.Targets(22, secondAddress[:]...)[:1], "host")
	distant.Blocked(rig.Targets(8080, secondAddress[:]...)...)

	s.host.Diagnose("--port", "8080").Want("fault", "reply-route", "leave by eth0", "came in by eth1")
	for _, addr := range secondAddress {
		s.host.Mend(s.host.Diagnose().Want("fault", "reply-route", addr.String()))
	}
	distant.ReachesAll(rig.Targets(8080, secondAddress[:]...), "web")
	s.client.ReachesAll(s.host.Port(8080), "web")

	t.Log("the same rules take the host's own connections away from the bridge")
	s.host.Blocked(rig.Targets(8080, secondAddress[:]...)...)
	s.host.Diagnose("8080").Want("fault", "route", "packets from 203.0.113.1")
	s.host.Mend(s.host.Diagnose().Want("fault", "route", "its own published ports"))
	s.host.ReachesAll(rig.Targets(8080, secondAddress[:]...), "web")
	s.host.Diagnose().WantNone()

	s.sh("sysctl -w net.ipv4.conf.eth1.rp_filter=1")
	distant.Blocked(rig.TCP(secondAddress[0], 8080))
	s.host.Mend(s.host.Diagnose().Want("fault", "rp-filter", "eth1"))
	distant.Reaches(rig.TCP(secondAddress[0], 8080), "web")
}

func TestDoctorFindsADropTowardsOneLink(t *testing.T) {
	s := newSite(t)
	peer := s.tunnel()
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	web.ReachesAll(peer.Port(443), "peer")
	s.host.Diagnose().WantNone()
	s.sh(`iptables -N ts-forward; iptables -I FORWARD 2 -j ts-forward
		iptables -A ts-forward -o tailscale0 -m conntrack ! --ctstate RELATED,ESTABLISHED -j DROP`)
	web.Blocked(rig.TCP(peer.IPv4, 443))
	s.wantEgress(web)
	s.host.Diagnose().Want("fault", "iptables-drop", "ts-forward", "egress from 172.22.0.2 by tailscale0", "stateful-filtering")
	peer.Reaches(rig.TCP(tunnelAddress[0], 8080), "web")
	s.host.Diagnose("--port", "8080").WantNone()
}

func TestDoctorSaysThatNoBroadcastReachesADHCPServer(t *testing.T) {
	s := newSite(t)
	s.attach("dhcp", mynetWith(ipamV4), rig.Publish(67, 80))
	s.client.Reaches(rig.UDP(s.host.IPv4, 67), "dhcp")
	s.client.Blocked(rig.UDP(netip.MustParseAddr("192.0.2.255"), 67))
	s.host.Diagnose().Want("note", "broadcast", "67/udp", "relay", "LAN bridge")
	s.host.Diagnose("--port", "67/udp").Want("note", "broadcast")
	wantNoText(t, s.host.MustGangway("doctor"), "no faults")
}

func TestDoctorFindsASubnetOutsideItsCluster(t *testing.T) {
	s := newSite(t)
	s.attach("pod", mynetWith(ipamV4, `"clusterCIDRs": ["10.244.0.0/16"]`))
	s.host.Diagnose().Want("fault", "cluster-cidrs", "172.22.0.0/24", "10.244.0.0/16")
}

func TestDoctorComparesTheConflistOnDisk(t *testing.T) {
	s := newSite(t)
	const dir, file = "/run/net.d", "/run/net.d/mynet.conflist"
	web := s.attach("web", mynet)
	s.client.Sh("ip route add 172.22.0.0/24 via %s", s.host.IPv4)
	s.host.WriteFile(file, mynet)
	s.host.Diagnose("--conf-dir", dir).WantNone()

	edited := mynetWith(ipamDual, `"ingressCIDRs": ["192.0.2.0/24"]`)
	s.host.WriteFile(file, edited)
	s.client.Blocked(rig.TCP(web.IPv4, 80))
	s.host.Mend(s.host.Diagnose("--conf-dir", dir).Want("fault", "conflist", file, "ingressCIDRs", "192.0.2.0/24"))
	s.client.Reaches(rig.TCP(web.IPv4, 80), "web")
	s.host.Diagnose("--conf-dir", dir).WantNone()

	s.host.WriteFile(file, strings.ReplaceAll(edited, "172.22.", "172.29."))
	s.host.Diagnose("--conf-dir", dir).Want("fault", "conflist", "subnets", "172.29.0.0/24")
}

func TestDoctorFindsNoFaultOnAFlannelNode(t *testing.T) {
	s := newSite(t)
	s.setBridgeNetfilter("0")
	s.sh(`ip link add flannel.1 up type veth peer name far; ip link set far up
		ip addr add 172.22.0.0/32 dev flannel.1; ip addr add fd00:22::/128 dev flannel.1 nodad
		ip route add 172.22.1.0/24 via 172.22.1.0 dev flannel.1 onlink; ip route add fd00:22:0:1::/64 dev flannel.1`)
	web := s.attach("web", mynetWith(ipamDual, `"clusterCIDRs": ["172.22.0.0/16", "fd00:22::/56"]`), rig.Publish(8080, 80))
	s.wantPublished(web, 8080)
	s.host.Diagnose().Want("fault", "br-netfilter")
	s.sh("ip link set gw-mynet type bridge nf_call_iptables 1 nf_call_ip6tables 1")
	s.host.Diagnose().WantNone()
	// /sys shows the links of whoever mounted it, which for a pod with the host's network is not the host.
	wantText(t, s.host.Run("unshare", "--mount", "sh", "-ec", `mount -t tmpfs none /sys/class/net; "$0" doctor`, rig.Gangway(t)), "no faults\n")
}

func TestDoctorPrintsNoOKForWhatItCannotJudge(t *testing.T) {
	for name, script := range map[string]string{
		"a drop by the hour":      nftForward(`meta hour "00:00"-"00:01" meta day "Sunday" drop`),
		"an accept by the length": nftForward("policy drop; meta length < 1000 accept"),
		"a bridge's filter":       `nft 'table bridge host { chain out { type filter hook output priority 0; ether type 0x8137 drop; }; }'`,
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.attach("web", mynet, rig.Publish(8080, 80))
			wantText(t, s.host.MustGangway("doctor", "--port", "8080"), "ok     no firewall", "no faults")
			s.sh(script)
			out := s.host.MustGangway("doctor", "--port", "8080")
			wantText(t, out, "cannot judge")
			wantNoText(t, out, "no firewall", "no faults")
			wantText(t, s.host.MustGangway("doctor", "--json"), `"unjudged": true`)
		})
	}
}

func TestDoctorFollowsAConnection(t *testing.T) {
	s := newSite(t)
	web := s.attach("3f9a1c2e", mynet, rig.Job("default", "web"), rig.Publish(8080, 80))
	db := s.attach("3f0b", mynet, rig.Job("default", "db"))
	api := s.attach("api", othernet)
	ask := func(from, to any) rig.Diagnosis {
		return s.host.Diagnose("--from", fmt.Sprint(from), "--to", fmt.Sprint(to))
	}

	web.ReachesAll(db.Port(80), db.Name)
	ask("default/web", "default/db:80").WantNone()
	ask("3f9a", rig.UDP(db.IPv6, 80)).WantNone()
	ask(web.IPv4, "3f0b:80").WantNone()
	ask("default/web", "127.0.0.1:80").WantNone()
	ask("127.0.0.1", "127.0.0.1:8080").WantNone()
	ask("default/web", "default/db:81").Want("fault", "listener")
	ask("default/web", "172.22.0.99:80").Want("fault", "address")
	ask("default/web", rig.TCP(s.host.IPv4, 22)).Want("fault", "listener", "the host")
	ask("default/web", rig.TCP(s.internet.IPv4, 443)).Want("note", "beyond", "eth0", s.host.IPv4.String())
	wantText(t, s.host.MustGangway("doctor", "--from", s.client.IPv4.String(), "--to", rig.TCP(s.host.IPv4, 8080).String()),
		"from 192.0.2.11 to 192.0.2.10:8080/tcp", "leads to 172.22.0.2:80", "no faults")

	api.Blocked(rig.TCP(db.IPv4, 80))
	ask("api", "default/db:80").Want("fault", "ingress-policy", "published ports only")

	s.sh("iptables -A CNI-ADMIN -o eth0 -p tcp --dport 443 -j DROP")
	web.Blocked(rig.TCP(s.internet.IPv4, 443))
	ask("default/web", rig.TCP(s.internet.IPv4, 443)).Want("fault", "admin-chain")

	s.end(db)
	ask("default/web", "default/db:80").Want("fault", "dead")

	for args, says := range map[string]string{
		"--from api":                         "together",
		"--from api --to api:80 --port 80":   "without --port",
		"--from api --to api":                "and a port",
		"--from api --to fd00:22::2":         "and a port",
		"--from api --to api:0":              "from 1 to 65535",
		"--from nobody --to api:80":          "gangway ls",
		"--from 224.0.0.1 --to api:80":       "one machine's address",
		"--from 192.0.2.11 --to [fd00::]:80": "one family",
		"80 --port 81":                       "not both",
		"web":                                "from 1 to 65535",
		"--conf-dir /run/none":               "no such file",
	} {
		if out := s.host.Gangway(append([]string{"doctor"}, strings.Fields(args)...)...); out.ExitCode != 2 || !strings.Contains(out.Stderr, says) {
			t.Errorf("doctor %s: want status 2 and %q, got %v", args, says, out)
		}
	}
}
