package test

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestBroadcastWithAMadeUpSourceMissesTheHost(t *testing.T) {
	eachBridgeNetfilter(t, newOpenSite, func(s *site) {
		web, neighbour := s.attach("web", mynet), s.attach("neighbour", mynet)
		web.Sh("ip addr add 203.0.113.5/32 dev eth0; ip addr add 2001:db8:9::5/128 dev eth0 nodad")
		// hears reports whether n gets what web sends to everyone.
		hears := func(n *rig.Node, from netip.Addr, patience time.Duration) bool {
			network, everyone := "udp4", &net.UDPAddr{IP: net.IPv4bcast, Port: 7000}
			if from.Is6() {
				network, everyone.IP = "udp6", net.IPv6linklocalallnodes
			}
			var in, out *net.UDPConn
			n.MustDo(func() (err error) { in, err = net.ListenUDP(network, &net.UDPAddr{Port: everyone.Port}); return err })
			defer in.Close()
			web.MustDo(func() (err error) {
				if out, err = net.ListenUDP(network, &net.UDPAddr{IP: from.AsSlice()}); err == nil {
					defer out.Close()
					_, err = out.WriteToUDP([]byte("hello"), everyone)
				}
				return err
			})
			_ = in.SetReadDeadline(time.Now().Add(patience))
			_, err := in.Read(make([]byte, 16))
			return err == nil
		}
		for own, madeUp := range map[netip.Addr]netip.Addr{web.IPv4: netip.MustParseAddr("203.0.113.5"), web.IPv6: netip.MustParseAddr("2001:db8:9::5")} {
			if !hears(s.host.Node, own, 10*time.Second) || !hears(neighbour.Node, madeUp, 10*time.Second) {
				s.t.Errorf("the host did not hear %s, or the neighbour %s", own, madeUp)
			}
			if hears(s.host.Node, madeUp, 300*time.Millisecond) {
				s.t.Errorf("the host heard %s", madeUp)
			}
		}
	})
}
