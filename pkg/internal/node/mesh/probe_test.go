package mesh

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/test/rig"
)

// names checks that doctor, the metric and the log all name the peer, and the cause or its remedy.
func (a *agent) names(peer *agent, check string, cause overlay.Cause, remedy string) {
	a.t.Helper()
	a.host.Diagnose().Want("fault", check, peer.Name, remedy)
	a.awaitMetric(fmt.Sprintf(`unreachable_node{node=%q,cause=%q} 1`, peer.Name, cause))
	if logged.lines("node="+peer.Name, "cause="+string(cause), remedy) == nil {
		a.t.Errorf("the log does not name %s, %s and %q: %q", peer.Name, cause, remedy, logged.lines(peer.Name))
	}
}

func TestProbesNameTheCause(t *testing.T) {
	t.Parallel()
	drop := func(n *rig.Node, family, hook, match string) {
		n.Run("nft", fmt.Sprintf("add table %s fault { chain drops { type filter hook %s priority 0; %s drop; }; }", family, hook, match))
	}
	setAll := func(a, b *agent, set func(*Options)) {
		set(&a.options)
		set(&b.options)
	}
	for _, c := range []struct {
		name       string
		near       bool
		cause      overlay.Cause
		remedy     string
		harm, mend func(lan *rig.LAN, a, b *agent)
	}{
		{
			"firewall", false, overlay.TunnelPort, "ufw allow 4789/udp",
			func(_ *rig.LAN, _, b *agent) {
				b.host.Sh("iptables -A INPUT -p icmp -j ACCEPT; iptables -P INPUT DROP")
			},
			func(_ *rig.LAN, _, b *agent) {
				b.await(0, 2, overlay.TunnelPort)
				b.host.Diagnose().Want("fault", "node-probe", "INPUT", "drops the tunnel's packets")
				b.host.Sh("iptables -A INPUT -p udp --dport 4789 -j ACCEPT")
			},
		},
		{
			"cloud", true, overlay.PodAddresses, "--tunnel=always",
			func(lan *rig.LAN, _, _ *agent) {
				drop(lan.Router, "bridge", "forward", "ip saddr 10.244.0.0/16 drop; ip6 saddr fd00:244::/48")
			},
			func(_ *rig.LAN, a, b *agent) { setAll(a, b, func(o *Options) { o.Tunnel = overlay.Always }) },
		},
		{
			"blackhole", false, overlay.PathMTU, "--mtu=1350",
			func(lan *rig.LAN, _, _ *agent) { lan.Router.Sh("ip link set remote mtu 1400") },
			func(_ *rig.LAN, a, b *agent) { setAll(a, b, func(o *Options) { o.MTU = 1350 }) },
		},
		{
			"routers", false, overlay.NoRouter, "--tunnel=auto",
			func(_ *rig.LAN, a, b *agent) { setAll(a, b, func(o *Options) { o.Tunnel = overlay.Never }) },
			func(lan *rig.LAN, a, b *agent) {
				for i := range 2 {
					lan.Router.Sh("ip route add %s via %s; ip route add %s via %s", a.Subnets[i], a.Addrs[i], b.Subnets[i], b.Addrs[i])
				}
			},
		},
		{
			"nat", false, overlay.NAT, "--node-address",
			func(lan *rig.LAN, _, b *agent) {
				lan.Router.Run("nft", fmt.Sprintf(`add table ip cloud {
					chain hide { type filter hook prerouting priority -150; ip daddr %[1]s iifname lan drop; }
					chain in { type nat hook prerouting priority -100; ip daddr 198.18.0.2 dnat to %[1]s; }
					chain out { type nat hook postrouting priority 100; ip saddr %[1]s snat to 198.18.0.2; }
				}`, b.Addrs[0]))
				b.Addrs = append(b.Addrs, addrs("198.18.0.2")...)
			},
			func(_ *rig.LAN, _, b *agent) { b.Addrs = []netip.Addr{b.Addrs[2], b.Addrs[0], b.Addrs[1]} },
		},
		{
			"down", false, overlay.NoAnswer, "may be down",
			func(lan *rig.LAN, _, _ *agent) { drop(lan.Router, "inet", "forward", "") },
			func(lan *rig.LAN, _, _ *agent) { lan.Router.Sh("nft delete table inet fault") },
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			lan := rig.NewLAN(t)
			place := lan.RemoteHost
			if c.near {
				place = lan.Host
			}
			a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, place(c.name), 2)
			c.harm(lan, a, b)
			start([]*agent{a, b})
			a.await(0, 2, c.cause)
			a.names(b, "node-probe", c.cause, c.remedy)

			settings := fmt.Sprint(a.options, b.Addrs)
			if c.mend(lan, a, b); settings != fmt.Sprint(a.options, b.Addrs) {
				start([]*agent{a, b})
			}
			a.await(2, 0, "")
			meet(a, b)
			a.awaitMetric("unreachable_nodes 0")
		})
	}
}

func TestEveryNodeReportsOneAddress(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("vagrant"), 2)
	for _, each := range []*agent{a, b} {
		each.host.Sh("ip link add nat0 up type bridge; ip addr add 10.0.2.15/24 dev nat0")
		each.Addrs = addrs("10.0.2.15")
	}
	start([]*agent{a, b})
	a.names(b, "node-route", overlay.SameAddress, "an address of its own with --node-address")
}

func TestARoundCostsTheSameInALargeCluster(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	a, b := newAgent(t, lan.Host("a"), 1), newAgent(t, lan.Host("b"), 2)
	c := Cluster{Self: a.Node, Peers: []Node{b.Node}, Bridges: []string{"gw-k"}}
	for i := range 200 {
		c.Peers = append(c.Peers, Node{Name: fmt.Sprint("dead", i), Addrs: addrs(fmt.Sprint("198.18.0.", 1+i)), Subnets: prefixes(fmt.Sprintf("10.245.%d.0/24", i))})
	}
	a.setUp(c)
	p, probed := &prober{buffer: make([]byte, 1500)}, map[string]int{}
	p.follow(a.mesh.latest)
	a.host.MustDo(func() error {
		for range 60 {
			probes := p.send()
			if len(probes) > 2*perRound {
				return fmt.Errorf("a round probes %d subnets", len(probes))
			}
			for _, sent := range probes {
				probed[sent.Node]++
				e := sent.finish(p.buffer)
				if sent.Node == b.Name {
					e.largest = a.network.MTU
				}
				p.judge(sent.target, e)
			}
		}
		if lost := p.report(); len(lost) != 200 || len(p.published.Losses) != maxListed {
			return fmt.Errorf("%d nodes are lost, and %d listed", len(lost), len(p.published.Losses))
		}
		return nil
	})
	if probed[b.Name] < 60 {
		t.Errorf("among dead nodes, the live one was probed %d times", probed[b.Name])
	}
	a.host.Diagnose().Want("fault", "node-probe", "100 more subnets")
}
