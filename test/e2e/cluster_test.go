//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// An agentCluster is a real Nomad server, and three clients that run only the agent. n3 is on another LAN.
type agentCluster struct {
	*rig.LAN
	t          *testing.T
	server     *rig.NomadServer
	n1, n2, n3 *rig.ClusterClient
}

func newAgentCluster(t *testing.T, flags ...string) *agentCluster {
	t.Helper()
	c := &agentCluster{LAN: rig.NewLAN(t), t: t}
	c.server = c.Host("server").StartNomadServer()
	c.n1, c.n2, c.n3 = c.server.Client(c.Host("n1")), c.server.Client(c.Host("n2")), c.server.Client(c.RemoteHost("n3"))
	t.Cleanup(func() {
		for _, n := range c.clients() {
			if t.Failed() {
				t.Logf("the agent on %s logged:\n%s", n.Name, n.AgentLog())
			}
		}
	})
	for _, n := range c.clients() {
		n.SetSysctl("ipv4/conf/all/rp_filter", "1")
		n.StartAgent(flags...)
	}
	for _, n := range c.clients() {
		n.AwaitPage("/readyz", "ok\n")
	}
	return c
}

func (c *agentCluster) clients() []*rig.ClusterClient { return []*rig.ClusterClient{c.n1, c.n2, c.n3} }

// putPolicy writes the Variable site with one policy, and waits until some clients enforce it.
func (c *agentCluster) putPolicy(name, rest string, clients ...*rig.ClusterClient) {
	c.t.Helper()
	c.server.PutPolicy("site", fmt.Sprintf(`{"policies": [{"name": %q, %s}]}`, name, rest))
	for _, n := range clients {
		awaitOutput(c.t, n.Host, name, "nft", "list", "table", "inet", "gangway_policy")
	}
}

// awaitOutput waits until a command prints text.
func awaitOutput(t *testing.T, h *rig.Host, text, program string, args ...string) {
	t.Helper()
	rig.Eventually(t, time.Minute, func() error {
		if out := h.Try(program, args...); !strings.Contains(out.Stdout, text) {
			return fmt.Errorf("%s: %s %v lacks %q: %v", h.Name, program, args, text, out)
		}
		return nil
	})
}

// reachesAsItself checks that a server sees a client's own address at each of targets.
func reachesAsItself(t *testing.T, client *rig.Node, targets []rig.Target, server string) {
	t.Helper()
	for _, target := range targets {
		if seen := client.Reaches(target, server); seen != client.IPv4 && seen != client.IPv6 {
			t.Errorf("%s at %v sees %s as %s", server, target, client.Name, seen)
		}
	}
}

func mustBeWhole(t *testing.T, h *rig.Host) {
	t.Helper()
	if out := h.MustGangway("repair", "--json"); strings.Contains(out, `"message"`) {
		t.Errorf("%s was left to be mended: %s", h.Name, out)
	}
}

const tenantsAndOutside = `"select": {"namespace": "team-*"}, "ingress": [{"from": [{"sameNamespace": true}, {"outside": true}]}]`

func TestClusterIsOneNetwork(t *testing.T) {
	t.Parallel()
	c := newAgentCluster(t)
	watcher := c.n2.Start(exec.Command(rig.Gangway(t), "repair", "--watch"))
	stranger := c.Client("stranger")
	c.Internet.Serve(443)
	web, rival := c.n1.Allocation("web", "team-a", "web"), c.n1.Allocation("rival", "team-b", "web")
	db, far := c.n2.Allocation("db", "team-a", "db", rig.Publish(8080, 80)), c.n3.Allocation("far", "team-a", "db", rig.Publish(8080, 80), rig.Arg("NOMAD_GROUP_NAME", "primary"))
	ways := map[string][]rig.Target{"db": append(db.Port(80), c.n2.Port(8080)...), "far": append(far.Port(80), c.n3.Port(8080)...)}

	t.Log("allocations see each other's addresses, and only clients reach those")
	for name, targets := range ways {
		reachesAsItself(t, web.Node, targets, name)
		rival.ReachesAll(targets, name)
		reachesAsItself(t, c.n1.Node, targets, name)
	}
	web.ReachesAll(c.Internet.Port(443), "internet")
	stranger.Sh("ip route add 10.46.0.0/16 via %s; ip route add fd00:46::/48 via %s", c.n2.IPv4, c.n2.IPv6)
	reachesAsItself(t, stranger, c.n2.Port(8080), "db")
	stranger.Blocked(db.Port(80)...)
	c.n2.Serve(4000)
	for _, target := range c.n2.Port(4000) {
		if seen := web.Reaches(target, "n2"); seen != c.n1.IPv4 && seen != c.n1.IPv6 {
			t.Errorf("a service of another client's own sees a job as %s, want its client", seen)
		}
	}

	t.Log("an audited Variable changes no verdict")
	drops := c.n2.Drops("--audit")
	c.server.PutPolicy("site", `{"policies": [{"name": "trial", "audit": true, `+tenantsAndOutside+`}]}`)
	rig.Eventually(t, time.Minute, func() error {
		rival.Reaches(rig.TCP(db.IPv4, 80), "db")
		if lines := drops.Lines(); len(lines) == 1 {
			return fmt.Errorf("drops has shown only %q", lines)
		}
		return nil
	})
	drops.Await("would refuse team-b/web", "-> team-a/db", "ingress under trial")
	rival.ReachesAll(ways["db"], "db")
	web.ReachesAll(ways["db"], "db")
	if shown := strings.Join(drops.Lines(), "\n"); strings.Contains(shown, "refuse team-a/web") {
		t.Errorf("audit reports a caller that the policy allows:\n%s", shown)
	}

	t.Log("a policy holds across clients, and other clients are outside")
	c.putPolicy("tenants", tenantsAndOutside, c.clients()...)
	for name, targets := range ways {
		web.ReachesAll(targets, name)
		c.n1.ReachesAll(targets, name)
		rival.Blocked(targets...)
	}
	stranger.ReachesAll(c.n2.Port(8080), "db")
	rig.Eventually(t, time.Minute, func() error {
		want := fmt.Sprintf("refused team-b/web (%s) -> team-a/db (%s) port 80/tcp: ingress under tenants", rival.IPv4, db.IPv4)
		if !strings.Contains(c.n2.AgentLog(), want) {
			return fmt.Errorf("the agent on n2 has not logged %q", want)
		}
		return nil
	})

	t.Log("status and the metrics say what is in force")
	const source = "variable:gangway/policy/site:json"
	for _, want := range []string{"the nomad-agent runs", "cluster: 1 attached", "tenants, from " + source, "4 of 4 subnets answer"} {
		awaitOutput(t, c.n2.Host, want, rig.Gangway(t), "status")
	}
	c.n2.AwaitPage("/metrics", `gangway_policy_in_force{policy="tenants",source="`+source+`"} 1`)

	t.Log("ls and doctor name the workloads on other clients")
	if out := c.n1.MustGangway("ls", "--address", far.IPv4.String()); !regexp.MustCompile(`team-a/db +primary +far .* n3`).MatchString(out) {
		t.Errorf("ls lacks the allocation on n3:\n%s", out)
	}
	for _, ask := range []struct {
		on             *rig.ClusterClient
		from, to, want string
		status         int
	}{
		{c.n3, "team-a/web", "team-a/db/primary:80", "job team-a/web (container web, network cluster) on client n1", 0},
		{c.n3, "team-b/web", "team-a/db/primary:80", `no policy allows it into group "primary" of job team-a/db`, 1},
		{c.n1, "team-a/web", c.n3.IPv4.String() + ":8080", `it goes on to group "primary" of job team-a/db (container far, network cluster) on client n3`, 0},
	} {
		if out := ask.on.Gangway("doctor", "--from", ask.from, "--to", ask.to); out.ExitCode != ask.status || !strings.Contains(out.Stdout, ask.want) {
			t.Errorf("doctor from %s to %s, want %q: %v", ask.from, ask.to, ask.want, out)
		}
	}
	if out := c.n3.Gangway("doctor"); out.ExitCode != 0 {
		t.Errorf("doctor: %v", out)
	}

	t.Log("a new allocation's first connection succeeds")
	for i := range 3 {
		fresh := c.n2.Allocation(fmt.Sprint("fresh", i), "team-a", "cache", rig.Publish(8100+i, 80))
		if _, err := web.Ask(rig.TCP(c.n2.IPv4, 8100+i), 20*time.Second); err != nil {
			t.Errorf("the first connection to a new port: %v", err)
		}
		if _, err := c.n3.Allocation(fmt.Sprint("caller", i), "team-a", "cache").Ask(rig.TCP(fresh.IPv4, 80), 20*time.Second); err != nil {
			t.Errorf("the first connection of a new allocation: %v", err)
		}
		fresh.MustDel(c.n2.Conflist())
	}

	t.Log("a client that has not heard of a port does not lend its address to its jobs")
	c.n1.StopAgent()
	c.n2.Allocation("late", "team-a", "db", rig.Publish(8081, 80))
	c.n3.Allocation("later", "team-a", "db", rig.Publish(8081, 80))
	c.n1.ReachesAll(c.n2.Port(8081), "late")
	c.n1.ReachesAll(c.n3.Port(8081), "later")
	rival.Blocked(append(c.n2.Port(8081), c.n3.Port(8081)...)...)
	n4 := c.server.Client(c.Host("n4"))
	n4.RunAgent()
	newcomer := n4.Allocation("newcomer", "team-a", "db", rig.Publish(8081, 80))
	c.n1.ReachesAll(n4.Port(8081), "newcomer")
	rival.Blocked(n4.Port(8081)...)
	c.n1.Allocation("unpublished", "team-a", "db", rig.Publish(8081, 80))
	n4.ReachesAll(c.n1.Port(8081), "unpublished")
	newcomer.Blocked(c.n1.Port(8081)...)
	web.ReachesAll(ways["db"], "db")
	unheard := c.n1.Allocation("unheard", "team-b", "web")
	unheard.ReachesAll(rival.Port(80), "rival")
	unheard.Blocked(append(ways["db"], ways["far"]...)...)
	c.n1.RunAgent()
	reachesAsItself(t, web.Node, c.n2.Port(8081), "late")

	t.Log("a freed address is kept from other jobs")
	freed := rig.Arg("IP", db.IPv4.String())
	db.MustDel(c.n2.Conflist())
	if _, err := c.n2.Container("thief").Add(c.n2.Conflist(), rig.Job("team-b", "web"), freed); err == nil || !strings.Contains(err.Error(), "another workload's") {
		t.Errorf("another job's ADD for a freed address: %v", err)
	}
	c.n2.Allocation("db2", "team-a", "db", freed, rig.Publish(8080, 80))
	web.ReachesAll(c.n2.Port(8080), "db2")

	t.Log("an egress rule sees the server's own port")
	c.putPolicy("callers", `"select": {"namespace": "team-b"}, "egress": [{"to": [{"namespace": "team-a", "job": "db"}], "ports": ["80/tcp"]}]`, c.clients()...)
	rival.Reaches(rig.TCP(c.n3.IPv4, 8080), "far")
	rival.Blocked(rig.UDP(c.n3.IPv4, 8080), rig.TCP(c.n2.IPv4, 4000))

	t.Log("a flush is mended, and ADD, DEL and the agent leave nothing else to mend")
	c.n1.Run("nft", "flush", "ruleset")
	awaitOutput(t, c.n1.Host, "8081", "nft", "list", "table", "inet", "gangway_cluster")
	rival.Reaches(rig.TCP(c.n3.IPv4, 8080), "far")
	for _, n := range []*rig.ClusterClient{c.n2, c.n3} {
		mustBeWhole(t, n.Host)
		if strings.Contains(n.AgentLog(), "mended") {
			t.Errorf("the agent on %s took a change for damage", n.Name)
		}
	}
	if out := watcher.Kill(); strings.Contains(out.Stdout+out.Stderr, "gangway_") {
		t.Errorf("the watcher took the agent's work for damage: %v", out)
	}
	saved := c.n2.Run("nft-0.9.8", "list", "table", "inet", "gangway_cluster")
	stranger.WriteFile("/run/saved.nft", saved)
	stranger.Run("nft-0.9.8", "-f", "/run/saved.nft")

	c.server.MustSend(http.MethodDelete, "var/gangway/policy/site?namespace=gangway", nil)
	rival.Reaches(rig.UDP(c.n3.IPv4, 8080), "far")
}

func TestClusterTakesBridgeJobs(t *testing.T) {
	t.Parallel()
	c := newAgentCluster(t)
	builtIn := rig.Chain("0.4.0", "nomad", `{"type": "loopback"}`,
		`{"type": "bridge", "bridge": "nomad", "forceAddress": true, "ipMasq": true, "isGateway": true,
			"ipam": {"type": "host-local", "dataDir": "/var/run/cni", "ranges": [[{"subnet": "172.26.64.0/20"}]], "routes": [{"dst": "0.0.0.0/0"}]}}`,
		`{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"}`,
		`{"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}`)
	attach := func(n *rig.ClusterClient, name, namespace string, options ...rig.Option) *rig.Container {
		container := n.Container(name)
		container.Serve(80)
		container.MustAdd(builtIn, append(options, rig.Job(namespace, name))...)
		return container
	}
	for _, n := range c.clients() {
		n.MustGangway("install", "--no-watcher", "--drop-in", "--dir", "/run/bin")
		n.CNIPath = []string{"/run/bin"}
	}
	old := attach(c.n1, "old", "team-a", rig.Publish(8000, 80))
	for _, n := range c.clients() {
		n.RunAgent("--bridge", "--cni-bin-dir=/run/bin")
	}
	web, native := attach(c.n1, "web", "team-a"), c.n1.Allocation("native", "team-a", "web")
	db, rival := attach(c.n3, "db", "team-a", rig.Publish(8080, 80)), attach(c.n2, "rival", "team-b")
	if !netip.MustParsePrefix("10.46.0.0/16").Contains(web.IPv4) || web.IPv4 == native.IPv4 {
		t.Fatalf("a bridge job has %s, beside a cluster job with %s", web.IPv4, native.IPv4)
	}
	ways := append(db.Port(80), c.n3.Port(8080)...)
	for _, client := range []*rig.Container{web, native, rival} {
		reachesAsItself(t, client.Node, ways, "db")
	}
	c.Internet.Serve(443)
	web.ReachesAll(c.Internet.Port(443), "internet")
	stranger := c.Client("stranger")
	stranger.Sh("ip route add 10.46.0.0/16 via %s", c.n2.IPv4)
	stranger.Blocked(rig.TCP(rival.IPv4, 80))

	t.Log("a job from before runs on")
	stranger.Reaches(rig.TCP(c.n1.IPv4, 8000), "old")
	db.Reaches(rig.TCP(c.n1.IPv4, 8000), "old")
	old.Reaches(rig.TCP(c.n3.IPv4, 8080), "db")
	old.Reaches(rig.TCP(web.IPv4, 80), "web")
	old.MustCheck(builtIn, rig.Publish(8000, 80))

	c.putPolicy("bridged", `"select": {"network": "nomad"}, "ingress": [{"from": [{"sameNamespace": true}]}]`, c.clients()...)
	web.ReachesAll(ways, "db")
	rival.Blocked(ways...)
	db.MustCheck(builtIn, rig.Publish(8080, 80))
	db.MustDel(builtIn)
	mustBeWhole(t, c.n3.Host)

	c.keepsOtherJobsOut(t, old, attach(c.n2, "fixed", "team-b", rig.Arg("IP", "172.26.64.50")))

	t.Log("a client that has another bridge plugin says so")
	const warning = "/run/bin/bridge is not gangway"
	if strings.Contains(c.n2.AgentLog(), warning) {
		t.Errorf("n2 has the drop-in, and says %q", warning)
	}
	c.n2.Run("install", rig.ReferenceDir(t)+"/bridge", "/run/bin")
	awaitLog(t, c.n2, warning)
}
