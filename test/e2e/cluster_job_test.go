//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// A jobCluster is a Nomad server with ACLs, and three clients that run the job gangway.
// n1 has the drivers docker and exec, and n3 is on another LAN.
type jobCluster struct {
	*nomadCluster
	n1     *dockerClient
	n2, n3 *nomadClient
	root   string
}

// testersRights are those of a request with no token. The job gangway has its own, and gets none of these.
const testersRights = `
	namespace "*" { policy = "write" }
	node { policy = "write" }
	agent { policy = "read" }`

// newJobCluster runs the manual's commands. The test's name must be short, since it is in the path of the job's socket.
func newJobCluster(t *testing.T, variables ...string) *jobCluster {
	t.Helper()
	program, err := exec.LookPath("nomad-1.11")
	kubeMust(t, err)
	c := &jobCluster{nomadCluster: &nomadCluster{LAN: rig.NewLAN(t), t: t, release: "1.11", program: program}}
	c.server = c.newAgent("server")
	c.server.configure(rig.NomadServerRole + rig.NomadACL)
	c.server.launch()
	c.n1, c.n2 = c.newDockerClient("n1"), c.newClient("n2")
	c.n3 = &nomadClient{nomadAgent: &nomadAgent{Host: c.RemoteHost("n3"), cluster: c.nomadCluster, dir: t.TempDir()}, binDir: t.TempDir(), confDir: t.TempDir()}
	c.n3.DropForward()
	c.n3.HideInEtc("resolv.conf")
	c.n3.WriteFile("/etc/resolv.conf", fmt.Sprintln("nameserver", c.Internet.IPv4))

	var token struct{ SecretID string }
	rig.Eventually(t, nomadPatience, func() error {
		return json.Unmarshal([]byte(c.server.Try("env", "-i", program, "acl", "bootstrap", "-json").Stdout), &token)
	})
	c.root = token.SecretID
	c.server.WriteFile("/run/testers.hcl", testersRights)
	c.admin("acl", "policy", "apply", "anonymous", "/run/testers.hcl")
	for _, namespace := range []string{"gangway", "team-a", "team-b"} {
		c.admin("namespace", "apply", namespace)
	}
	for _, n := range c.clients() {
		n.WriteFile(filepath.Join(n.dir, "acl.hcl"), rig.NomadACL)
		n.settings += fmt.Sprintf("\nmeta {\nbin = %q\nconf = %q\n}", n.binDir, n.confDir)
		n.install("--drop-in")
		n.start()
		t.Cleanup(func() {
			if t.Failed() {
				t.Logf("the agent on %s logged:\n%s", n.Name, n.Try("sh", "-c", "cat "+n.dir+"/data/alloc/*/alloc/logs/agent.stderr.0").Stdout)
			}
		})
	}
	c.admin("acl", "policy", "apply", "-namespace", "gangway", "-job", "gangway", "gangway", rig.Path(t, "conflist-examples", "gangway.acl.hcl"))
	run := []string{"job", "run", "-detach"}
	for _, variable := range append(variables, "agent="+rig.Path(t, "bin", "gangway-agent"), `flags=["--cni-bin-dir=$${meta.bin}", "--cni-conf-dir=$${meta.conf}"]`) {
		run = append(run, "-var", variable)
	}
	c.admin(append(run, rig.Path(t, "conflist-examples", "gangway.nomad.hcl"))...)
	for _, n := range c.clients() {
		awaitAgent(c.t, n)
	}
	return c
}

func (c *jobCluster) clients() []*nomadClient { return []*nomadClient{c.n1.nomadClient, c.n2, c.n3} }

// admin is nomad with the management token.
func (c *jobCluster) admin(args ...string) string {
	c.t.Helper()
	return c.server.Run("env", append([]string{"-i", "NOMAD_TOKEN=" + c.root, c.program}, args...)...)
}

func awaitAgent(t *testing.T, n *nomadClient) {
	t.Helper()
	awaitOutput(t, n.Host, "gangway_agent_ready 1", "curl", "-s", "--noproxy", "*", "http://127.0.0.1:9642/metrics")
}

// submit runs or updates a job, "namespace/name", of one idle task, on one of some clients.
// Its port 80 is published as port.
func (c *jobCluster) submit(job, clients, driver, mode string, port int) {
	c.t.Helper()
	namespace, name := path.Split(job)
	config := map[string]string{
		"docker":   `image = "busybox:1"`,
		"exec":     "command = \"/bin/busybox\"\nargs = [\"sleep\", \"3600\"]",
		"raw_exec": "command = \"sleep\"\nargs = [\"3600\"]",
	}
	c.server.WriteFile("/run/job.nomad.hcl", fmt.Sprintf(`
		job %q {
			namespace = %q
			constraint {
				attribute = "${node.unique.name}"
				regexp    = %q
			}
			group "main" {
				update { min_healthy_time = "0s" }
				migrate { min_healthy_time = "0s" }
				restart { delay = "1s" }
				network {
					mode = %q
					port "http" {
						static = %d
						to     = 80
					}
				}
				task "main" {
					driver = %q
					logs { disabled = true }
					config {
						%s
					}
				}
			}
		}`, name, strings.TrimSuffix(namespace, "/"), clients, mode, port, driver, config[driver]))
	c.nomad("job", "run", "-detach", "/run/job.nomad.hcl")
}

// enter waits until a job runs on a client, and returns its network namespace, which serves port 80.
func (c *jobCluster) enter(job string, n *nomadClient) *rig.Node {
	c.t.Helper()
	var listed struct {
		Attachments []struct {
			ContainerID, Netns string
			Addresses          []netip.Prefix
		}
	}
	var node *rig.Node
	rig.Eventually(c.t, nomadPatience, func() error {
		id := c.running(job).ID
		kubeMust(c.t, json.Unmarshal([]byte(n.MustGangway("ls", "--json")), &listed))
		for _, a := range listed.Attachments {
			if a.ContainerID == id {
				node = n.Enter(job, a.Netns)
				node.IPv4, node.IPv6 = a.Addresses[0].Addr(), a.Addresses[1].Addr()
				return nil
			}
		}
		return fmt.Errorf("job %s does not run on %s", job, n.Name)
	})
	node.Serve(80)
	return node
}

func TestOneJob(t *testing.T) {
	t.Parallel()
	c := newJobCluster(t, `cidrs=["10.46.0.0/16", "fd00:46::/48"]`, "bridge=true")
	c.submit("team-a/web", "n1", "docker", "bridge", 8000)
	c.submit("team-b/web", "n1", "exec", "cni/cluster", 8001)
	c.submit("team-a/db", "n3", "raw_exec", "cni/cluster", 8080)
	web, rival, db := c.enter("team-a/web", c.n1.nomadClient), c.enter("team-b/web", c.n1.nomadClient), c.enter("team-a/db", c.n3)
	reachesAsItself(t, rival, append(db.Port(80), c.n3.Port(8080)...), "team-a/db")
	reachesAsItself(t, db, append(web.Port(80), c.n1.Port(8000)...), "team-a/web")

	c.server.WriteFile("/run/site.json", `{"policies": [{"name": "tenants", `+tenantsAndOutside+`}]}`)
	c.admin("var", "put", "-namespace", "gangway", "gangway/policy/site", "json=@/run/site.json")
	for _, n := range c.clients() {
		awaitOutput(t, n.Host, "tenants", "nft", "list", "table", "inet", "gangway_policy")
	}
	keptApart := func(server *rig.Node, client *nomadClient, port int) {
		t.Helper()
		ways := append(server.Port(80), client.Port(port)...)
		reachesAsItself(t, web, ways, "team-a/db")
		rival.Blocked(ways...)
	}
	keptApart(db, c.n3, 8080)
	c.findsNames(t)

	t.Log("a rolling update")
	db.Release()
	c.admin("node", "eligibility", "-disable", c.nodeID(c.n2))
	c.submit("team-a/db", "n[23]", "raw_exec", "cni/cluster", 8082)
	db = c.enter("team-a/db", c.n3)
	keptApart(db, c.n3, 8082)

	t.Log("a drain")
	db.Release()
	c.admin("node", "eligibility", "-enable", c.nodeID(c.n2))
	c.admin("node", "drain", "-enable", "-yes", "-detach", c.nodeID(c.n3))
	db = c.enter("team-a/db", c.n2)
	keptApart(db, c.n2, 8082)

	t.Log("a bridge job comes back to the cluster after dockerd restarts")
	web.Release()
	c.n1.restartDocker()
	resumed := c.n1.awaitDocker("team-a/web").Node
	resumed.IPv6, web = web.IPv6, resumed
	keptApart(db, c.n2, 8082)

	t.Log("a client that is cut off from the server reboots")
	id := c.running("team-a/db").ID
	c.server.Run("iptables", "-I", "INPUT", "-s", c.n2.IPv4.String(), "-j", "DROP")
	keptApart(db, c.n2, 8082)
	c.n2.Reboot()
	c.n2.DropForward()
	c.n2.Sh("echo 20000 >/proc/sys/kernel/ns_last_pid") // Nomad kills whatever has a lost task's process ID
	c.n2.launch()
	awaitOutput(t, c.n2.Host, "alive", rig.Gangway(t), "ls", "--port", "8082")
	awaitOutput(t, c.n2.Host, "10.46.", "ip", "route", "show", "proto", "103")
	again := c.n2.Enter("team-a/db", "/run/netns/"+id)
	again.IPv4, again.IPv6 = db.IPv4, db.IPv6
	again.Serve(80)
	keptApart(again, c.n2, 8082)
}

func (c *jobCluster) nodeID(n *nomadClient) string {
	c.t.Helper()
	var self struct {
		Stats struct{ Client map[string]string }
	}
	kubeMust(c.t, n.get("agent/self", &self))
	return self.Stats.Client["node_id"]
}
