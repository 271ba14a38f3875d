//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

var offCluster = rig.Conflist("mynet", `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`)

// onDockersBridge makes docker0, which is not gangway's, and a container on it with 172.17.0.2.
func onDockersBridge(h *rig.Host) *rig.Container {
	docker := h.Container("docker")
	h.Sh(`ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0
		ip link add vethd up master docker0 type veth peer eth0 netns docker
		ip -n docker addr add 172.17.0.2/16 dev eth0; ip -n docker link set eth0 up; ip -n docker route add default via 172.17.0.1
		iptables -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE
		iptables -I FORWARD -i docker0 -j ACCEPT; iptables -I FORWARD -o docker0 -j ACCEPT`)
	return docker
}

func setHopLimit(n *rig.Node, hops int) {
	n.SetSysctl("ipv4/ip_default_ttl", fmt.Sprint(hops))
	n.SetSysctl("ipv6/conf/eth0/hop_limit", fmt.Sprint(hops))
}

// keepsOtherJobsOut checks that no job off the cluster's bridge passes for its client.
// old is such a job on n1, with the port 8000, and fixed is one on n2.
func (c *agentCluster) keepsOtherJobsOut(t *testing.T, old, fixed *rig.Container) {
	t.Helper()
	own := c.n1.Container("own")
	own.MustAdd(offCluster, rig.Job("team-b", "own"))
	docker := onDockersBridge(c.n1.Host)
	near, far := c.n2.Allocation("near", "team-a", "db", rig.Publish(8090, 80)), c.n3.Allocation("far", "team-a", "db", rig.Publish(8090, 80))
	rival, stranger := c.n3.Allocation("rival", "team-b", "web"), c.Client("visitor")
	toNear, toFar := append(near.Port(80), c.n2.Port(8090)...), append(far.Port(80), c.n3.Port(8090)...)
	toOld := rig.Targets(8000, c.n1.IPv4)
	type call struct {
		from   *rig.Container
		to     []rig.Target
		server string
	}
	calls := []call{
		{own, toNear, "near"}, {own, toFar, "far"}, {fixed, rig.Targets(8090, c.n3.IPv4), "far"}, {old, rig.Targets(8090, c.n2.IPv4), "near"},
		{docker, rig.Targets(8090, c.n2.IPv4), "near"}, {docker, toOld, "old"}, {fixed, toOld, "old"}, {rival, toOld, "old"},
	}
	allReach := func() {
		t.Helper()
		for _, call := range calls {
			call.from.ReachesAll(call.to, call.server)
		}
	}
	admit := func(name, rule string) {
		t.Helper()
		c.putPolicy(name, `"select": {"namespace": "team-a"}, "ingress": [{"from": [{"sameNamespace": true}]}, `+rule+`]`, c.clients()...)
	}

	t.Log("jobs off the cluster's bridge reach what no policy guards, and what is open to every job")
	c.putPolicy("elsewhere", `"select": {"namespace": "team-z"}, "ingress": [{"ports": ["1"]}]`, c.clients()...)
	allReach()
	c.n2.MustGangway("doctor", "--from", "team-b/fixed", "--to", c.n3.IPv4.String()+":8090")
	admit("anyone", `{"ports": ["80"]}`)
	allReach()
	admit("ranges", `{"from": [{"cidr": "10.46.0.0/16"}, {"cidr": "::/0"}]}`)
	allReach()

	t.Log("they are neither outside, nor at their client's address")
	admit("clients", fmt.Sprintf(`{"from": [{"outside": true}, {"cidr": "%s"}, {"cidr": "%s"}]}`, rig.LAN4, rig.LAN6))
	c.n1.ReachesAll(toNear, "near")
	c.n1.ReachesAll(toFar, "far")
	c.n3.ReachesAll(toOld, "old")
	stranger.ReachesAll(c.n2.Port(8090), "near")
	for _, call := range calls {
		call.from.Blocked(call.to...)
	}

	t.Log("whatever hop limit they choose")
	for _, hops := range []int{12, 35, 100, 128} {
		setHopLimit(own.Node, hops)
		own.Blocked(slices.Concat(toNear, toFar)...)
	}
	wantTunnelOnlyFrom(t, c.n2.Host, c.n3.Node, own.Node)

	t.Log("and though one client has not heard of the other")
	c.n1.StopAgent()
	n4 := c.server.Client(c.Host("n4"))
	n4.RunAgent()
	n4.Allocation("new", "team-a", "db", rig.Publish(8090, 80))
	n4.Allocation("open", "team-c", "web", rig.Publish(8091, 80))
	newcomer := n4.Container("newcomer")
	newcomer.MustAdd(offCluster, rig.Job("team-b", "own"))
	c.n1.ReachesAll(n4.Port(8090), "new")
	own.ReachesAll(n4.Port(8091), "open")
	own.Blocked(n4.Port(8090)...)
	n4.ReachesAll(toOld, "old")
	newcomer.Blocked(toOld...)
	mustBeWhole(t, n4.Host)

	t.Log("the saved table loads")
	n4.StopAgent()
	n4.WriteFile("/run/saved.nft", "delete table inet gangway_cluster\n"+n4.Run("nft-0.9.8", "list", "table", "inet", "gangway_cluster"))
	n4.Run("nft-0.9.8", "-f", "/run/saved.nft")
	own.ReachesAll(n4.Port(8091), "open")
	own.Blocked(n4.Port(8090)...)
}
