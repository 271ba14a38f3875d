package test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// hypervisor makes the bridge of mynet before gangway does, with a VM in its subnets.
func (s *site) hypervisor() *rig.Container {
	s.host.Sh("ip link add %[1]s up type bridge; ip addr add 172.22.0.1/24 dev %[1]s; ip addr add fd00:22::1/64 dev %[1]s nodad", mynetBridge)
	s.client.Serve(80)
	return s.bootVM("99")
}

// bootVM puts a machine with the given host number on the hypervisor's bridge.
func (s *site) bootVM(number string) *rig.Container {
	vm := s.host.Container("vm" + number)
	vm.IPv4, vm.IPv6 = netip.MustParseAddr("172.22.0."+number), netip.MustParseAddr("fd00:22::"+number)
	s.host.Sh("ip link add vnet%s master %s up type veth peer name eth0 netns %s", number, mynetBridge, vm.NetNS)
	vm.Sh(`ip link set eth0 up; ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad
		ip route add default via 172.22.0.1; ip route add default via fd00:22::1`, vm.IPv4, vm.IPv6)
	vm.Serve(80)
	routeVia(s.client, s.host.Node, vm.Addrs()...)
	return vm
}

func (s *site) wantLeftAlone(vm *rig.Container) {
	s.t.Helper()
	for _, target := range s.client.Port(80) {
		wantSeenAs(s.t, vm.Reaches(target, "client"), vm.Node)
	}
	wantReach(s.client, vm, true)
}

func TestVMsOnASharedBridgeAreLeftAlone(t *testing.T) {
	eachName(t, "", func(s *site, conflist string) {
		s.host.Sh("iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT")
		vm := s.hypervisor()
		web := s.attach("web", conflist, rig.Publish(8080, 80))
		routeVia(s.client, s.host.Node, web.Addrs()...)
		s.flushAndRepair(func() {
			s.wantLeftAlone(vm)
			s.wantWorking(web, 8080)
			vm.ReachesAll(s.host.Port(8080), "web")
			wantReach(s.client, web, !strings.Contains(conflist, `"gangway"`))
			web.MustCheck(conflist, rig.Publish(8080, 80))
		})

		s.host.Sh(`nft flush set inet gangway "$(nft list sets inet | grep -o 'containers4[^ ]*')"`)
		wantText(s.t, s.host.MustGangway("repair"), web.IPv4.String())
		s.wantEgress(web)
		web.MustDel(conflist)
		s.wantNoTraceOf(web)
	})
}

func TestIsolationOnASharedBridgeSparesItsVMs(t *testing.T) {
	eachBridgeNetfilter(t, newOpenSite, func(s *site) {
		vm, neighbour := s.hypervisor(), s.bootVM("98")
		conflist := mynetWith(ipamDual, `"portIsolation": true`)
		web, db := s.attach("web", conflist), s.attach("db", conflist)
		routeVia(db.Node, gatewayOf(db), web.Addrs()...)
		routeVia(web.Node, gatewayOf(web), db.Addrs()...)
		wantReach(vm.Node, neighbour, true)
		wantReach(s.host.Node, web, true)
		wantReach(db.Node, web, false)
	})
}

func TestASharedBridgeOfTheFirstReleaseNarrows(t *testing.T) {
	s := newOpenSite(t)
	vm := s.hypervisor()
	s.useReleased()
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	wantSeenAs(t, vm.Reaches(rig.TCP(s.client.IPv4, 80), "client"), s.host.Node)

	s.host.CNIPath = nil
	web.MustCheck(mynet)
	s.host.MustGangway("repair")
	s.wantLeftAlone(vm)
	s.wantWorking(web, 8080)
	web.MustCheck(mynet)
}
