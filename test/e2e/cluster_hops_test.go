//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// TestClusterHopLimits checks that the hop limits which mark a job's packets give no right, and take none from this client's containers.
func TestClusterHopLimits(t *testing.T) {
	t.Parallel()
	c := newAgentCluster(t)
	c.n1.Allocation("db", "team-a", "db", rig.Publish(8080, 80))
	web := c.n1.Container("web")
	web.Serve(80)
	web.MustAdd(offCluster, rig.Job("team-a", "web"), rig.Publish(8081, 80))
	neighbour, remote := c.n1.Container("neighbour"), c.n2.Container("remote")
	neighbour.MustAdd(offCluster, rig.Job("team-b", "web"))
	remote.MustAdd(offCluster, rig.Job("team-b", "web"))
	docker, stranger := onDockersBridge(c.n1.Host), c.Client("stranger")
	toDB, toWeb, dockerToDB := c.n1.Port(8080), c.n1.Port(8081), rig.Targets(8080, c.n1.IPv4)
	admit := func(name, peers string) {
		t.Helper()
		c.putPolicy(name, `"select": {"namespace": "team-a"}, "ingress": [{"from": [`+peers+`]}]`, c.n1)
	}

	t.Log("another machine does not pass for a job by its hop limit")
	admit("private", `{"cidr": "10.0.0.0/8"}, {"cidr": "fd00::/8"}`)
	remote.ReachesAll(toDB, "db")
	remote.ReachesAll(toWeb, "web")
	for _, hops := range []int{12, 80} {
		setHopLimit(stranger, hops)
		stranger.Blocked(slices.Concat(toDB, toWeb)...)
	}
	admit("everyone", `{"cidr": "0.0.0.0/0"}, {"cidr": "::/0"}`)
	stranger.ReachesAll(toDB, "db")

	t.Log("a container on Docker's bridge is not outside, and has its own address")
	admit("strangers", `{"outside": true}, {"cidr": "172.18.0.0/16"}`)
	docker.Blocked(dockerToDB...)
	for _, hops := range []int{48 - 30, 112 - 30} { // another cluster's job, from across the internet
		setHopLimit(stranger, hops)
		stranger.ReachesAll(toDB, "db")
	}
	admit("dockers", `{"outside": true}, {"cidr": "172.17.0.0/16"}`)
	docker.ReachesAll(dockerToDB, "db")

	t.Log("a job keeps its name on its own client, whatever its hop limit")
	admit("neighbours", `{"namespace": "team-b"}`)
	for _, hops := range []int{5, 80} {
		setHopLimit(neighbour.Node, hops)
		neighbour.ReachesAll(web.Port(80), "web")
		neighbour.ReachesAll(toDB, "db")
	}
	docker.Blocked(dockerToDB...)

	t.Log("a routing loop ends")
	inRanges := []netip.Addr{netip.MustParseAddr("10.46.255.77"), netip.MustParseAddr("fd00:46:0:ff::77")}
	wantLoopsToEnd(t, c.n1.Host, docker.Node, slices.Concat(c.Internet.Addrs(), c.n2.Addrs(), inRanges))
}

// wantLoopsToEnd has h and its container on docker0 pass a packet for each of addrs to and fro. A quota ends a loop that nothing else does.
func wantLoopsToEnd(t *testing.T, h *rig.Host, docker *rig.Node, addrs []netip.Addr) {
	t.Helper()
	h.Sh(`iptables -t nat -D POSTROUTING -s 172.17.0.0/16 -j MASQUERADE; ip6tables -I FORWARD -i docker0 -j ACCEPT
		ip link add back up type veth peer back netns docker; ip -n docker link set back up
		ip addr add fd00:17::1/64 dev docker0 nodad; ip -n docker addr add fd00:17::2/64 dev eth0 nodad; ip -n docker route add default via fd00:17::1
		ip addr add 172.18.0.1/24 dev back; ip -n docker addr add 172.18.0.2/24 dev back
		ip addr add fd00:18::1/64 dev back nodad; ip -n docker addr add fd00:18::2/64 dev back nodad
		ip route add default via 172.18.0.2 table 7; ip -4 rule add iif docker0 table 7
		ip route add default via fd00:18::2 table 7; ip -6 rule add iif docker0 table 7
		iptables -t nat -A POSTROUTING -o back -j SNAT --to 172.17.0.2 --random
		ip6tables -t nat -A POSTROUTING -o back -j SNAT --to fd00:17::2 --random`)
	h.SetSysctl("ipv4/conf/all/rp_filter", "0")
	for key, value := range map[string]string{
		"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1", "ipv4/conf/all/accept_local": "1", "ipv4/conf/all/rp_filter": "0", "ipv4/conf/back/rp_filter": "0",
	} {
		docker.SetSysctl(key, value)
	}
	for _, addr := range addrs {
		docker.Run("nft", `flush ruleset; add table inet loop { chain in { type filter hook prerouting priority 0;
			udp dport 9 quota over 20000 bytes drop; udp dport 9 ip ttl < 3 counter; udp dport 9 ip6 hoplimit < 3 counter; }; }`)
		if _, err := docker.Dial(rig.UDP(addr, 9)).Write([]byte("round")); err != nil {
			t.Fatal(err)
		}
		rig.Eventually(t, 10*time.Second, func() error {
			if seen := docker.Run("nft", "list", "table", "inet", "loop"); !strings.Contains(seen, "counter packets 1 ") {
				return fmt.Errorf("the hop limit of a packet for %s has not run out:\n%s", addr, seen)
			}
			return nil
		})
	}
}
