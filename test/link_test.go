package test

import (
	"fmt"
	"net/netip"
	"regexp"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestLinkMatchesTheResult(t *testing.T) {
	s := newSite(t)
	web := s.host.Container("web")
	// IPv6 is written first, and still comes second.
	result := web.MustAdd(mynetWith(`"ipam": {"ranges": [[{"subnet": "fd00:22::/64"}], [{"subnet": "172.22.0.0/24"}]]}`))

	if len(result.Interfaces) != 3 || len(result.IPs) != 2 {
		t.Fatalf("result %+v, want three interfaces and two addresses", result)
	}
	bridge, veth, eth0 := result.Interfaces[0], result.Interfaces[1], result.Interfaces[2]
	if bridge.Name != mynetBridge || !regexp.MustCompile(`^vethg\w{10}$`).MatchString(veth.Name) || eth0.Name != "eth0" {
		t.Errorf("interfaces: %v", result.Interfaces)
	}
	if bridge.Sandbox != "" || veth.Sandbox != "" || eth0.Sandbox != web.NetNS {
		t.Errorf("sandboxes: %v", result.Interfaces)
	}
	for i, want := range []string{"172.22.0.2/24 172.22.0.1 2", "fd00:22::2/64 fd00:22::1 2"} {
		ip := result.IPs[i]
		if got := fmt.Sprint(&ip.Address, " ", ip.Gateway, " ", *ip.Interface); got != want {
			t.Errorf("address %d is %s, want %s", i, got, want)
		}
	}
	wantText(t, fmt.Sprint(result.Routes), "0.0.0.0", "::")

	wantText(t, s.host.Snapshot().String(),
		fmt.Sprintf("link %s type bridge mac %s mtu 1500 up true", bridge.Name, bridge.Mac),
		fmt.Sprintf("link %s type veth mac %s mtu 1500 up true master %q", veth.Name, veth.Mac, bridge.Name),
		"addr 172.22.0.1/24 dev gw-mynet", "addr fd00:22::1/64 dev gw-mynet")
	wantText(t, web.Snapshot().String(),
		fmt.Sprintf("link eth0 type veth mac %s mtu 1500 up true", eth0.Mac),
		"addr 172.22.0.2/24 dev eth0", "addr fd00:22::2/64 dev eth0",
		"route 0.0.0.0/0 via 172.22.0.1 dev eth0", "route ::/0 via fd00:22::1 dev eth0")

	web.Serve(80)
	web.ReachesAll(rig.Targets(80, rig.Localhost4, rig.Localhost6), "web")
}

func TestFirstPacketGetsThrough(t *testing.T) {
	for name, ipam := range map[string]string{"IPv4": ipamV4, "IPv6": ipamV6, "dual stack": ipamDual} {
		// Any packet warms the path for the next, so each direction gets a fresh host.
		t.Run(name+" out", func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynetWith(ipam))
			for _, target := range inFamiliesOf(web.Node, s.internet.Port(443)) {
				web.ReachesAtOnce(target, "internet")
			}
		})
		t.Run(name+" in", func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynetWith(ipam), rig.Publish(8080, 80))
			for _, target := range inFamiliesOf(web.Node, s.host.Port(8080)) {
				s.client.ReachesAtOnce(target, "web")
			}
		})
	}
}

func TestFirstPacketReachesAReusedAddress(t *testing.T) {
	s := newSite(t)
	neighbour := s.attach("neighbour", mynet, rig.Capability("ips", []string{"172.22.0.99", "fd00:22::99"}))
	for i := range 4 {
		web := s.attach(fmt.Sprint("web", i), mynetWith(ipamSingle), rig.Publish(8080, 80))
		wantAddrs(t, web, "172.22.0.2", "fd00:22::2")
		// From the second round on, the host and the neighbour remember another MAC.
		for _, target := range s.host.Port(8080) {
			s.client.ReachesAtOnce(target, web.Name)
		}
		for _, target := range web.Port(80) {
			neighbour.ReachesAtOnce(target, web.Name)
		}
		web.MustDel(mynetWith(ipamSingle))
	}
}

func TestFirstPacketAfterTheBridgeStoodEmpty(t *testing.T) {
	s := newSite(t)
	for i := range 3 {
		web := s.attach(fmt.Sprint("web", i), mynetWith(ipamSingle), rig.Publish(8080, 80))
		for _, target := range s.host.Port(8080) {
			s.client.ReachesAtOnce(target, web.Name)
		}
		web.MustDel(mynetWith(ipamSingle))
	}
}

func TestForwardingOnlyInTheNetworksFamilies(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynetWith(ipamV4))
	if v4, v6 := s.host.Sysctl("ipv4/conf/eth0/forwarding"), s.host.Sysctl("ipv6/conf/all/forwarding"); v4 == "0" || v6 != "0" {
		t.Errorf("forwarding is %s for IPv4 and %s for IPv6, want on and off", v4, v6)
	}
}

func TestForwardingOnABridgeThatIsBornWithout(t *testing.T) {
	s := newSite(t)
	s.host.SetSysctl("ipv4/ip_forward", "1")
	s.host.SetSysctl("ipv4/conf/default/forwarding", "0")
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.wantEgress(web)
	s.wantPublished(web, 8080)

	s.host.SetSysctl("ipv4/conf/"+mynetBridge+"/forwarding", "0")
	wantCNIError(t, web.Check(mynet), mynetBridge+".forwarding")
}

func TestHostWithStrictReversePathsAndNoIPv6(t *testing.T) {
	s := newSite(t)
	for _, key := range []string{"ipv4/conf/all/rp_filter", "ipv4/conf/default/rp_filter", "ipv6/conf/all/disable_ipv6"} {
		s.host.SetSysctl(key, "1")
	}
	conflist := mynetWith(ipamV4)
	web, neighbour := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("neighbour", conflist)
	s.wantEgress(web)
	s.wantPublished(web, 8080)
	s.host.Reaches(rig.TCP(netip.MustParseAddr("127.0.0.1"), 8080), "web")
	for _, from := range []*rig.Container{web, neighbour} {
		from.ReachesAll(inFamiliesOf(web.Node, s.host.Port(8080)), "web")
	}
	web.MustCheck(conflist)
}

func TestSmallMTUMayNotEndABridgesIPv6(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	small := func(bridge string) string {
		return rig.Conflist("small", `"mtu": 1000, "bridge": "`+bridge+`", "ipam": {"subnet": "172.23.0.0/24"}`)
	}
	_, err := s.host.Container("beside").Add(small(mynetBridge))
	wantCNIError(t, err, "mtu 1000", mynetBridge)
	s.wantEgress(web)
	web.MustCheck(mynet)
	s.wantEgress(s.attach("apart", small("br7")))
}

func TestMTU(t *testing.T) {
	for name, tc := range map[string]struct{ setup, keys, want string }{
		"from the uplink":  {"ip link set eth0 mtu 1400", ipamDual, "1400"},
		"jumbo uplink":     {"ip link set eth0 mtu 9000", ipamDual, "9000"},
		"from the key":     {"ip link set eth0 mtu 1400", `"mtu": 1300, ` + ipamDual, "1300"},
		"no default route": {"ip link set eth0 mtu 1400; ip route del default; ip -6 route del default", ipamDual, "1500"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.host.Sh("%s", tc.setup)
			web := s.host.Container("web")
			result := web.MustAdd(mynetWith(tc.keys))
			for _, link := range result.Interfaces[:2] {
				wantText(t, s.host.Run("ip", "link", "show", link.Name), " mtu "+tc.want+" ")
			}
			wantText(t, web.Run("ip", "link", "show", "eth0"), " mtu "+tc.want+" ")
			if got := fmt.Sprint(result.Interfaces[2].Mtu); got != tc.want {
				t.Errorf("the result says MTU %s, want %s", got, tc.want)
			}
		})
	}
}

func TestBridgePortSettings(t *testing.T) {
	for _, tc := range []struct{ keys, port, bridge string }{
		{`"bridge": "br7"`, "hairpin on", "promiscuity 0"},
		{`"bridge": "br7", "hairpinMode": false`, "hairpin off", "promiscuity 0"},
		{`"bridge": "br7", "promiscMode": true`, "hairpin off", "promiscuity 1"},
		{`"BRIDGE": "br7", "portisolation": true`, "isolated on", "promiscuity 0"},
	} {
		t.Run(tc.keys, func(t *testing.T) {
			s := newSite(t)
			web, conflist := s.host.Container("web"), mynetWith(tc.keys, ipamV4)
			veth := web.MustAdd(conflist).Interfaces[1].Name
			wantText(t, s.host.Run("ip", "-details", "link", "show", veth), "master br7", tc.port)
			wantText(t, s.host.Run("ip", "-details", "link", "show", "br7"), tc.bridge)
			web.MustCheck(conflist)
		})
	}
}

func TestLongNetworkNamesGetBridgesOfTheirOwn(t *testing.T) {
	s := newSite(t)
	first := s.host.Container("a").MustAdd(rig.Conflist("a-rather-long-name-1", ipamV4)).Interfaces[0].Name
	second := s.host.Container("b").MustAdd(rig.Conflist("a-rather-long-name-2", ipamV6)).Interfaces[0].Name
	if first == second {
		t.Errorf("both networks are on %s", first)
	}
}

func TestRoutes(t *testing.T) {
	const routes = `"ipam": {"subnet": "172.22.0.0/24", "routes": [
		{"dst": "198.51.100.0/24"}, {"dst": "203.0.113.0/24", "gw": "172.22.0.9", "priority": 7}]}`
	const defaultRoute = "route 0.0.0.0/0 via 172.22.0.1"
	s := newSite(t)

	listed := s.attach("listed", mynetWith(routes))
	wantText(t, listed.Snapshot().String(), "route 198.51.100.0/24 via 172.22.0.1", "route 203.0.113.0/24 via 172.22.0.9 dev eth0 metric 7")
	wantNoText(t, listed.Snapshot().String(), defaultRoute)
	s.wantEgress(listed)

	both := s.attach("both", mynetWith(`"isDefaultGateway": true`, routes))
	wantText(t, both.Snapshot().String(), "route 198.51.100.0/24", defaultRoute)

	none := s.attach("none", mynetWith(`"isDefaultGateway": false`, ipamV4))
	wantNoText(t, none.Snapshot().String(), defaultRoute)
}

func TestRouteByTheZeroGatewayIsOnLink(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]],
		"routes": [{"dst": "203.0.113.0/24", "gw": "0.0.0.0"}, {"dst": "fd00:9::/64", "gw": "::"}]}`)
	web := s.attach("web", conflist)
	wantText(t, web.Sh("ip route; ip -6 route"), "203.0.113.0/24 dev eth0", "fd00:9::/64 dev eth0")
	web.MustCheck(conflist)
	web.Sh("ip route del 203.0.113.0/24")
	wantCNIError(t, web.Check(conflist), "203.0.113.0/24")
}

func TestOverlapOffersOnlyABridgeAsTheBridge(t *testing.T) {
	s := newSite(t)
	web := s.host.Container("web")
	s.host.Sh("ip link add br7 type bridge; ip addr add 172.22.0.1/24 dev br7; ip addr add 172.23.0.1/24 dev eth0")
	s.wantRefused(web, mynet, nil, `set bridge to "br7"`)
	_, err := web.Add(othernet)
	wantCNIError(t, err, "eth0", "pick another subnet")
	wantNoText(t, err.Error(), "set bridge")
}

func TestWithoutGateway(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"isGateway": false`, ipamV4)
	a, b := s.attach("a", conflist), s.attach("b", conflist)
	a.ReachesAll(b.Port(80), "b")
	wantNoText(t, s.host.Node.Snapshot().Matching("addr ").String(), mynetBridge)
	wantNoText(t, a.Snapshot().String(), "route 0.0.0.0/0")
}

func TestLayer2Only(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"ipam": {}`) // it declares ipRanges, and none is sent
	a, b := s.attach("a", conflist), s.attach("b", conflist)
	wantAddrs(t, a)
	a.Run("ip", "addr", "add", "172.22.0.2/24", "dev", "eth0")
	b.Run("ip", "addr", "add", "172.22.0.1/24", "dev", "eth0")
	a.Reaches(rig.TCP(mynetGateways[0], 80), "b")
	a.MustCheck(conflist)

	conflist = mynetWith(`"disableContainerInterface": true, "ipam": {}`)
	if err := s.host.Status(conflist); err != nil {
		t.Errorf("STATUS: %v", err)
	}
	down := s.attach("down", conflist)
	wantText(t, down.Snapshot().Matching("link eth0").String(), "up false")
	down.MustCheck(conflist)
}

func TestDuplicateAddressDetectionIsOverWhenAddReturns(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(`"enabledad": true`, ipamV6))
	if got := web.Sysctl("ipv6/conf/eth0/accept_dad"); got == "0" {
		t.Error("DAD is off in the container")
	}
	web.ReachesAtOnce(rig.TCP(s.internet.IPv6, 443), "internet")
}

func TestFixedMAC(t *testing.T) {
	s := newSite(t)
	for mac, tc := range map[string]struct {
		conflist string
		options  []rig.Option
	}{
		"02:00:00:00:aa:01": {mynet, sending(rig.Arg("MAC", "02:00:00:00:aa:01"))},
		"02:00:00:00:aa:02": {mynetWith(`"args": {"cni": {"mac": "02:00:00:00:aa:02"}}`, ipamDual), sending(rig.Arg("MAC", "02:00:00:00:bb:02"))},
		"02:00:00:00:aa:03": {mynet, sending(rig.Capability("mac", "02:00:00:00:aa:03"))},
	} {
		c := s.attach("c"+mac[15:], tc.conflist, tc.options...)
		wantText(t, c.Snapshot().Matching("link eth0").String(), "mac "+mac)
	}
}

func TestSomeoneElsesBridgeIsKept(t *testing.T) {
	s := newSite(t)
	s.host.Sh("ip link add br7 address 02:00:00:00:cc:01 up type bridge")
	conflist := mynetWith(`"bridge": "br7"`, ipamDual)
	web := s.attach("web", conflist)
	s.wantEgress(web)
	web.MustDel(conflist)
	wantText(t, s.host.Snapshot().String(), "link br7 type bridge mac 02:00:00:00:cc:01")
}

func TestDelLeavesOnlyTheIdleNetwork(t *testing.T) {
	s := newSite(t)
	s.attach("first", mynet, rig.Publish(8080, 80)).MustDel(mynet)
	idle := s.host.Snapshot()
	wantText(t, idle.String(), "link gw-mynet", "addr 172.22.0.1/24")
	wantNoText(t, idle.String(), "vethg", "172.22.0.2", "fd00:22::2", "8080", mynetLeases)

	web := s.attach("web", mynet, rig.Publish(8080, 80), tcpOn("127.0.0.1", 9090), tcpOn(s.host.IPv6.String(), 9090))
	s.wantPublished(web, 8080)
	web.MustDel(mynet)
	s.client.Blocked(s.host.Port(8080)...)
	s.host.Unchanged(idle)
	wantNoText(t, web.Snapshot().String(), "eth0")
}

// ADD locks a port while its link comes up, so one that stays locked is gangway's to notice.
func TestLockedPortIsMended(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	s.wantEgress(web)
	lock := s.host.Try("sh", "-c", `port=$(ls /sys/class/net/gw-mynet/brif)
		bridge link set dev "$port" locked on && bridge -d link show dev "$port" | grep 'locked on'`)
	if lock.ExitCode != 0 { // Linux before 5.18 takes the request, and ignores it
		t.Skipf("this kernel or iproute2 cannot lock a port: %v", lock)
	}
	wantCNIError(t, web.Check(mynet), "locked port")
	s.host.MustGangway("repair")
	web.MustCheck(mynet)
	s.wantEgress(web)
}
