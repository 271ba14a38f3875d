package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const onTheLAN = `"bridge": "br0", "ipMasq": false, "ingressPolicy": "open"`

func TestGatewayMayNotTakeAnAddressOfTheLAN(t *testing.T) {
	s := newNamesSite(t)
	s.bridgeTheLAN()
	s.host.Sh("ip link del nic0") // the default route alone shows that this is the LAN
	s.client.Sh("ip addr add 203.0.113.1/24 dev eth0; ip addr add 2001:db8:7::1/64 dev eth0 nodad")
	web := s.host.Container("web")
	for _, tc := range []struct{ ipam, want string }{
		{`"subnet": "192.0.2.0/24"`, "192.0.2.1 is the host's router"},
		{`"subnet": "2001:db8:1::/64"`, "2001:db8:1::1 is the host's router"},
		{`"subnet": "192.0.2.0/24", "gateway": "192.0.2.77"`, "the host's own " + s.host.IPv4.String()},
		// The host knows nothing of these, and has to ask.
		{`"subnet": "203.0.113.0/24"`, "203.0.113.1 belongs to the machine 02:00:00:00:00:0b"},
		{`"subnet": "2001:db8:7::/64"`, "2001:db8:7::1 belongs to the machine 02:00:00:00:00:0b"},
	} {
		keys := onTheLAN + `, "isGateway": true, "ipam": {"type": "host-local", ` + tc.ipam + `}`
		s.wantRefused(web, mynetWith(keys), nil, tc.want, "set isGateway to false")
		s.wantRefused(web, chainOf(`{"type": "bridge", `+keys+`}`), nil, tc.want, "set isGateway to false")
	}
	s.wantRefused(web, mynetWith(`"bridge": "br0"`, ipamV4), nil, "may be the LAN")
	s.host.ReachesAll(s.internet.Port(443), "internet")

	// A subnet that nobody has is the control, and the LAN's settings stay the operator's.
	web.MustAdd(mynetWith(onTheLAN, `"isGateway": true`, ipamV4))
	if got := s.host.Sysctl("ipv6/conf/br0/accept_ra"); got != "1" {
		t.Errorf("accept_ra of the LAN is %s", got)
	}
}

func TestContainersAsMachinesOfTheLAN(t *testing.T) {
	s := newSite(t)
	s.bridgeTheLAN()
	s.host.Sh("iptables -P FORWARD ACCEPT; ip route add 203.0.113.0/24 via 192.0.2.9")
	// The range has the host at .10, and a second router at .9.
	conflist := mynetWith(onTheLAN, `"isGateway": false, "ipam": {"subnet": "192.0.2.0/24",
		"rangeStart": "192.0.2.7", "rangeEnd": "192.0.2.10", "routes": [{"dst": "0.0.0.0/0"}]}`)
	s.attach("first", conflist)
	web := s.attach("web", conflist)
	wantSeenAs(t, web.Reaches(rig.TCP(s.internet.IPv4, 443), "internet"), web.Node)
	third := s.host.Container("third")
	s.wantRefused(third, conflist, nil, "is full")
	s.wantRefused(third, conflist, sending(rig.Arg("IP", s.host.IPv4.String())), "is the host's")
}

func TestLANKeepsItsOwnRouteLocalnet(t *testing.T) {
	t.Parallel()
	const losePlan = "rm -r /run/gangway"
	for _, before := range []string{"0", "1"} {
		for name, loss := range map[string]struct{ inUse, idle string }{
			"nothing lost":          {"true", "true"},
			"the plan lost in use":  {losePlan + "; nft flush ruleset", "true"},
			"the plan lost at rest": {"true", losePlan},
		} {
			t.Run(before+", "+name, func(t *testing.T) {
				s := newSite(t)
				s.bridgeTheLAN()
				s.host.SetSysctl("ipv4/conf/br0/route_localnet", before)
				conflist := mynetWith(onTheLAN, `"isGateway": true`, ipamV4)
				web := s.attach("web", conflist, rig.Publish(8080, 80))
				s.host.Sh("%s", loss.inUse)
				s.host.MustGangway("repair")
				s.host.Reaches(rig.TCP(rig.Localhost4, 8080), "web")
				web.MustDel(conflist)
				s.host.Sh("%s", loss.idle)
				s.host.MustGangway("repair")
				if after := s.host.Sysctl("ipv4/conf/br0/route_localnet"); after != before {
					t.Errorf("route_localnet is %s", after)
				}
			})
		}
	}
}

func TestIPv6StaysOffOnTheLAN(t *testing.T) {
	s := newSite(t)
	s.bridgeTheLAN()
	s.host.SetSysctl("ipv6/conf/br0/disable_ipv6", "1")
	s.wantRefused(s.host.Container("web"), mynetWith(onTheLAN, `"isGateway": true`, ipamDual), nil, "br0 has IPv6 turned off")
}

func TestSubnetInsideAWiderPrefix(t *testing.T) {
	s := newSite(t)
	s.host.Sh("ip6tables -P FORWARD ACCEPT; iptables -P FORWARD ACCEPT")
	conflist := mynetWith(`"ipMasq": false, "ipam": {"ranges": [[{"subnet": "192.0.2.128/26"}], [{"subnet": "2001:db8:1:0:c::/80"}]]}`)
	web := s.attach("web", conflist)
	s.host.SetSysctl("ipv6/conf/eth0/proxy_ndp", "1")
	s.host.Sh("ip neigh add proxy %s dev eth0; ip neigh add proxy %s dev eth0", web.IPv4, web.IPv6)
	for _, target := range s.internet.Port(443) {
		wantSeenAs(t, web.Reaches(target, "internet"), web.Node)
	}
	web.MustCheck(conflist)
	s.host.Diagnose().Want("note", "overlap", "2001:db8:1:0:c::/80")
}

func TestSubnetMayNotCoverTheHostOrItsRouter(t *testing.T) {
	s := newNamesSite(t)
	s.host.Sh("ip addr add 203.0.113.9/32 dev eth0")
	web := s.host.Container("web")
	for subnet, want := range map[string]string{
		"192.0.2.0/29": "router 192.0.2.1", "2001:db8:1::/125": "router 2001:db8:1::1",
		"192.0.2.8/29": "192.0.2.10/24", "2001:db8:1::8/125": "2001:db8:1::a/64",
		"192.0.0.0/16": "192.0.2.10/24", "203.0.113.0/24": "203.0.113.9/32",
	} {
		s.wantRefused(web, mynetWith(`"ipam": {"subnet": "`+subnet+`"}`), nil, want, "eth0")
	}
	reference := func(subnet string) string {
		return chainOf(`{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "` + subnet + `"}}`)
	}
	s.wantRefused(web, reference("192.0.2.0/29"), nil, "router 192.0.2.1")
	s.wantRefused(web, reference("192.0.2.8/29"), nil, "192.0.2.10/24")
	s.wantRefused(web, reference("2001:db8:1::8/125"), nil, "2001:db8:1::a/64")
	web.MustAdd(reference("192.0.0.0/16")) // the LAN's narrower route still wins
	s.host.ReachesAll(s.internet.Port(443), "internet")
}

func TestFixedMACInUseIsRefused(t *testing.T) {
	s := newNamesSite(t)
	s.bridgeTheLAN()
	conflist := mynetWith(onTheLAN, `"isGateway": false`, ipamV4)
	web, thief := s.host.Container("web"), s.host.Container("thief")
	links := web.MustAdd(conflist).Interfaces
	s.host.Sh("ip link add vm master br0 type veth peer name vm0 address 02:00:00:00:cc:01")
	for mac, want := range map[string]string{
		links[2].Mac: "container web", links[1].Mac: "container web", links[0].Mac: "link br0",
		"02:00:00:00:cc:01": "link vm", "02:00:00:00:00:01": "beyond port eth0",
	} {
		_, err := thief.Add(conflist, rig.Arg("MAC", mac))
		wantCNIError(t, err, mac, want)
	}
	_, err := thief.Add(chainOf(`{"type": "bridge", "bridge": "br0"}`), rig.Arg("MAC", links[2].Mac))
	wantCNIError(t, err, "container web")
	s.host.Reaches(rig.TCP(s.internet.IPv4, 443), "internet")

	// Another bridge is another LAN, and a container that has ended gives way.
	s.attach("apart", othernet, rig.Arg("MAC", links[2].Mac))
	web.Destroy()
	if err := outlastKernel(func() error { _, err := thief.Add(conflist, rig.Arg("MAC", links[2].Mac)); return err }); err != nil {
		t.Error(err)
	}
}
