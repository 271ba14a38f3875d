package test

import (
	"net"
	"net/netip"
	"os/exec"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	// forwardingOff turns IPv4 forwarding off on every link, which writing a 0 over a 0 does not.
	forwardingOff = "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 0 >/proc/sys/net/ipv4/ip_forward"
	beARouter     = "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1"
)

// joinVPN gives the host a second link, with a machine behind it that the client has a route to.
func (s *site) joinVPN() (peer *rig.Node, targets []rig.Target) {
	peer = s.host.Container("peer").Node
	peer.IPv4, peer.IPv6 = netip.MustParseAddr("203.0.113.2"), netip.MustParseAddr("2001:db8:9::2")
	s.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
	peer.SetSysctl("ipv6/conf/default/accept_dad", "0")
	s.host.Sh(`ip link add vpn0 up type veth peer name eth0 netns peer; ip addr add 203.0.113.1/24 dev vpn0; ip addr add 2001:db8:9::1/64 dev vpn0`)
	peer.Sh(`ip addr add 203.0.113.2/24 dev eth0; ip addr add 2001:db8:9::2/64 dev eth0; ip link set eth0 up
		ip route add default via 203.0.113.1; ip route add default via 2001:db8:9::1`)
	peer.Serve(80)
	routeVia(s.client, s.host.Node, peer.Addrs()...)
	s.host.ReachesAll(peer.Port(80), "peer")
	return peer, peer.Port(80)
}

func TestHostRoutesOnlyForContainers(t *testing.T) {
	t.Parallel()
	for name, conflist := range map[string]string{
		"gangway": mynet,
		"bridge":  chainOf(`{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, `+hostLocalDual+`}`, firewallEntry, portmapEntry),
	} {
		t.Run(name, func(t *testing.T) {
			s := newOpenSite(t)
			useNames(t, s.host)
			_, vpn := s.joinVPN()
			web := s.attach("web", conflist, rig.Publish(8080, 80))
			s.wantPublished(web, 8080)
			web.ReachesAll(vpn, "peer")
			s.host.Diagnose().WantNone()
			s.client.Blocked(vpn...)

			s.host.Sh("rm -rf /run/gangway; " + wipeState)
			s.host.MustGangway("repair")
			s.wantPublished(web, 8080)
			s.client.Blocked(vpn...)

			for _, setting := range []string{"ip_forward", "ipv6.conf.all.forwarding"} {
				s.host.Mend(s.host.Diagnose().Want("note", "router", setting, "refused to route"))
			}
			s.client.ReachesAll(vpn, "peer")
		})
	}
}

func TestUninstallLeavesForwardingAsOthersSetIt(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		before, later string
		// routes counts the targets that answer. IPv4's come first.
		routes int
	}{
		"no router":      {},
		"a router":       {before: beARouter, routes: 4},
		"a router since": {later: beARouter, routes: 4},
		"single links":   {before: "sysctl -qw net.ipv4.conf.eth0.forwarding=1 net.ipv4.conf.vpn0.forwarding=1", routes: 2},
	} {
		t.Run(name, func(t *testing.T) {
			s := newOpenSite(t)
			_, vpn := s.joinVPN()
			wantRouted := func() {
				t.Helper()
				s.client.ReachesAll(vpn[:tc.routes], "peer")
				s.client.Blocked(vpn[tc.routes:]...)
			}
			s.host.Sh("%s", tc.before)
			web := s.attach("web", mynet)
			if tc.later != "" {
				s.client.Blocked(vpn...)
				s.host.Sh("%s", tc.later)
				web.MustCheck(mynet)
				s.host.Mend(s.host.Diagnose().Want("fault", "router", "ip_forward"))
			}
			s.wantEgress(web)
			wantRouted()
			web.MustDel(mynet)
			s.host.MustGangway("uninstall")
			wantNoText(t, s.host.Nft("ruleset"), "gangway")
			wantRouted()
		})
	}
}

func TestWatcherMakesWayForARouter(t *testing.T) {
	s := newOpenSite(t)
	_, vpn := s.joinVPN()
	s.attach("web", mynet)
	s.host.Start(exec.Command(rig.Gangway(t), "repair", "--watch"))
	s.client.Blocked(vpn...)
	for i, setting := range []string{"ipv6/conf/all/forwarding", "ipv4/ip_forward"} {
		s.host.SetSysctl(setting, "1")
		rig.Eventually(t, 20*time.Second, func() error { _, err := s.client.Ask(vpn[2-2*i], 200*time.Millisecond); return err })
	}
}

func TestOthersTrafficNeedsNoRouter(t *testing.T) {
	eachBridgeNetfilter(t, newOpenSite, func(s *site) {
		peer, vpn := s.joinVPN()
		vm, neighbour := s.hypervisor(), s.bootVM("98")
		s.host.Sh("sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0")
		s.attach("web", othernet)
		wantReach(vm.Node, neighbour, true)

		// A VPN server that masquerades, and a port that another program forwards.
		peer.Blocked(s.internet.Port(443)...)
		s.host.Sh(`nft 'table inet theirs { chain out { type nat hook postrouting priority 100; iifname vpn0 masquerade; }
			chain in { type nat hook prerouting priority -100; tcp dport 81 dnat ip to 203.0.113.2:80; }; }'`)
		peer.ReachesAll(s.internet.Port(443), "internet")
		s.client.Reaches(rig.TCP(s.host.IPv4, 81), "peer")

		// A tunnel's packets name it as the link that they came in by.
		const tunnel = "ip link add tun0 up type vxlan id 7 dstport 4789 remote %s; ip addr add %s/24 dev tun0"
		s.host.Sh(tunnel, peer.IPv6, "10.7.0.1")
		peer.Sh(tunnel, "2001:db8:9::1", "10.7.0.2")
		s.host.Reaches(rig.TCP(netip.MustParseAddr("10.7.0.2"), 80), "peer")
		s.client.Blocked(vpn...)
	})
}

func TestLANOnTheBridgeIsNotRoutedFor(t *testing.T) {
	s := newOpenSite(t)
	s.bridgeTheLAN()
	peer, vpn := s.joinVPN()
	web := s.attach("web", mynetWith(onTheLAN, `"isGateway": true`, ipamDual))
	web.ReachesAll(vpn, "peer")
	peer.ReachesAll(web.Port(80), "web")
	s.client.Blocked(vpn...)
}

func TestForgedSourceIsNotRouted(t *testing.T) {
	s := newOpenSite(t)
	peer, _ := s.joinVPN()
	web := s.attach("web", mynet)
	sources := map[netip.Addr]netip.Addr{web.IPv4: peer.IPv4, web.IPv6: peer.IPv6, netip.MustParseAddr("2001:db8:9::1"): peer.IPv6}
	s.client.SetSysctl("ipv4/conf/all/arp_announce", "2") // so that it asks for neighbours in its own name
	for source := range sources {
		s.client.Sh("ip addr add %s dev lo", source)
	}
	arrives := func(source, to netip.Addr, patience time.Duration) bool {
		var in *net.UDPConn
		peer.MustDo(func() (err error) {
			in, err = net.ListenUDP("udp", &net.UDPAddr{IP: to.AsSlice(), Port: 7000})
			return err
		})
		defer in.Close()
		if _, err := s.client.DialFrom(netip.AddrPortFrom(source, 0), rig.UDP(to, 7000)).Write([]byte("hello")); err != nil {
			t.Fatal(err)
		}
		_ = in.SetReadDeadline(time.Now().Add(patience))
		_, err := in.Read(make([]byte, 64))
		return err == nil
	}
	for source, to := range sources {
		if arrives(source, to, 300*time.Millisecond) {
			t.Errorf("the host routes a packet from %s", source)
		}
	}
	s.host.Sh(beARouter)
	s.host.MustGangway("repair")
	for source, to := range sources {
		if !arrives(source, to, 10*time.Second) {
			t.Errorf("a router does not route a packet from %s", source)
		}
	}
}
