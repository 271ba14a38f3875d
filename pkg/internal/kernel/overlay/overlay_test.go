package overlay

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

const testPort = 4789

// A member is a node with one pod.
type member struct {
	Node
	host *rig.Host
	pod  *rig.Container
}

func newMember(host *rig.Host, number int) *member {
	m := &member{host: host, pod: host.Container(fmt.Sprint("pod", number)), Node: Node{Name: host.Name, Addrs: host.Addrs(), Subnets: []netip.Prefix{
		netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", number)), netip.MustParsePrefix(fmt.Sprintf("fd00:244:0:%d::/64", number)),
	}}}
	host.DropForward()
	host.SetSysctl("ipv4/conf/all/rp_filter", "1")
	m.pod.Serve(80)
	m.pod.MustAdd(rig.Conflist("k", fmt.Sprintf(`"mtu": 1400, "clusterCIDRs": ["10.244.0.0/16", "fd00:244::/48"],
		"ipam": {"ranges": [[{"subnet": %q}], [{"subnet": %q}]]}`, m.Subnets[0], m.Subnets[1])))
	return m
}

func (m *member) view(mode Mode, all ...*member) Config {
	c := Config{Cluster: Cluster{Self: m.Node, Bridges: []string{"gw-k"}}, Mode: mode, Port: testPort}
	for _, other := range all {
		if other != m {
			c.Peers = append(c.Peers, other.Node)
		}
	}
	return c
}

type synced struct {
	*Plan
	Changes int
}

func (m *member) sync(mode Mode, all ...*member) (result synced) {
	m.host.MustDo(func() (err error) {
		if result.Plan, err = Survey(m.view(mode, all...)); err == nil {
			result.Changes, err = result.Apply()
		}
		return err
	})
	return result
}

func (m *member) withRuleset(f func(ruleset.Reader) error) {
	m.host.MustDo(func() error {
		reader, err := ruleset.Open()
		if err != nil {
			return err
		}
		defer reader.Close()
		return f(reader)
	})
}

func (m *member) guard(others []netip.Prefix, all ...*member) {
	m.withRuleset(func(reader ruleset.Reader) error {
		conn := nft.New(reader)
		defer conn.Close()
		c := m.view(Auto, all...)
		c.Admitted = others
		plan, err := Survey(c)
		if err != nil {
			return err
		}
		return conn.Apply(c.Guard(plan.Uplink))
	})
}

func meet(t *testing.T, mode Mode, all ...*member) {
	t.Helper()
	for _, m := range all {
		m.guard(nil, all...)
		m.sync(mode, all...)
		if again := m.sync(mode, all...); again.Changes > 0 {
			t.Errorf("%s: a second Sync changed %d routes", m.Name, again.Changes)
		}
	}
	for _, from := range all {
		for _, to := range all {
			from.host.ReachesAll(to.pod.Port(80), to.pod.Name)
			for _, target := range to.pod.Port(80) {
				if seen := from.pod.Reaches(target, to.pod.Name); seen != from.pod.IPv4 && seen != from.pod.IPv6 {
					t.Errorf("%s sees %s as %s", to.pod.Name, from.pod.Name, seen)
				}
			}
		}
	}
}

func TestRoutesFollowTheNodes(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, near, far := newMember(lan.Host("a"), 1), newMember(lan.Host("near"), 2), newMember(lan.RemoteHost("far"), 3)
	all, before := []*member{a, near, far}, a.host.Snapshot()
	want := func(mode Mode, mtu int, ways string) {
		t.Helper()
		result, got := a.sync(mode, all...), ""
		for _, r := range result.Routes {
			got += fmt.Sprintf("%s:%t ", r.Node, r.Tunnel)
		}
		if got != ways || result.MTU != mtu {
			t.Errorf("%s: got MTU %d and tunnels %q, want %d and %q", mode, result.MTU, got, mtu, ways)
		}
	}
	a.pod.Blocked(far.pod.Port(80)...)
	meet(t, Auto, all...)
	want(Auto, 1450, "near:false near:false far:true far:true ")
	meet(t, Always, all...)
	want(Always, 1450, "near:true near:true far:true far:true ")

	t.Log("a node changes its address")
	far.host.Sh("ip addr del %s/24 dev eth0; ip addr add 203.0.113.99/24 dev eth0; ip route add default via 203.0.113.1", far.host.IPv4)
	far.Addrs = []netip.Addr{netip.MustParseAddr("203.0.113.99"), far.host.IPv6}
	meet(t, Auto, all...)

	t.Log("the nodes have only IPv6 addresses")
	for _, m := range all {
		m.Addrs = m.Addrs[1:]
	}
	meet(t, Auto, all...)
	want(Auto, 1430, "near:true near:false far:true far:true ")

	want(Never, 1500, "near:false ")
	if left := a.host.Run("ip", "link"); strings.Contains(left, Device) {
		t.Errorf("with no use for the tunnel, a has\n%v", left)
	}
	a.sync(Auto, all...)
	a.withRuleset(Remove)
	a.host.Unchanged(before)
}

func TestOneBadNodeHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newMember(lan.Host("a"), 1), newMember(lan.Host("b"), 2)
	b.sync(Auto, a)
	odd := &member{Node: Node{Name: "odd", Addrs: []netip.Addr{netip.MustParseAddr("2001:db8:9::1")}, Subnets: []netip.Prefix{netip.MustParsePrefix("10.244.9.0/24")}}}
	if got := a.sync(Auto, odd, b).Obstructed; len(got) != 1 || got[0].Node != "odd" {
		t.Errorf("got %v out of reach, want odd", got)
	}
	a.pod.ReachesAll(b.pod.Port(80), "pod2")
}

func TestPodCIDRsTakeNothingFromTheHost(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b, far := newMember(lan.Host("a"), 1), newMember(lan.Host("b"), 2), newMember(lan.RemoteHost("far"), 3)
	laptop := lan.Client("laptop")
	lan.Internet.Serve(80)
	laptop.Sh("ip route add %s via %s", a.Subnets[0], a.host.IPv4)
	a.host.Sh("ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0")
	meet(t, Auto, a, b, far)

	before := a.host.Snapshot()
	for subnet, obstacle := range map[string]string{
		rig.LAN4.String():  "192.0.2.1, this host's router",
		"192.0.2.8/29":     "the address of node a",
		"203.0.113.0/24":   "the address of node far",
		"2001:db8:1::/126": "2001:db8:1::1, this host's router",
		"172.17.0.0/24":    "172.17.0.1, an address of this host",
		// The pod CIDR that a had before, and where it still has a pod.
		"10.244.1.0/24": "10.244.1.1, an address of this host",
	} {
		odd := &member{Node: Node{Name: "odd", Addrs: b.Addrs, Subnets: []netip.Prefix{netip.MustParsePrefix(subnet)}}}
		if got := a.sync(Auto, b, far, odd).Obstructed; len(got) != 1 || !strings.Contains(got[0].Obstacle, obstacle) {
			t.Errorf("%s: got %v, want the obstacle %q", subnet, got, obstacle)
		}
		if diff := before.Matching("route ").Diff(a.host.Snapshot().Matching("route ")); diff != "" {
			t.Errorf("%s changed the routes:\n%s", subnet, diff)
		}
		a.host.Diagnose().Want("fault", "node-route", subnet, "odd")
	}

	t.Log("the LAN is this node's own pod CIDR")
	a.Subnets = append(a.Subnets, rig.LAN4, rig.LAN6)
	a.guard(nil, b, far)
	a.sync(Auto, b, far)
	a.host.ReachesAll(lan.Internet.Port(80), "internet")
	b.pod.ReachesAll(a.pod.Port(80), "pod1")
	laptop.Blocked(rig.TCP(a.pod.IPv4, 80))
}

func TestGuard(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b, laptop := newMember(lan.Host("a"), 1), newMember(lan.Host("b"), 2), lan.Client("laptop")
	// A server stands in for the tunnel, so that what gets through is answered.
	a.host.Serve(testPort)
	gets := func(from *rig.Node, vni string, want bool) {
		t.Helper()
		for _, addr := range a.Addrs {
			conn, wait := from.Dial(rig.UDP(addr, testPort)), 300*time.Millisecond
			if want {
				wait = 10 * time.Second
			}
			_, _ = fmt.Fprint(conn, "\x08\x00\x00\x00", vni, "\x00") // a packet that is dropped may fail at once
			_ = conn.SetDeadline(time.Now().Add(wait))
			if _, err := conn.Read(make([]byte, 100)); (err == nil) != want {
				t.Errorf("%s to the tunnel's port at %s, with VNI %q: got %v, want through %t", from.Name, addr, vni, err, want)
			}
		}
	}
	const ours, others = "\x00gw", "\x00\x00\x01"
	for i, subnet := range a.Subnets {
		laptop.Sh("ip route add %s via %s", subnet, a.Addrs[i])
	}
	laptop.ReachesAll(a.pod.Port(80), "pod1")
	a.guard(nil, b)
	b.guard(nil, a)
	gets(b.host.Node, ours, true)
	for _, from := range []*rig.Node{laptop, a.pod.Node, b.pod.Node} {
		gets(from, others, true)
		gets(from, ours, false)
	}

	laptop.Blocked(a.pod.Port(80)...)
	a.guard([]netip.Prefix{rig.LAN4, rig.LAN6}, b)
	laptop.ReachesAll(a.pod.Port(80), "pod1")
	gets(laptop, ours, false)

	a.host.WriteFile("/run/saved.nft", "flush ruleset\n"+a.host.Run("nft", "list", "table", "inet", GuardTable.Name))
	a.host.Run("nft", "-f", "/run/saved.nft")
	gets(b.host.Node, ours, true)
	gets(laptop, ours, false)
}
