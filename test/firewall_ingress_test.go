package test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// eachBridgeNetfilter runs a test with br_netfilter off and on, which decides
// whether the forward hook sees traffic that stays on a bridge.
func eachBridgeNetfilter(t *testing.T, build func(*testing.T) *site, test func(*site)) {
	t.Parallel()
	for _, value := range []string{"0", "1"} {
		t.Run("br_netfilter="+value, func(t *testing.T) {
			s := build(t)
			s.setBridgeNetfilter(value)
			test(s)
		})
	}
}

// wantReach checks that from reaches to at its own addresses, or that it cannot.
func wantReach(from *rig.Node, to *rig.Container, reaches bool) {
	if reaches {
		from.ReachesAll(to.Port(80), to.Name)
	} else {
		from.Blocked(to.Port(80)...)
	}
}

func gatewayOf(c *rig.Container) *rig.Node {
	return &rig.Node{
		IPv4: netip.PrefixFrom(c.IPv4, 24).Masked().Addr().Next(),
		IPv6: netip.PrefixFrom(c.IPv6, 64).Masked().Addr().Next(),
	}
}

func TestIngressPolicies(t *testing.T) {
	t.Parallel()
	for policy, from := range map[string]struct{ lan, open, closed, neighbour bool }{
		"":            {neighbour: true},
		"published":   {neighbour: true},
		"open":        {lan: true, open: true, closed: true, neighbour: true},
		"same-bridge": {lan: true, open: true, neighbour: true},
		"isolated":    {lan: true, open: true},
	} {
		t.Run("policy="+policy, func(t *testing.T) {
			eachBridgeNetfilter(t, newOpenSite, func(s *site) {
				conflist := mynet
				if policy != "" {
					conflist = mynetWith(ipamDual, fmt.Sprintf(`"ingressPolicy": %q`, policy))
				}
				web := s.attach("web", conflist, rig.Publish(8080, 80))
				neighbour := s.attach("neighbour", conflist)
				open := s.attach("open", numbered(24, `"ingressPolicy": "open"`))
				closed := s.attach("closed", numbered(25, `"ingressPolicy": "same-bridge"`))
				usual := s.attach("usual", othernet)
				routeVia(s.client, s.host.Node, slices.Concat(web.Addrs(), open.Addrs())...)

				s.wantThrough(web, 8080)
				wantReach(s.host.Node, web, true)
				open.ReachesAll(s.host.Port(8080), "web")
				for _, n := range []*rig.Node{s.client, closed.Node, usual.Node, neighbour.Node} {
					wantReach(n, open, true)
				}

				wantReach(s.client, web, from.lan)
				wantReach(open.Node, web, from.open)
				wantReach(closed.Node, web, from.closed)
				wantReach(usual.Node, web, from.closed)
				wantReach(neighbour.Node, web, from.neighbour)
			})
		})
	}
}

func TestOpenPolicyLeavesTheLANToTheHostsFirewall(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(ipamDual, `"ingressPolicy": "open"`))
	routeVia(s.client, s.host.Node, web.Addrs()...)
	wantReach(s.client, web, false)
	viaNft.run(s.host, "-A CNI-ADMIN -j ACCEPT")
	wantReach(s.client, web, true)
}

func TestIsolationHoldsThroughTheGateway(t *testing.T) {
	t.Parallel()
	for key, isolated := range map[string]bool{`"portIsolation": false`: false, `"portIsolation": true`: true, `"ingressPolicy": "isolated"`: true} {
		t.Run(key, func(t *testing.T) {
			eachBridgeNetfilter(t, newOpenSite, func(s *site) {
				conflist := mynetWith(ipamDual, key)
				web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist)
				wantReach(db.Node, web, !isolated)

				routeVia(db.Node, gatewayOf(db), web.Addrs()...)
				routeVia(web.Node, gatewayOf(web), db.Addrs()...)
				s.wantThrough(web, 8080)
				s.wantEgress(db)
				arrived := watch(web.Node, "meta l4proto { tcp, udp } th dport 80")
				wantReach(db.Node, web, !isolated)
				if got := arrived(); isolated && got != (packets{}) {
					s.t.Errorf("%+v arrived from the neighbour", got)
				}
			})
		})
	}
}

func TestIngressCIDRsAdmitTheirSourcesAlone(t *testing.T) {
	t.Parallel()
	for name, newSite := range map[string]func(*testing.T) *site{"FORWARD at DROP": newSite, "no firewall": newOpenSite} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			friend := s.lan.Client("friend")
			web := s.attach("web", mynetWith(ipamDual, fmt.Sprintf(`"ingressCIDRs": ["%s/32", "%s/128"]`, friend.IPv4, friend.IPv6)), rig.Publish(8080, 80))
			routeVia(friend, s.host.Node, web.Addrs()...)
			routeVia(s.client, s.host.Node, web.Addrs()...)
			for _, target := range web.Port(80) {
				wantSeenAs(t, friend.Reaches(target, "web"), friend)
			}
			wantReach(s.client, web, false)
			s.wantPublished(web, 8080)
		})
	}
}

// nodePort does to port 30080 of host what kube-proxy does, in a table of its own.
func nodePort(host *rig.Host, pod *rig.Container, masquerade bool) {
	host.WriteFile("/run/proxy.nft", fmt.Sprintf(`table inet proxy {
		chain services {
			type nat hook prerouting priority -100
			fib daddr type local meta l4proto { tcp, udp } th dport 30080 dnat ip to %s:80
			fib daddr type local meta l4proto { tcp, udp } th dport 30080 dnat ip6 to [%s]:80
		}
		chain masquerading { type nat hook postrouting priority 100; }
	}
	`, pod.IPv4, pod.IPv6))
	host.Run("nft", "-f", "/run/proxy.nft")
	if masquerade {
		host.Run("nft", "add rule inet proxy masquerading ct status dnat masquerade")
	}
}

func TestAnyonesDNATPasses(t *testing.T) {
	s := newSite(t)
	pod := s.attach("pod", mynet)
	s.client.Blocked(s.host.Port(30080)...)
	nodePort(s.host, pod, false)
	s.wantPublished(pod, 30080)
}

func TestClusterUnderForwardDrop(t *testing.T) {
	t.Parallel()
	const cluster = `"clusterCIDRs": ["172.16.0.0/12", "fd00::/16"]`
	for _, narrowed := range []bool{false, true} {
		t.Run(fmt.Sprint("ingressCIDRs=", narrowed), func(t *testing.T) {
			s := newSite(t)
			far := *s
			far.host = s.lan.Host("far")
			far.host.DropForward()
			keys := []string{cluster}
			if narrowed {
				keys = append(keys, fmt.Sprintf(`"ingressCIDRs": ["%s/32", "%s/128"]`, s.host.IPv4, s.host.IPv6))
			}
			here, there := s.attach("here", numbered(24, keys...)), far.attach("there", numbered(25, keys...))
			routeVia(s.host.Node, far.host.Node, there.Addrs()...)
			routeVia(far.host.Node, s.host.Node, here.Addrs()...)
			routeVia(s.client, far.host.Node, there.Addrs()...)

			for i := range 4 {
				wantSeenAs(t, here.Reaches(there.Port(80)[i], "there"), here.Node)
				wantSeenAs(t, there.Reaches(here.Port(80)[i], "here"), there.Node)
			}
			s.wantEgress(here)
			wantReach(s.host.Node, there, true)
			nodePort(s.host, there, true)
			s.client.ReachesAll(s.host.Port(30080), "there")
			wantReach(s.client, there, !narrowed)

			// A node forwards Service traffic to other nodes, and nothing else.
			routeVia(s.client, s.host.Node, there.Addrs()...)
			arrived := watch(far.host.Node, "meta l4proto { tcp, udp } th dport 80")
			wantReach(s.client, there, false)
			if got := arrived(); got != (packets{}) {
				t.Errorf("the node routed %+v for the LAN", got)
			}
		})
	}
}

func TestNodeThatHasHadNoPod(t *testing.T) {
	const cluster = `"clusterCIDRs": ["172.16.0.0/12", "fd00::/16"]`
	s := newSite(t)
	far := *s
	far.host = s.lan.Host("far")
	far.host.DropForward()
	there := far.attach("there", numbered(25, cluster))
	routeVia(s.host.Node, far.host.Node, there.Addrs()...)
	nodePort(s.host, there, true)
	s.client.Blocked(s.host.Port(30080)...)

	const file = "/run/node.conflist"
	s.host.WriteFile(file, numbered(24, cluster))
	s.host.MustGangway("repair", "--conflist", file)
	s.client.ReachesAll(s.host.Port(30080), "there")

	before := s.host.Snapshot()
	s.host.MustGangway("repair", "--conflist", file)
	s.host.WriteFile(file, rig.Conflist("clash", `"ipam": {"subnet": "192.0.2.0/25"}`))
	if out := s.host.Gangway("repair", "--conflist", file); out.ExitCode != 1 || !strings.Contains(out.Stderr, "overlaps") {
		t.Errorf("setting up a network on the LAN's subnet: %v", out)
	}
	s.host.Unchanged(before)
	s.wantEgress(s.attach("here", numbered(24, cluster)))
}

func TestForwardDropKeepsTheHostFromRouting(t *testing.T) {
	s := newSite(t)
	s.host.Sh(beARouter)
	s.wantEgress(s.attach("web", mynet))
	// A network that is behind the host, and none of gangway's.
	office := s.host.Container("office")
	office.IPv4, office.IPv6 = netip.MustParseAddr("203.0.113.2"), netip.MustParseAddr("2001:db8:3::2")
	s.host.Sh(`ip link add eth1 up type veth peer name eth0 netns office
		ip addr add 203.0.113.1/24 dev eth1; ip addr add 2001:db8:3::1/64 dev eth1 nodad`)
	office.Sh(`ip link set eth0 up; ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad`, office.IPv4, office.IPv6)
	office.Serve(80)
	routeVia(office.Node, gatewayOf(office), s.client.Addrs()...)
	routeVia(s.client, s.host.Node, office.Addrs()...)

	viaNft.run(s.host, "-P FORWARD ACCEPT")
	wantReach(s.client, office, true)
	s.host.DropForward()
	wantReach(s.client, office, false)
}

// bridgeTheLAN makes the host's uplink a port of br0, which takes its addresses.
func (s *site) bridgeTheLAN() {
	s.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
	// The rig's cables are veths. nic0, which stays down, stands for a network card.
	s.host.Sh(`ip link add br0 address "$(cat /sys/class/net/eth0/address)" up type bridge mcast_snooping 0
		ip link add nic0 master br0 type vxlan id 1 dstport 4789
		ip addr flush dev eth0; ip link set eth0 master br0
		ip addr add %s/24 dev br0; ip addr add %s/64 dev br0 nodad
		ip route replace default via %s; ip route replace default via %s`, s.host.IPv4, s.host.IPv6, s.lan.Router.IPv4, s.lan.Router.IPv6)
	s.host.ReachesAll(s.internet.Port(443), "internet")
}

func TestBridgeThatIsTheLAN(t *testing.T) {
	eachBridgeNetfilter(t, newSite, func(s *site) {
		s.bridgeTheLAN()
		const onLAN = `"bridge": "br0", "ipam": {"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}], "ranges": [
			[{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100"}], [{"subnet": "2001:db8:1::/64", "rangeStart": "2001:db8:1::100"}]]}`
		web := s.host.Container("web")
		web.Serve(80)
		s.wantRefused(web, mynetWith(onLAN), nil, "br0", "may be the LAN", "isGateway")

		before := s.host.Node.Snapshot().Matching("link br0", "dev br0")
		conflist := mynetWith(onLAN, `"isGateway": false, "ipMasq": false, "ingressPolicy": "open"`)
		web.MustAdd(conflist)
		wantReach(s.client, web, true)
		for _, target := range s.internet.Port(443) {
			wantSeenAs(s.t, web.Reaches(target, "internet"), web.Node)
		}
		for key, want := range map[string]string{"ipv4/conf/br0/forwarding": "0", "ipv6/conf/all/forwarding": "0", "ipv6/conf/br0/accept_ra": "1"} {
			if got := s.host.Sysctl(key); got != want {
				s.t.Errorf("%s is %s, want %s", key, got, want)
			}
		}
		web.MustDel(conflist)
		if diff := before.Diff(s.host.Node.Snapshot().Matching("link br0", "dev br0")); diff != "" {
			s.t.Errorf("the bridge changed:\n%s", diff)
		}
	})
}

func TestRoutedNetworkOnTheLANsBridge(t *testing.T) {
	eachBridgeNetfilter(t, newSite, func(s *site) {
		s.bridgeTheLAN()
		web := s.attach("web", mynetWith(ipamDual, `"bridge": "br0", "isGateway": true, "ipMasq": true, "ingressPolicy": "published"`), rig.Publish(8080, 80))
		db := s.attach("db", numbered(24, `"ingressPolicy": "open"`))
		s.wantThrough(web, 8080)

		// The way out is for the containers, and not for the rest of the LAN.
		wantReach(web.Node, db, true)
		routeVia(s.client, s.host.Node, slices.Concat(web.Addrs(), db.Addrs())...)
		wantReach(s.client, db, false)
		// Whoever is on the bridge is a neighbour, and only other links are kept out.
		wantReach(s.client, web, true)
		wantReach(db.Node, web, false)

		arrived := watch(s.client, "tcp dport 4444")
		sendStrayReset(web.Node, s.client)
		sendStrayReset(s.host.Node, s.client)
		wantPackets(s.t, "stray resets, of which the host's alone may leave", arrived, packets{1, 1})
	})
}
