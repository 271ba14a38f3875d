package test

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestNeighbourCannotTakeAnAddress(t *testing.T) {
	t.Parallel()
	for name, conflist := range map[string]string{
		"gangway": mynet,
		"bridge":  chainOf(`{"type": "bridge", "isGateway": true, `+hostLocalDual+`}`, firewallEntry, portmapEntry),
	} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t)
			web, thief := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("thief", conflist)
			s.wantPublished(web, 8080)
			thief.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad", web.IPv4, web.IPv6)
			// With its neighbour silent, the thief alone answers for the address.
			web.Sh("ip link set eth0 down")
			s.host.Sh("ip neigh flush all")
			s.client.Blocked(s.host.Port(8080)...)

			s.host.Sh("nft delete table bridge gangway; ip neigh flush all")
			s.client.ReachesAll(s.host.Port(8080), "thief")
		})
	}
}

func TestNeighbourCannotPassAsTheGateway(t *testing.T) {
	s := newSite(t)
	web, thief := s.attach("web", mynet), s.attach("thief", mynet)
	thief.Sh("ip addr add 172.22.0.1/24 dev eth0; ip addr add fd00:22::1/64 dev eth0 nodad")
	s.host.Sh("ip addr flush dev %s scope global", mynetBridge)
	web.Blocked(rig.Targets(80, mynetGateways...)...)

	s.host.Sh("nft delete table bridge gangway")
	web.Sh("ip neigh flush all")
	web.ReachesAll(rig.Targets(80, mynetGateways...), "thief")
}

func TestNeighbourCannotTakeAMAC(t *testing.T) {
	s := newSite(t)
	web, thief := s.attach("web", mynet, rig.Publish(8080, 80)), s.attach("thief", mynet)
	mac, veth := newTap(t, web.Node, "eth0").mac, attachmentName(web.ID)
	portOfMAC := func() string {
		thief.Sh("ip link set eth0 address %s", mac) // which announces it
		return s.host.Sh("bridge fdb get %s br %s", mac, mynetBridge)
	}
	wantText(t, portOfMAC(), veth)
	s.wantPublished(web, 8080)

	web.Sh("ip link set eth0 down")
	s.host.Sh("bridge fdb del %s dev %s master", mac, veth)
	wantText(t, portOfMAC(), attachmentName(thief.ID))
	wantText(t, s.host.MustGangway("repair"), "take the MAC of container web")
	wantText(t, portOfMAC(), veth)
}

func TestAddressesThatNobodyHoldsAreFree(t *testing.T) {
	s := newSite(t)
	first, second := s.attach("first", mynet, rig.Publish(8080, 80)), s.attach("second", mynet)
	floating := rig.Targets(80, netip.MustParseAddr("172.22.0.200"), netip.MustParseAddr("fd00:22::200"))
	// As VRRP has it, on a MAC of its own.
	for _, c := range []*rig.Container{first, second} {
		c.Sh(`ip link add vrrp link eth0 address 00:00:5e:00:01:01 up type macvlan mode bridge
			ip addr add 172.22.0.200/32 dev vrrp; ip addr add fd00:22::200/128 dev vrrp nodad`)
		s.host.Sh("ip neigh flush all")
		s.host.ReachesAll(floating, c.Name)
		c.Sh("ip link del vrrp")
	}

	// As the tuning plugin does, or a VM behind the port.
	first.Sh("ip link set eth0 address 02:00:00:00:aa:01")
	s.host.Sh("ip neigh flush all")
	s.wantPublished(first, 8080)
	first.MustCheck(mynet)

	// Another bridge is another LAN.
	apart, neighbour := s.attach("apart", othernet), s.attach("neighbour", othernet)
	apart.Sh("ip addr add %s/32 dev eth0", first.IPv4)
	neighbour.Sh("ip route add %s dev eth0", first.IPv4)
	neighbour.Reaches(rig.TCP(first.IPv4, 80), "apart")
}

func TestSecondLinkOnOneBridgeFindsNeighbours(t *testing.T) {
	s := newSite(t)
	both := s.attach("both", mynetWith(ipamV4))
	second, _ := netip.AddrFromSlice(both.MustAdd(mynetWith(ipamV4), rig.IfName("eth1")).IPs[0].Address.IP.To4())
	web := s.attach("web", mynetWith(ipamV4))
	wantAnswers(t, []*rig.Conn{both.DialFrom(netip.AddrPortFrom(second, 0), rig.TCP(web.IPv4, 80))}, "web")
}

func TestContainerCannotPassAsTheHostOnTheLAN(t *testing.T) {
	s := newSite(t)
	s.bridgeTheLAN()
	thief := s.attach("thief", mynetWith(onTheLAN, lanRanges))
	thief.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad", s.host.IPv4, s.host.IPv6)
	s.host.Sh("ip addr flush dev br0 scope global")
	s.client.Blocked(s.host.Port(80)...)

	s.host.MustGangway("repair") // the host has given the addresses up
	s.client.Sh("ip neigh flush all")
	s.client.ReachesAll(s.host.Port(80), "thief")
}
