package test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// hypervisor makes the bridge of mynet before gangway does, with a VM in its subnets.
func (s *site) hypervisor() *rig.Container {
	s.host.Sh("ip link add %[1]s address 02:00:00:00:aa:01 up type bridge; ip addr add 172.22.0.1/24 dev %[1]s; ip addr add fd00:22::1/64 dev %[1]s nodad", mynetBridge)
	s.host.Sh(beARouter)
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

func TestForwardDropStillHoldsForVMsOnASharedBridge(t *testing.T) {
	t.Parallel()
	for name, ports := range map[string]string{"veths": "true", "a port that is no veth": "ip link add vx0 master gw-mynet type vxlan id 1 dstport 4789"} {
		t.Run(name, func(t *testing.T) {
			eachName(t, `, "isGateway": true, "ipMasq": true, "ingressPolicy": "open"`, func(s *site, conflist string) {
				vm := s.hypervisor()
				s.host.Sh("%s", ports)
				// The operator forwards a port to the VM, and has not let the client in.
				s.host.Sh(`nft 'table inet theirs { chain ports { type nat hook prerouting priority -100;
					meta l4proto { tcp, udp } th dport 81 dnat ip to %s:80; meta l4proto { tcp, udp } th dport 81 dnat ip6 to [%s]:80; }; }'`, vm.IPv4, vm.IPv6)
				logged := s.host.Syslog()
				web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist)
				db.MustDel(conflist)
				wantNoText(s.t, s.host.Sh("iptables -S; ip6tables -S"), db.IPv4.String(), db.IPv6.String())
				wantNoText(s.t, strings.Join(logged(), "\n"), "repaired")
				wantOpenForWebAlone := func() {
					web.MustCheck(conflist, rig.Publish(8080, 80))
					s.wantThrough(web, 8080)
					vm.Blocked(s.client.Port(80)...)
					s.client.Blocked(s.host.Port(81)...)
				}
				wantOpenForWebAlone()
				s.host.Sh("rm -r /run/gangway")
				wantOpenForWebAlone()

				// One container's rule is no concern of another's CHECK.
				db.MustAdd(conflist)
				s.host.Sh(`iptables -S | grep -F -- '-s %s/32' | sed 's/^-A/iptables -D/' | sh -e`, db.IPv4)
				web.MustCheck(conflist, rig.Publish(8080, 80))
				s.host.MustGangway("repair")
				s.wantEgress(db)

				viaNft.run(s.host, "-P FORWARD ACCEPT")
				vm.ReachesAll(s.client.Port(80), "client")
				s.client.ReachesAll(s.host.Port(81), vm.Name)
			})
		})
	}
}

// A macvlan's result has the LAN's subnet.
func TestFirewallAfterAnotherPluginOpensOnlyItsContainer(t *testing.T) {
	bothWays(t, func(_ *testing.T, s *site) {
		s.host.Sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
		other := s.lan.Client("other")
		routeVia(s.client, s.host.Node, s.internet.Addrs()...)
		routeVia(other, s.host.Node, s.internet.Addrs()...)
		s.host.SetSysctl("ipv4/conf/all/send_redirects", "0")
		s.host.SetSysctl("ipv4/conf/"+rig.Uplink+"/send_redirects", "0")
		firewall := chainOf(fmt.Sprintf(`{"type": "firewall", "prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "%s/24"}, {"address": "%s/64"}]}}`,
			s.client.IPv4, s.client.IPv6))
		s.mustInvoke(s.host.Container("web").Call("ADD", firewall))
		s.client.ReachesAll(s.internet.Port(443), "internet")
		other.Blocked(s.internet.Port(443)...)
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

func TestIsolationOnTheLANHoldsThroughTheGateway(t *testing.T) {
	eachBridgeNetfilter(t, newOpenSite, func(s *site) {
		s.bridgeTheLAN()
		conflist := mynetWith(ipamDual, `"bridge": "br0", "isGateway": true, "ipMasq": true, "ingressPolicy": "isolated"`)
		web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist)
		routeVia(db.Node, gatewayOf(db), web.Addrs()...)
		routeVia(web.Node, gatewayOf(web), db.Addrs()...)
		s.wantThrough(web, 8080)
		s.wantEgress(db)
		wantReach(db.Node, web, false)
	})
}

func TestAVMsFlowsOutlastTheFirstAdd(t *testing.T) {
	s := newOpenSite(t)
	vm := s.hypervisor()
	s.host.Sh(`sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
		nft 'table inet theirs { chain out { type filter hook forward priority 0; ct state established accept; }; }'`)
	wantAnswers(t, []*rig.Conn{vm.Dial(rig.UDP(s.client.IPv4, 80)), vm.Dial(rig.UDP(s.client.IPv6, 80))}, "client")
	s.attach("web", mynet)
	wantText(t, s.host.Sh("conntrack -L -p udp -f ipv4; conntrack -L -p udp -f ipv6"), "src="+vm.IPv4.String(), "src="+vm.IPv6.String())
}

// LXC names its links veth and six random letters.
func TestPolicySparesOtherLinksThatStartLikeGangways(t *testing.T) {
	s := newTenancy(t)
	s.apply(`{"policies": [{"name": "closed", "select": {}, "ingress": []}]}`)
	s.attach("web", othernet)
	vm := s.hypervisor()
	s.host.Sh("ip link set vnet99 down; ip link set vnet99 name vethg3Xk9A up")
	s.host.ReachesAll(vm.Port(80), vm.Name)
	s.host.Sh("ip link set vethg3Xk9A group 26487")
	s.host.Blocked(vm.Port(80)...)
}
