package mesh

import (
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/test/rig"
)

// A dead node's address may have moved to this host, as a floating one does.
func TestADeadNodeWithAnotherAddressOfThisHost(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("b"), 2)
	dead := Node{Name: "dead", Addrs: addrs("192.0.2.77 2001:db8:1::77"), Subnets: subnets(3)}
	a.host.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad", dead.Addrs[0], dead.Addrs[1])
	start([]*agent{a, b}, dead)
	meet(a, b)
	a.awaitMetric(`unreachable_node{node="dead",cause="` + string(overlay.SameAddress) + `"} 1`)
}

// A router may advertise a prefix without the on-link flag.
func TestAnUplinkWithNoRouteToItsPrefix(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("b"), 2)
	for _, each := range []*agent{a, b} {
		each.host.Sh("ip route del %s; ip route add %s dev eth0; ip route del %s; ip route add %s dev eth0", rig.LAN4, lan.Router.IPv4, rig.LAN6, lan.Router.IPv6)
	}
	start([]*agent{a, b})
	meet(a, b)
	a.await(2, 0, "")
}

func TestNodesWithAddressesOfOneFamily(t *testing.T) {
	t.Parallel()
	for family, name := range []string{"IPv4", "IPv6"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			lan := rig.NewLAN(t)
			all := []*agent{newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("near"), 2), newAgent(t, lan.RemoteHost("far"), 3)}
			for _, a := range all {
				a.Addrs = a.Addrs[family : family+1]
				a.host.Sh("ip -%d addr flush dev eth0 scope global; iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT", 6-2*family)
			}
			start(all)
			meet(all...)
			for _, to := range all[1:] {
				all[0].host.ReachesAll(to.pod.Port(80), to.pod.Name)
			}
			all[0].await(4, 0, "")
		})
	}
}

// The tunnel's MTU is then too small for it to have IPv6.
func TestIPv4WorkloadsOnASmallIPv6Link(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("b"), 2)
	vpn(a, b, 1280)
	for _, each := range []*agent{a, b} {
		each.Addrs, each.Subnets = each.Addrs[1:], each.Subnets[:1]
	}
	start([]*agent{a, b})
	a.wantMTU(1210)
	meet(a, b)
	a.await(1, 0, "")
}

func TestALANThatAPeerHasForItsSubnetStaysShutOut(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("b"), 2)
	clashing := Node{Name: "clashing", Addrs: addrs("192.0.2.77 2001:db8:1::77"), Subnets: subnets(3)}
	printer := lan.Client("printer")
	for i, subnet := range clashing.Subnets {
		own := subnet.Addr().Next().Next()
		a.host.Sh("ip addr add %s/%d dev eth0 nodad", own, subnet.Bits())
		printer.Sh("ip addr add %s/%d dev eth0 nodad; ip route add %s via %s src %[1]s", own.Next(), subnet.Bits(), a.Subnets[i], own)
	}
	start([]*agent{a, b}, clashing)
	meet(a, b)
	a.awaitMetric(`unreachable_node{node="clashing",cause="` + string(overlay.SubnetClash) + `"} 1`)
	printer.Blocked(a.pod.Port(80)...)
}
