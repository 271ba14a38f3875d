package test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// wantAnswers checks that the very next question on each flow gets name's answer.
func wantAnswers(t *testing.T, flows []*rig.Conn, name string) {
	t.Helper()
	for _, flow := range flows {
		if answer, err := flow.Ask(10 * time.Second); err != nil || answer.Name != name {
			t.Errorf("%s to %s: %+v, %v; want an answer from %s", flow.LocalAddr(), flow.RemoteAddr(), answer, err, name)
		}
	}
}

// wantNoAnswers checks that the host refuses each flow, which also leaves a
// conntrack entry that leads nowhere.
func wantNoAnswers(t *testing.T, flows []*rig.Conn) {
	t.Helper()
	for _, flow := range flows {
		if answer, err := flow.Ask(2 * time.Second); err == nil {
			t.Errorf("%s to %s: %s answers", flow.LocalAddr(), flow.RemoteAddr(), answer.Name)
		}
	}
}

func (s *site) udpSenders(port int) []*rig.Conn {
	// Unthrottled, the host's "port unreachable" ends each wait early.
	s.host.SetSysctl("ipv4/icmp_ratelimit", "0")
	s.host.SetSysctl("ipv6/icmp/ratelimit", "0")
	return []*rig.Conn{
		s.client.Dial(rig.UDP(s.host.IPv4, port)), s.client.Dial(rig.UDP(s.host.IPv6, port)),
		s.host.Dial(rig.UDP(s.host.IPv4, port)), s.host.Dial(rig.UDP(s.host.IPv6, port)),
		s.host.Dial(rig.UDP(rig.Localhost4, port)),
	}
}

func TestUDPSenderFollowsThePort(t *testing.T) {
	for name, prepare := range map[string]func(*site){
		"on a fresh host": func(*site) {},
		"tracked before gangway came": func(s *site) {
			s.host.Sh("for c in iptables ip6tables; do $c -t nat -A POSTROUTING -o none -j MASQUERADE; done")
		},
		"on a network in use":   func(s *site) { s.attach("neighbour", mynet) },
		"beside published port": func(s *site) { s.attach("neighbour", mynet, rig.Publish(54, 80)) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			prepare(s)
			senders := s.udpSenders(53)
			wantNoAnswers(t, senders)

			first := s.attach("first", mynet, rig.Publish(53, 80))
			wantAnswers(t, senders, "first")
			first.MustDel(mynet)
			second := s.attach("second", othernet, rig.Publish(53, 80))
			wantAnswers(t, senders, "second")

			second.MustDel(othernet)
			server := s.host.Serve(53)
			wantAnswers(t, senders, "host")
			server.Close()
			s.attach("third", mynet, rig.Publish(53, 80))
			wantAnswers(t, senders, "third")
		})
	}
}

func TestUnrelatedFlowsAreNotFlushed(t *testing.T) {
	s := newSite(t)
	second := netip.MustParseAddr("192.0.2.200")
	s.host.Run("ip", "addr", "add", second.String()+"/24", "dev", rig.Uplink)
	udp443 := func(hostIP netip.Addr) rig.Option {
		return rig.Ports(rig.Port{HostPort: 443, ContainerPort: 80, Protocol: "udp", HostIP: hostIP.String()})
	}
	neighbour := s.attach("neighbour", mynet, udp443(second), tcpOn("", 443), rig.Publish(444, 80))

	// Each shares something with 192.0.2.10:443/udp and [::]:443/udp.
	wantAnswers(t, []*rig.Conn{
		s.client.Dial(rig.UDP(second, 443)),
		s.client.Dial(rig.TCP(s.host.IPv4, 443)),
		s.client.Dial(rig.UDP(s.host.IPv4, 444)),
		s.client.DialFrom(netip.AddrPortFrom(s.client.IPv6, 443), rig.UDP(s.host.IPv6, 444)),
	}, "neighbour")
	wantAnswers(t, []*rig.Conn{
		neighbour.Dial(rig.UDP(s.internet.IPv4, 443)),
		neighbour.Dial(rig.UDP(s.internet.IPv6, 443)),
		s.host.Dial(rig.UDP(s.internet.IPv6, 443)),
	}, "internet")
	// An entry that was flushed and made again would lose its mark.
	s.host.Run("conntrack", "--update", "--family", "ipv4", "--mark", "7")
	s.host.Run("conntrack", "--update", "--family", "ipv6", "--mark", "7")
	marked := func() string {
		return s.host.Sh(`for f in ipv4 ipv6; do conntrack -L -f $f --mark 7; done | grep -o 'src=.*port=44[34] .*' | sort`)
	}
	before := marked()
	wantText(t, before, "dst=192.0.2.200", "dst=198.51.100.2", "dst=2001:db8:2::2")

	senders := s.udpSenders(443)[:2]
	wantNoAnswers(t, senders)
	web := s.attach("web", mynet, udp443(s.host.IPv4), udp443(netip.IPv6Unspecified()))
	wantAnswers(t, senders, "web")
	web.MustDel(mynet)
	if after := marked(); after != before {
		t.Errorf("flows before:\n%s\nafter:\n%s", before, after)
	}
}

// A peer such as WireGuard's answers along the flow that the container began.
// With many ports gangway lists the flows, and with few it has the kernel flush them.
func TestUDPPeerThatTheContainerCalledFollowsThePort(t *testing.T) {
	for _, extra := range []int{0, 20} {
		t.Run(fmt.Sprint(extra, " more ports"), func(t *testing.T) {
			s := newSite(t)
			ports := []rig.Option{rig.Publish(5060, 5060)}
			for i := range extra {
				ports = append(ports, rig.Publish(6000+i, 6000+i))
			}
			first := s.attach("first", mynet, ports...)
			server := s.client.Serve(7000)
			for _, call := range [][2]netip.Addr{{first.IPv4, s.client.IPv4}, {first.IPv6, s.client.IPv6}} {
				wantAnswers(t, []*rig.Conn{first.DialFrom(netip.AddrPortFrom(call[0], 5060), rig.UDP(call[1], 7000))}, "client")
			}
			server.Close()

			first.MustDel(mynet)
			s.attach("second", mynet, ports...).Serve(5060)
			wantAnswers(t, []*rig.Conn{
				s.client.DialFrom(netip.AddrPortFrom(s.client.IPv4, 7000), rig.UDP(s.host.IPv4, 5060)),
				s.client.DialFrom(netip.AddrPortFrom(s.client.IPv6, 7000), rig.UDP(s.host.IPv6, 5060)),
			}, "second")
		})
	}
}

func TestUDPFlowThatAnotherProgramRedirectedFollowsThePort(t *testing.T) {
	s := newSite(t)
	s.attach("neighbour", mynet)
	s.host.Serve(5353)
	viaNft.run(s.host, "-t nat -A PREROUTING -p udp --dport 53 -j REDIRECT --to-ports 5353", "-t nat -A OUTPUT -p udp --dport 53 -j REDIRECT --to-ports 5353")
	senders := s.udpSenders(53)
	wantAnswers(t, senders, "host")
	viaNft.run(s.host, "-t nat -F")
	s.attach("dns", mynet, rig.Publish(53, 80))
	wantAnswers(t, senders, "dns")
}

// Not every kernel has SCTP sockets, so the flows are made by hand. make test-kernels sends real packets.
func TestSCTPFlowsEndWithTheirPort(t *testing.T) {
	s := newSite(t)
	track := func(port int, target *rig.Node, targetPort int) {
		for i, client := range s.client.Addrs() {
			s.host.Sh(`conntrack -I -p sctp -t 600 --state ESTABLISHED --orig-vtag 1 --reply-vtag 2 -s %[1]s --sport %[3]d -d %[2]s --dport %[3]d \
				-r %[4]s --reply-port-src %[5]d -q %[1]s --reply-port-dst %[3]d`, client, s.host.Addrs()[i], port, target.Addrs()[i], targetPort)
		}
	}
	wantOnlyTheHostsFlows := func() {
		t.Helper()
		flows := s.host.Sh("conntrack -L -p sctp -f ipv4; conntrack -L -p sctp -f ipv6")
		wantText(t, flows, "dst=192.0.2.10 sport=3868", "dst=2001:db8:1::a sport=3868")
		wantNoText(t, flows, "2905")
	}
	s.attach("neighbour", mynet)
	track(3868, s.host.Node, 3868)
	track(2905, s.host.Node, 2905)
	web := s.attach("web", mynet, rig.Ports(rig.Port{HostPort: 2905, ContainerPort: 80, Protocol: "sctp"}))
	wantOnlyTheHostsFlows()
	track(2905, web.Node, 80)
	web.MustDel(mynet)
	wantOnlyTheHostsFlows()
}
