//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// subnetOf returns the IPv4 subnet in a client's conflist.
func subnetOf(n *rig.ClusterClient) netip.Prefix {
	return netip.MustParsePrefix(regexp.MustCompile(`"subnet": "(.*?)"`).FindStringSubmatch(n.Conflist())[1])
}

func awaitLog(t *testing.T, n *rig.ClusterClient, text string) {
	t.Helper()
	awaitOutput(t, n.Host, text, "cat", "/run/agent.log")
}

func TestClusterKeepsItsPolicy(t *testing.T) {
	t.Parallel()
	c := newAgentCluster(t)
	web, rival := c.n1.Allocation("web", "team-a", "web"), c.n1.Allocation("rival", "team-b", "web")
	c.putPolicy("tenants", tenantsAndOutside, c.clients()...)
	keptApart := func(n *rig.ClusterClient, server *rig.Container, port int) {
		t.Helper()
		ways := append(server.Port(80), n.Port(port)...)
		reachesAsItself(t, web.Node, ways, server.Name)
		rival.Blocked(ways...)
	}
	db := c.n2.Allocation("db", "team-a", "db", rig.Publish(8080, 80))
	keptApart(c.n2, db, 8080)

	t.Log("an invalid Variable stops no job and opens nothing, even on a client that joins meanwhile")
	rig.Eventually(t, nomadPatience, func() error {
		return c.server.Send(http.MethodGet, "var/gangway/policy-valid/site?namespace=gangway", nil, nil)
	})
	c.server.PutPolicy("site", `{"policies": [{"name": "typo", "selct": {}}]}`)
	n4 := c.server.Client(c.Host("n4"))
	n4.RunAgent()
	for _, n := range append(c.clients(), n4) {
		awaitLog(t, n, "gangway/policy/site:json:1:")
	}
	keptApart(n4, n4.Allocation("new", "team-a", "db", rig.Publish(8080, 80)), 8080)

	t.Log("a client's own files apply beside the Variables, and a typo in one holds up no change")
	c.n3.WritePolicy("own.json", `{"policies": [{"name": "tenants", "select": {"namespace": "team-a"}, "ingress": [{"from": [{"namespace": "team-b"}], "ports": ["81"]}]}]}`)
	far := c.n3.Allocation("far", "team-a", "db", rig.Publish(8080, 80))
	far.Serve(81)
	rival.ReachesAll(far.Port(81), "far")
	keptApart(c.n3, far, 8080)
	c.n3.WritePolicy("own.json", "{")
	c.putPolicy("mended", tenantsAndOutside, c.clients()...)
	rival.ReachesAll(far.Port(81), "far")

	t.Log("an agent that loses its rights does not take the policy for deleted")
	c.server.MustSend(http.MethodPost, "acl/policy/gangway", map[string]string{
		"Name": "gangway", "Rules": `namespace "gangway" { variables { path "other" { capabilities = ["read", "list"] } } }`,
	})
	c.server.PutPolicy("site", `{"policies": [{"name": "later", `+tenantsAndOutside+`}]}`)
	c.n2.AwaitPage("/metrics", "gangway_agent_api_connected 0")
	keptApart(c.n2, db, 8080)
	c.server.GrantRights()
	awaitOutput(t, c.n2.Host, "later", "nft", "list", "table", "inet", "gangway_policy")

	t.Log("an agent that was killed between a job's rules and its flows ends those when it is back")
	c.n2.StopAgent()
	const element = `nft %s element inet gangway_policy $(nft list sets inet | grep -o 'namespace4_team_a[^ ]*') { %s }`
	c.n2.Sh(element, "add", rival.IPv4)
	stale := rival.Dial(rig.TCP(db.IPv4, 80))
	if _, err := stale.Ask(nomadPatience); err != nil {
		t.Fatal(err)
	}
	c.n2.Sh(element, "delete", rival.IPv4)
	c.n2.RunAgent()
	if _, err := stale.Ask(time.Second); err == nil {
		t.Error("the connection goes on")
	}

	t.Log("with the agent stopped, the repair of a flush keeps the tunnel to the clients")
	c.n2.StopAgent()
	c.n2.Run("nft", "flush", "ruleset")
	c.n2.MustGangway("repair")
	keptApart(c.n2, db, 8080)
	wantTunnelOnlyFrom(t, c.n2.Host, c.n3.Node, c.Client("stranger"), rival.Node, db.Node)

	t.Log("the loss of the stored cluster opens nothing")
	before := subnetOf(c.n2)
	c.n2.Run("rm", "-r", "/var/lib/cni/gangway/cluster")
	c.n2.Gangway("repair")
	rival.Blocked(db.Port(80)...)
	if _, err := c.n2.Container("early").Add(c.n2.Conflist(), rig.Job("team-a", "db")); err == nil {
		t.Error("a client that has lost the cluster's policies starts a job")
	}
	c.n2.RunAgent()
	keptApart(c.n2, db, 8080)

	t.Log("with the servers gone, a client reboots, and its ADD comes before its agent")
	c.server.Process.Kill()
	c.n2.Reboot()
	db = c.n2.Allocation("db", "team-a", "db", rig.Publish(8080, 80))
	c.n2.Allocation("neighbour", "team-b", "web").Blocked(db.Port(80)...)
	c.n2.RunAgent()
	keptApart(c.n2, db, 8080)
	c.server.Resume()
	keptApart(c.n2, c.n2.Allocation("after", "team-a", "db", rig.Publish(8081, 80)), 8081)
	if now := subnetOf(c.n2); now != before {
		t.Errorf("the subnet was %s, and is %s", before, now)
	}
}

func TestClusterGivesEachClientItsOwnSubnet(t *testing.T) {
	t.Parallel()
	c := newAgentCluster(t)
	web, db := c.n1.Allocation("web", "team-a", "web"), c.n2.Allocation("db", "team-a", "db", rig.Publish(8080, 80))
	web.ReachesAll(db.Port(80), "db")

	t.Log("a copy of a client's disk gets a subnet of its own, though the original's agent is away")
	c.n2.StopAgent()
	disk := t.TempDir()
	c.n2.Sh("cp -a %s/. %s", rig.StateDir, disk)
	twin := c.server.Client(c.Host("twin", rig.StateIn(disk)))
	if _, err := twin.Container("early").Add(twin.Conflist()); err == nil || !strings.Contains(err.Error(), "copy of another's disk") {
		t.Errorf("an ADD on the copy, before its agent: %v", err)
	}
	twin.RunAgent("--node=n2")
	c.n2.RunAgent()
	copied := twin.Allocation("copied", "team-a", "db")
	web.ReachesAll(copied.Port(80), "copied")
	web.ReachesAll(append(db.Port(80), c.n2.Port(8080)...), "db")

	t.Log("the tunnel tells two clients of one name apart")
	far := c.n3.Allocation("far", "team-a", "web")
	far.ReachesAll(copied.Port(80), "copied")
	far.ReachesAll(db.Port(80), "db")
	far.MustDel(c.n3.Conflist())
	if entries := c.n3.Run("bridge", "fdb", "show", "dev", "gw.tunnel"); strings.Count(entries, " dst ") != 3 {
		t.Errorf("n3's tunnel has not one entry for each other client:\n%s", entries)
	}

	t.Log("a client that changes its address is followed")
	moved := netip.MustParseAddr("192.0.2.200")
	c.n2.Sh("ip addr del %s/24 dev eth0; ip addr add %s/24 dev eth0; ip route replace default via 192.0.2.1", c.n2.IPv4, moved)
	c.n2.IPv4 = moved
	awaitOutput(t, c.n1.Host, "via "+moved.String(), "ip", "route")
	reachesAsItself(t, web.Node, db.Port(80), "db")
	reachesAsItself(t, web.Node, c.n2.Port(8080), "db")

	t.Log("new cidrs take nothing from jobs that run")
	conflist := c.n1.Conflist()
	for cidrs, warning := range map[string]string{
		"192.0.0.0/16": "the range 192.0.0.0/16 overlaps 192.0.2.0/24",
		"10.46.0.0/16": "are not those that cidrs gives it",
	} {
		c.n1.RunAgent("--cidrs=" + cidrs)
		awaitLog(t, c.n1, warning)
		web.ReachesAll(db.Port(80), "db")
		if now := c.n1.Conflist(); strings.Contains(now, "192.0.0.0/16") || strings.Count(now, `"subnet"`) != 2 {
			t.Errorf("with %s, the conflist went from\n%s\nto\n%s", cidrs, conflist, now)
		}
	}

	t.Log("clients that join at once get different subnets, until the range is full")
	var joiners []*rig.ClusterClient
	for i := range 5 {
		joiners = append(joiners, c.server.Client(c.Host(fmt.Sprint("j", i))))
	}
	const small = "--cidrs=10.47.0.0/22"
	for _, n := range joiners[:4] {
		n.StartAgent(small)
	}
	holders := map[netip.Prefix]string{}
	for _, n := range append(joiners[:4:4], twin, c.n1, c.n2, c.n3) {
		n.AwaitPage("/readyz", "ok\n")
		if other, taken := holders[subnetOf(n)]; taken {
			t.Errorf("%s and %s both have %s", n.Name, other, subnetOf(n))
		}
		holders[subnetOf(n)] = n.Name
	}
	last := joiners[4]
	last.StartAgent("--cidrs=192.0.0.0/16")
	last.AwaitPage("/readyz", "the range 192.0.0.0/16 overlaps 192.0.2.0/24, which this client has on eth0")
	last.StartAgent("--cidrs=203.0.0.0/16")
	last.AwaitPage("/readyz", "the range 203.0.0.0/16 holds "+c.n3.IPv4.String()+", the address of client n3")
	last.Sh(`ip link add vpn up type veth peer far; ip link set far up
		ip route add 10.48.0.0/20 dev vpn; ip route add fd00:48:0:7::/64 dev vpn table 52
		ip route add 10.0.0.0/8 dev vpn; ip route add blackhole 10.47.0.0/22`) // these two are no clash
	last.StartAgent("--cidrs=10.48.0.0/16")
	last.AwaitPage("/readyz", "the range 10.48.0.0/16 overlaps 10.48.0.0/20, which this client has on vpn")
	last.StartAgent("--cidrs=fd00:48::/48")
	last.AwaitPage("/readyz", "the range fd00:48::/48 overlaps fd00:48:0:7::/64, which this client has on vpn")
	last.StartAgent(small)
	last.AwaitPage("/readyz", "the range 10.47.0.0/22 is full")

	t.Log("a subnet that is freed goes to the next client")
	joiners[0].StopAgent()
	if out := c.n1.Start(c.n1.AgentCommand("free", "j0")).Wait(); out.ExitCode != 0 || !strings.Contains(out.Stdout, subnetOf(joiners[0]).String()) {
		t.Errorf("free: %v", out)
	}
	last.AwaitPage("/readyz", "ok\n")
	joiners[0].StartAgent(small)
	joiners[0].AwaitPage("/readyz", "is full")
	awaitOutput(t, joiners[0].Host, "lost its subnet", "cat", "/run/agent.log")
	if _, err := joiners[0].Container("stale").Add(joiners[0].Conflist()); err == nil {
		t.Errorf("j0 starts a job in %s, which %s has", subnetOf(joiners[0]), last.Name)
	}

	t.Log("it can all be removed")
	c.n3.StopAgent()
	c.n3.MustGangway("uninstall")
	if left := c.n3.Snapshot().Matching("gangway", "gw.", "10.46."); len(left) > 0 {
		t.Errorf("uninstall left:\n%s", left)
	}
}

// wantTunnelOnlyFrom counts the packets for host's tunnel that get past gangway's rules.
func wantTunnelOnlyFrom(t *testing.T, host *rig.Host, client *rig.Node, others ...*rig.Node) {
	t.Helper()
	const header = "\x08\x00\x00\x00\x00gw\x00"
	host.Run("nft", `add table inet seen { chain in { type filter hook input priority 50;
		udp dport 4789 @th,128,8 1 counter comment "client"; udp dport 4789 @th,128,8 3 counter comment "other"; }; }`)
	send := func(from *rig.Node, mark string) {
		for _, addr := range host.Addrs() {
			_, _ = from.Dial(rig.UDP(addr, 4789)).Write([]byte(header + mark)) // one that is dropped may fail at once
		}
	}
	for _, other := range others {
		send(other, "\x03")
	}
	send(client, "\x01")
	awaitOutput(t, host, `packets 2 bytes 94 comment "client"`, "nft", "list", "table", "inet", "seen")
	if seen := host.Run("nft", "list", "table", "inet", "seen"); !strings.Contains(seen, `packets 0 bytes 0 comment "other"`) {
		t.Errorf("a machine that is no client reaches the tunnel:\n%s", seen)
	}
}
