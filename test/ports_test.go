package test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestPortAnswersFromEverywhere(t *testing.T) {
	for _, netfilter := range []string{"0", "1"} {
		for name, conflist := range map[string]string{
			"dual stack": mynet, "IPv4": mynetWith(ipamV4), "IPv6": mynetWith(ipamV6),
		} {
			t.Run(name+" br_netfilter="+netfilter, func(t *testing.T) {
				s := newSite(t)
				s.setBridgeNetfilter(netfilter)
				web := s.attach("web", conflist, rig.Publish(8080, 80))
				neighbour, stranger := s.attach("neighbour", conflist), s.attach("stranger", othernet)

				s.wantPublished(web, 8080)
				for _, target := range inFamiliesOf(web.Node, s.host.Port(8080)) {
					wantSeenAs(t, s.internet.Reaches(target, "web"), s.internet)
					s.host.Reaches(target, "web")
					stranger.Reaches(target, "web")
				}
				for _, target := range inFamiliesOf(web.Node, append(s.host.Port(8080), rig.Targets(8080, mynetGateways...)...)) {
					neighbour.Reaches(target, "web")
					web.Reaches(target, "web")
				}
				s.host.ReachesAll(inFamiliesOf(web.Node, rig.Targets(8080, rig.Localhost4)), "web")
			})
		}
	}
}

// Under br_netfilter only hairpinMode, which promiscMode turns off, lets a
// container reach its own ports. The reference plugins have the same limit.
func TestPortOnAPromiscuousBridge(t *testing.T) {
	for _, netfilter := range []string{"0", "1"} {
		t.Run("br_netfilter="+netfilter, func(t *testing.T) {
			s := newSite(t)
			s.setBridgeNetfilter(netfilter)
			conflist := mynetWith(`"promiscMode": true`, ipamDual)
			web := s.attach("web", conflist, rig.Publish(8080, 80))
			s.wantPublished(web, 8080)
			s.attach("neighbour", conflist).ReachesAll(s.host.Port(8080), "web")
			if netfilter == "0" {
				web.ReachesAll(s.host.Port(8080), "web")
			}
		})
	}
}

// setBridgeNetfilter says whether the host's bridges pass their packets to netfilter.
func (s *site) setBridgeNetfilter(value string) {
	s.t.Helper()
	if s.host.Try("test", "-d", "/proc/sys/net/bridge").ExitCode != 0 {
		if value == "1" {
			s.t.Skip("br_netfilter is not loaded, and loading it would change the real machine; run: sudo modprobe br_netfilter")
		}
		return
	}
	s.host.SetSysctl("bridge/bridge-nf-call-iptables", value)
	s.host.SetSysctl("bridge/bridge-nf-call-ip6tables", value)
}

func TestPortOnOneHostAddress(t *testing.T) {
	s := newSite(t)
	second4, second6 := netip.MustParseAddr("192.0.2.200"), netip.MustParseAddr("2001:db8:1::200")
	s.host.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad", second4, second6)
	on := func(port int, addrs ...netip.Addr) rig.Option {
		var ports []rig.Port
		for _, target := range rig.Targets(port, addrs...) {
			ports = append(ports, rig.Port{HostPort: port, ContainerPort: 80, Protocol: target.Protocol, HostIP: target.Addr().String()})
		}
		return rig.Ports(ports...)
	}
	s.attach("first", mynet, on(8080, s.host.Addrs()...), on(8084, netip.IPv4Unspecified()), on(8086, netip.IPv6Unspecified()))
	s.client.ReachesAll(s.host.Port(8080), "first")
	s.client.Blocked(rig.Targets(8080, second4, second6)...)
	s.host.Blocked(rig.Targets(8080, rig.Localhost4)...)

	s.attach("second", mynet, on(8080, second4, second6))
	s.attach("local", mynet, on(8080, rig.Localhost4))
	for _, from := range []*rig.Node{s.client, s.host.Node} {
		from.ReachesAll(s.host.Port(8080), "first")
		from.ReachesAll(rig.Targets(8080, second4, second6), "second")
	}
	s.host.ReachesAll(rig.Targets(8080, rig.Localhost4), "local")

	// An unspecified address means all of its own family.
	s.client.ReachesAll(append(rig.Targets(8084, s.host.IPv4, second4), rig.Targets(8086, s.host.IPv6, second6)...), "first")
	s.client.Blocked(append(rig.Targets(8084, s.host.IPv6), rig.Targets(8086, s.host.IPv4)...)...)
}

func TestOnlyTheNamedProtocolIsPublished(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, rig.Ports(
		rig.Port{HostPort: 8001, ContainerPort: 80, Protocol: ""},
		rig.Port{HostPort: 8002, ContainerPort: 80, Protocol: "TCP"},
		rig.Port{HostPort: 8003, ContainerPort: 80, Protocol: "uDp"}))
	addr := s.host.IPv4
	s.client.ReachesAll([]rig.Target{rig.TCP(addr, 8001), rig.TCP(addr, 8002), rig.UDP(addr, 8003)}, "web")
	s.client.Blocked(rig.UDP(addr, 8001), rig.UDP(addr, 8002), rig.TCP(addr, 8003), rig.TCP(addr, 80))
}

// Many kernels have no SCTP sockets, so this reads the rules.
func TestSCTPPorts(t *testing.T) {
	s := newSite(t)
	sctp := rig.Ports(
		rig.Port{HostPort: 3868, ContainerPort: 38, Protocol: "SCTP"},
		rig.Port{HostPort: 3869, ContainerPort: 39, Protocol: "sctp", HostIP: "192.0.2.10"})
	web := s.attach("web", mynet, sctp)
	elements := s.host.Snapshot().Matching("sctp . 386")
	wantText(t, elements.Matching("sctp . 3868").String(), "172.22.0.2 . 38", "fd00:22::2 . 38")
	wantText(t, s.host.Nft("map", "inet", "gangway", "sctp_address_ports4"), "192.0.2.10 . 3869", "172.22.0.2 . 39")

	s.wantRefused(s.host.Container("late"), mynet, sending(sctp), "sctp", "web")
	s.wantPublished(s.attach("tcp", mynet, rig.Publish(3868, 80)), 3868)
	web.MustCheck(mynet)
	web.MustDel(mynet)
	wantNoText(t, s.host.Nft("ruleset"), "sctp . 3868", " . 3869")
}

func TestPassingTrafficIsLeftAlone(t *testing.T) {
	s := newSite(t)
	s.host.Sh(beARouter)
	web := s.attach("web", mynet, rig.Publish(443, 80))
	neighbour := s.attach("neighbour", mynet)
	neighbour.Serve(443)
	s.wantPublished(web, 443)

	s.wantEgress(web)
	s.wantEgress(neighbour)
	s.host.ReachesAll(s.internet.Port(443), "internet")
	s.host.ReachesAll(neighbour.Port(443), "neighbour")
	web.ReachesAll(neighbour.Port(443), "neighbour")

	// The host is also the client's router.
	s.host.Sh("for c in iptables ip6tables; do $c -A FORWARD -i eth0 -o eth0 -j ACCEPT; done")
	s.client.Sh("ip route add %s via %s; ip route add %s via %s", s.internet.IPv4, s.host.IPv4, s.internet.IPv6, s.host.IPv6)
	for _, target := range s.internet.Port(443) {
		wantSeenAs(t, s.client.Reaches(target, "internet"), s.client)
	}
}

func TestIPv6LoopbackIsRefusedAtOnce(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Reaches(rig.TCP(rig.Localhost4, 8080), "web")
	if _, err := s.host.Ask(rig.TCP(rig.Localhost6, 8080), 10*time.Second); err == nil || !strings.Contains(err.Error(), "refused") {
		t.Errorf("[::1]:8080: %v, want it refused", err)
	}
}

func TestMasqAllHidesEveryClient(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynetWith(`"masqAll": true`, ipamDual), rig.Publish(8080, 80))
	for _, target := range s.host.Port(8080) {
		if seen := s.client.Reaches(target, "web"); !slices.Contains(mynetGateways, seen) {
			t.Errorf("%v: web saw %v, want the gateway", target, seen)
		}
	}
}

func TestWithoutSNAT(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(`"snat": false`, ipamDual), rig.Publish(8080, 80))
	s.wantPublished(web, 8080)
	s.host.Blocked(rig.Targets(8080, rig.Localhost4)...)
	web.Blocked(s.host.Port(8080)...)
}

func TestTenThousandPortsAllArrive(t *testing.T) {
	const first, count = 10000, 10000
	s := newSite(t)
	conflist := mynetWith(ipamV4)
	s.attach("before", conflist, tcpOn("", 80)).MustDel(conflist)
	idle := s.host.Snapshot()

	var ports []rig.Port
	for port := first; port < first+count; port++ {
		ports = append(ports, rig.Port{HostPort: port, ContainerPort: 80, Protocol: "tcp"})
	}
	web := s.attach("web", conflist, rig.Ports(ports...))
	for _, port := range ports {
		s.client.Reaches(rig.TCP(s.host.IPv4, port.HostPort), "web")
	}
	s.client.Blocked(rig.TCP(s.host.IPv4, first-1), rig.TCP(s.host.IPv4, first+count))
	web.MustCheck(conflist)

	// One taken port, the last, and none of the others is published.
	for i := range count - 1 {
		ports[i].HostPort += count
	}
	s.wantRefused(s.host.Container("late"), conflist, sending(rig.Ports(ports...)), fmt.Sprint(first+count-1), "web")

	web.MustDel(conflist)
	s.host.Unchanged(idle)
}
