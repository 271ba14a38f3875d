package test

import (
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

var madeUp = []netip.Addr{netip.MustParseAddr("203.0.113.9"), netip.MustParseAddr("2001:db8:bad::9")}

func addAddresses(n *rig.Node, link string, addrs ...netip.Addr) {
	for _, addr := range addrs {
		if addr.Is6() {
			n.Run("ip", "addr", "add", addr.String(), "dev", link, "nodad", "preferred_lft", "0")
		} else {
			n.Run("ip", "addr", "add", addr.String(), "dev", link)
		}
	}
}

// forged matches what sendAs sends. Each datagram has a port of its own.
const forged = "udp sport 6000-6999"

var forgedPorts atomic.Uint32

// sendAs sends a datagram from each of sources, to port at the address of to in the same family.
func sendAs(from *rig.Node, sources []netip.Addr, to *rig.Node, port int) {
	for i, source := range sources {
		conn := from.DialFrom(netip.AddrPortFrom(source, uint16(6000+forgedPorts.Add(1)%1000)), rig.UDP(to.Addrs()[i], port))
		fmt.Fprintln(conn, "hello")
		conn.Close()
	}
}

func TestMadeUpSourcesGoNowhere(t *testing.T) {
	t.Parallel()
	for _, netfilter := range []string{"0", "1"} {
		t.Run("br_netfilter="+netfilter, func(t *testing.T) {
			eachName(t, "", func(s *site, conflist string) {
				s.setBridgeNetfilter(netfilter)
				s.host.Sh("iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT")
				forger, web := s.attach("forger", conflist), s.attach("web", conflist, rig.Publish(8080, 80))
				trusting := s.attach("trusting", numbered(24, `"ingressCIDRs": ["203.0.113.0/24", "2001:db8:bad::/48"]`))
				s.client.Serve(80)
				s.host.Serve(80)
				addAddresses(forger.Node, "eth0", madeUp...)

				arrivals := map[string]func() packets{
					"the LAN": watch(s.client, forged), "another network": watch(trusting.Node, forged),
					"the host": watchAt(s.host.Node, "input", forged), "a published port": watch(web.Node, forged),
				}
				probe := func(want packets) {
					for _, to := range []*rig.Node{s.client, trusting.Node, s.host.Node} {
						sendAs(forger.Node, madeUp, to, 80)
					}
					sendAs(forger.Node, madeUp, s.host.Node, 8080)
					forger.ReachesAll(s.client.Port(80), "client") // by now they would have come
					forger.ReachesAll(s.host.Port(8080), "web")
					for where, count := range arrivals {
						wantPackets(s.t, "at "+where, count, want)
					}
				}
				probe(packets{})
				// With a route back, it is a VPN container and these are its clients.
				routeVia(s.host.Node, forger.Node, madeUp...)
				probe(packets{1, 1})
			})
		})
	}
}

func TestReplyMayLeaveByTheOtherNetwork(t *testing.T) {
	eachBridgeNetfilter(t, newSite, func(s *site) {
		s.host.SetSysctl("ipv4/conf/all/rp_filter", "2")
		web := s.attach("web", mynet)
		web.SetSysctl("ipv4/conf/all/rp_filter", "2")
		web.MustAdd(numbered(24, `"isDefaultGateway": false`), rig.IfName("eth1"), rig.Publish(8080, 80))
		s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
		s.client.Reaches(rig.TCP(s.host.IPv6, 8080), "web")
	})
}

func TestContainersUseAnyAddressesAmongThemselves(t *testing.T) {
	eachBridgeNetfilter(t, newSite, func(s *site) {
		a, b := s.attach("a", mynet), s.attach("b", mynet)
		a.Sh("ip addr add 10.9.9.1/24 dev eth0; ip addr add fd09::1/64 dev eth0 nodad")
		b.Sh("ip addr add 10.9.9.2/24 dev eth0; ip addr add fd09::2/64 dev eth0 nodad")
		private := rig.Targets(81, netip.MustParseAddr("10.9.9.2"), netip.MustParseAddr("fd09::2"))
		b.ServeOn(private...)
		a.ReachesAll(private, "b")
	})
}

// longList returns count prefixes of both families, none of them the LAN's. Some overlap.
func longList(count int, more ...netip.Addr) string {
	var prefixes []string
	for _, addr := range more {
		prefixes = append(prefixes, netip.PrefixFrom(addr, addr.BitLen()).String())
	}
	for i := 0; len(prefixes) < count; i++ {
		prefixes = append(prefixes, fmt.Sprintf("10.%d.%d.0/25", i>>8, i&255), fmt.Sprintf("2001:db8:f:%x::/65", i))
		if i%100 == 0 {
			prefixes = append(prefixes, fmt.Sprintf("10.%d.%d.0/26", i>>8, i&255))
		}
	}
	return `["` + strings.Join(prefixes[:count], `", "`) + `"]`
}

func TestLongListsAdmitOnlyTheirSources(t *testing.T) {
	t.Parallel()
	for _, key := range []string{"ingressCIDRs", "clusterCIDRs"} {
		t.Run(key, func(t *testing.T) {
			s := newOpenSite(t)
			admitted := s.lan.Client("admitted")
			conflist := mynetWith(ipamDual, `"backend": "none", "ingressCIDRs": []`, fmt.Sprintf("%q: %s", key, longList(10000, admitted.Addrs()...)))
			web := s.attach("web", conflist, rig.Publish(8080, 80))
			routeVia(admitted, s.host.Node, web.Addrs()...)
			routeVia(s.client, s.host.Node, web.Addrs()...)
			wantReach(admitted, web, true)
			wantReach(s.client, web, false)
			s.wantThrough(web, 8080)
			web.MustCheck(conflist)
		})
	}
}
