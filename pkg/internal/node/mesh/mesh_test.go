package mesh

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/test/rig"
)

// seenAs checks that from reaches to's pod at targets, and is seen there as node.
func seenAs(node *agent, from *rig.Node, to *agent, targets []rig.Target) {
	node.t.Helper()
	for _, target := range targets {
		if seen := from.Reaches(target, to.pod.Name); !slices.Contains(node.Addrs, seen) {
			node.t.Errorf("at %v, %s sees %s as %s, want one of %v", target, to.pod.Name, from.Name, seen, node.Addrs)
		}
	}
}

// proxy does for a NodePort what kube-proxy does, and for a ClusterIP on port+1.
func (a *agent) proxy(port int, to *agent) {
	a.host.WriteFile("/run/proxy.nft", fmt.Sprintf(`table inet proxy%[1]d {
		chain services {
			tcp dport %[1]d meta mark set meta mark | 0x4000
			meta nfproto ipv4 tcp dport %[1]d-%[2]d dnat ip to %[3]s:80
			meta nfproto ipv6 tcp dport %[1]d-%[2]d dnat ip6 to [%[4]s]:80
		}
		chain prerouting { type nat hook prerouting priority -100; jump services; }
		chain output { type nat hook output priority -100; jump services; }
		chain postrouting { type nat hook postrouting priority 100; meta mark & 0x4000 != 0 meta mark set meta mark ^ 0x4000 masquerade fully-random; }
	}`, port, port+1, to.pod.IPv4, to.pod.IPv6))
	a.host.Run("nft", "-f", "/run/proxy.nft")
}

func tcp(port int, addrs ...netip.Addr) (targets []rig.Target) {
	for _, addr := range addrs {
		targets = append(targets, rig.TCP(addr, port))
	}
	return targets
}

func TestANodeIsItselfWhicheverAddressItSendsFrom(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, near, far := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("near"), 2), newAgent(t, lan.RemoteHost("far"), 3)
	laptop := lan.Client("laptop")
	// The link's own addresses come first for a masquerade, and the node's are others.
	others := a.host.Addrs()
	a.Addrs = addrs("192.0.2.77 2001:db8:1::77")
	a.host.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad preferred_lft 0", a.Addrs[0], a.Addrs[1])
	start([]*agent{a, near, far})
	meet(a, near, far)

	for i, to := range []*agent{near, far} {
		nodePort := 30000 + 2*i
		a.proxy(nodePort, to)
		seenAs(a, laptop, to, tcp(nodePort, a.Addrs...))
		seenAs(a, a.pod.Node, to, tcp(nodePort, a.Addrs...))
		seenAs(a, a.host.Node, to, slices.Concat(to.pod.Port(80), tcp(nodePort+1, lan.Internet.Addrs()...)))
		for _, target := range tcp(nodePort+1, lan.Internet.Addrs()...) {
			if seen := a.pod.Reaches(target, to.pod.Name); !slices.Contains(a.pod.Addrs(), seen) {
				t.Errorf("through a ClusterIP, %s sees a's pod as %s", to.pod.Name, seen)
			}
		}
		for j, source := range slices.Concat(a.Addrs, others) {
			answer, err := a.host.DialFrom(netip.AddrPortFrom(source, 0), rig.TCP(to.pod.Addrs()[j%2], 80)).Ask(patience)
			if err != nil || answer.Client != a.Addrs[j%2] {
				t.Errorf("bound to %s, a is %v to %s: %v", source, answer, to.pod.Name, err)
			}
		}
	}

	t.Log("the rest of the LAN stays shut out, also by way of another node")
	for i, subnet := range near.Subnets {
		laptop.Sh("ip route add %s via %s; ip route add %s via %s", subnet, near.Addrs[i], far.Subnets[i], a.Addrs[i])
	}
	a.host.Sh("iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT")
	laptop.Blocked(slices.Concat(near.pod.Port(80), far.pod.Port(80))...)

	far.await(4, 0, "")
	for _, f := range far.host.Diagnose().Findings {
		if f.Check != "br-netfilter" { // which is an agent's to load
			t.Errorf("doctor raised an alarm: %+v", f)
		}
	}
}

func TestADeadNodeTakesNothingFromALiveOne(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, live := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.RemoteHost("live"), 2)
	start([]*agent{a, live}, Node{Name: "renamed", Addrs: live.Addrs, Subnets: subnets(3)}, Node{Name: "replaced", Addrs: live.Addrs, Subnets: live.Subnets})
	for range 4 {
		a.host.MustDo(a.sync)
		meet(a, live)
	}
	a.await(2, 2, overlay.SameAddress)
	d := a.host.Diagnose()
	d.Want("fault", "node-probe", "renamed", "same address", "delete the node")
	d.Want("fault", "node-route", "replaced", "the newer node live has the same subnet")
}

func TestNodesThatDisagreeOnSharingALink(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	wide, narrow := newAgent(t, lan.Host("wide"), 1), newAgent(t, lan.Host("narrow"), 2)
	readdress := func(bits4, bits6 int) {
		narrow.host.Sh(`ip addr flush dev eth0 scope global; ip addr add %s/%d dev eth0; ip addr add %s/%d dev eth0 nodad
			ip route replace default via %s dev eth0 onlink; ip route replace default via %s dev eth0 onlink`,
			narrow.Addrs[0], bits4, narrow.Addrs[1], bits6, lan.Router.IPv4, lan.Router.IPv6)
	}
	tunnelled := func(want int) {
		t.Helper()
		wide.awaitMetric(fmt.Sprint(`routes{via="tunnel"} `, want))
	}
	readdress(24, 128)
	start([]*agent{wide, narrow})
	meet(wide, narrow)
	tunnelled(0)

	t.Log("reverse path filters in both families make the two agree")
	wide.host.Run("nft", "add table ip6 rp { chain in { type filter hook prerouting priority 0; ip6 saddr fd00::/8 fib saddr . iif oif missing drop; }; }")
	readdress(32, 128)
	narrow.host.MustDo(narrow.sync)
	tunnelled(2)
	meet(wide, narrow)

	t.Log("a pod cannot speak for its node, and a restart forgets nothing")
	narrow.stop()
	forge := func(from *rig.Node) (answered bool) {
		from.MustDo(func() error {
			s := ping(from.IPv4, wide.Addrs[0], notice(overlay.Route{Subnet: narrow.Subnets[0]}))
			time.Sleep(roundTime)
			answered = s.finish(make([]byte, 1500)) > 0
			return nil
		})
		return answered
	}
	if forge(narrow.pod.Node) {
		t.Error("a pod's notice arrived")
	}
	wide.stop()
	if !forge(narrow.host.Node) {
		t.Error("a node's notice did not arrive")
	}
	wide.setUp(wide.mesh.cluster)
	tunnelled(2)
	meet(wide, narrow)

	t.Log("they leave the tunnel once both see the link")
	readdress(24, 64)
	start([]*agent{wide, narrow})
	tunnelled(0)
	meet(wide, narrow)
}

func TestNodesOnAVPN(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ link, pods int }{{1420, 1370}, {1280, 1280}} {
		t.Run(fmt.Sprint(c.link), func(t *testing.T) {
			t.Parallel()
			lan := rig.NewLAN(t)
			a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("b"), 2)
			vpn(a, b, c.link)
			start([]*agent{a, b})
			a.wantMTU(c.pods)
			meet(a, b)
			seenAs(a, a.host.Node, b, b.pod.Port(80))
			a.await(2, 0, "")

			t.Log("the table survives being saved and loaded")
			a.host.Sh("{ echo delete table inet gangway_nodes; nft list table inet gangway_nodes; } >/run/saved.nft; nft -f /run/saved.nft")
			meet(a, b)
			seenAs(b, b.host.Node, a, a.pod.Port(80))
		})
	}
}

func TestMTUFollowsTheRoutes(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.RemoteHost("b"), 2)
	a.Addrs = addrs("198.18.0.1")
	a.host.Sh("ip addr add 198.18.0.1/32 dev lo")
	lan.Router.Sh("ip route add 198.18.0.1 via %s", a.host.IPv4)
	start([]*agent{a})
	a.wantMTU(1450)
	start([]*agent{a, b})
	a.wantMTU(1450)
	meet(a, b)

	a.host.Sh("ip route add %s via %s mtu 1400 table 52; ip rule add lookup 52", b.Addrs[0], lan.Router.IPv4)
	b.options.MTU = 1300
	start([]*agent{a, b})
	a.wantMTU(1350)
	b.wantMTU(1300)
	meet(a, b)

	b.stop()
	b.mesh.options.MTU = 1200
	if err := b.host.Do(b.sync); err == nil || !strings.Contains(err.Error(), "--mtu is 1200, and this node's IPv6 subnet needs 1280") {
		t.Errorf("got %v", err)
	}
}

func TestNonMasqueradeCIDRs(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, database := newAgent(t, lan.Host("a"), 1), lan.Client("database")
	a.options.NonMasqueradeCIDRs = []netip.Prefix{rig.LAN4}
	database.Serve(80)
	database.Sh("ip route add %s via %s", a.Subnets[0], a.Addrs[0])
	start([]*agent{a})
	for addr, want := range map[netip.Addr]netip.Addr{database.IPv4: a.pod.IPv4, database.IPv6: a.Addrs[1]} {
		if seen := a.pod.Reaches(rig.TCP(addr, 80), "database"); seen != want {
			t.Errorf("at %s, the pod is seen as %s, want %s", addr, seen, want)
		}
	}
}
