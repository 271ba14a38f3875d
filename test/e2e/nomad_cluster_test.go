//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// nomadPatience bounds each wait for Nomad, on a loaded machine.
const nomadPatience = 2 * time.Minute

// eachNomad runs test on a new cluster of each release of Nomad.
func eachNomad(t *testing.T, test func(*testing.T, *nomadCluster)) {
	t.Parallel()
	for _, release := range []string{"1.6", "1.11"} {
		t.Run(release, func(t *testing.T) {
			t.Parallel()
			test(t, newNomadCluster(t, release))
		})
	}
}

// A nomadCluster is a LAN with one Nomad server on it. Its internet answers on port 443.
type nomadCluster struct {
	*rig.LAN
	t       *testing.T
	release string
	program string
	server  *nomadAgent
}

func newNomadCluster(t *testing.T, release string) *nomadCluster {
	t.Helper()
	program, err := exec.LookPath("nomad-" + release)
	if err != nil {
		t.Fatalf("%v; make e2e fetches it", err)
	}
	c := &nomadCluster{LAN: rig.NewLAN(t), t: t, release: release, program: program}
	c.Internet.Serve(443)
	c.server = c.newAgent("server")
	c.server.configure(rig.NomadServerRole)
	c.server.launch()
	return c
}

// A nomadAgent is a host that runs a server or a client.
type nomadAgent struct {
	*rig.Host
	cluster *nomadCluster
	// dir holds the agent's configuration, data and log, and outlives a reboot.
	dir string
	// inCgroups starts a command line, on a host that has cgroups of its own.
	inCgroups []string
	process   *rig.Process
	ended     chan struct{}
}

func (c *nomadCluster) newAgent(name string) *nomadAgent {
	c.t.Helper()
	a := &nomadAgent{cluster: c, dir: c.t.TempDir()}
	a.Host = c.Host(name)
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("%s logged:\n%s", name, strings.Join(a.logged("[ERROR]", "[WARN]", "==> Error"), ""))
		}
	})
	return a
}

// logged returns the lines since the agent's latest start that hold any of texts.
func (a *nomadAgent) logged(texts ...string) []string {
	log, _ := os.ReadFile(filepath.Join(a.dir, "log")) // absent until the agent starts
	return rig.Snapshot(slices.Collect(strings.Lines(string(log)))).Matching(texts...)
}

// configure writes the agent's configuration.
func (a *nomadAgent) configure(role string) {
	var drivers []string
	if a.inCgroups != nil {
		drivers = []string{"exec", "docker"}
	}
	a.WriteFile(filepath.Join(a.dir, "agent.hcl"), a.NomadSettings(a.dir, drivers...))
	a.WriteFile(filepath.Join(a.dir, "role.hcl"), role)
}

func (a *nomadAgent) launch() {
	a.cluster.t.Helper()
	// Nomad 1.11 would take the machine's cgroups, covered but still listed among
	// the host's mounts, for usable. A user namespace cannot drop them, and with
	// cgroup v2 need not.
	if a.inCgroups == nil && a.Try("grep", "-q", " /sys/fs/cgroup .* tmpfs ", "/proc/self/mountinfo").ExitCode == 0 {
		a.Sh("umount /sys; umount --lazy /sys; mount -t sysfs sysfs /sys")
	}
	process, ended := a.daemon("log", a.cluster.program, "agent", "-config", a.dir), make(chan struct{})
	a.process, a.ended = process, ended
	go func() {
		process.Wait()
		close(ended)
	}()
}

// daemon starts a program with none of the caller's settings, and with its
// output in a file of the agent's folder.
func (a *nomadAgent) daemon(log string, argv ...string) *rig.Process {
	a.cluster.t.Helper()
	line := slices.Concat(a.inCgroups, []string{"sh", "-c", `exec "$@" >"$0" 2>&1`, filepath.Join(a.dir, log)}, argv)
	cmd := exec.Command(line[0], line[1:]...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=/run", "HOME=/run"}
	return a.Start(cmd)
}

// get decodes an answer of the agent's HTTP API.
func (a *nomadAgent) get(path string, into any) error {
	select {
	case <-a.ended:
		a.cluster.t.Fatalf("the agent on %s has ended: %v", a.Name, a.process.Wait())
	default:
	}
	client := http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = a.Do(func() (err error) {
				conn, err = new(net.Dialer).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
	}}
	response, err := client.Get("http://127.0.0.1:4646/v1/" + path)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("GET %s: %s", path, response.Status)
	}
	return json.NewDecoder(response.Body).Decode(into)
}

// nomad runs Nomad's command line on the server, and returns its stdout. None
// of the caller's NOMAD_ variables apply.
func (c *nomadCluster) nomad(args ...string) string {
	c.t.Helper()
	return c.server.Run("env", append([]string{"-i", c.program}, args...)...)
}

// A nomadClient is a host for workloads, with FORWARD at DROP.
type nomadClient struct {
	*nomadAgent
	// binDir is cni_path and confDir is cni_config_dir. Left empty, they are Nomad's defaults.
	binDir, confDir string
	// settings are further lines of the client block, read by start.
	settings string
}

// newClient makes a client's host, with no plugins and no agent yet.
func (c *nomadCluster) newClient(name string) *nomadClient {
	c.t.Helper()
	n := &nomadClient{nomadAgent: c.newAgent(name), binDir: c.t.TempDir(), confDir: c.t.TempDir()}
	n.DropForward()
	n.HideInEtc("resolv.conf") // which raw_exec tasks read, and doctor with them
	n.WriteFile("/etc/resolv.conf", fmt.Sprintln("nameserver", c.Internet.IPv4))
	return n
}

// install runs gangway install for the client's folders.
func (n *nomadClient) install(flags ...string) {
	n.cluster.t.Helper()
	n.MustGangway(append([]string{"install", "--no-watcher", "--dir", n.binDir, "--conf-dir", n.confDir}, flags...)...)
}

// addReference installs reference plugins. The client reads their versions
// when it starts.
func (n *nomadClient) addReference(plugins ...string) {
	n.cluster.t.Helper()
	for _, plugin := range plugins {
		n.Run("install", filepath.Join(rig.ReferenceDir(n.cluster.t), plugin), n.binDir)
	}
}

// role returns the client's own settings.
func (n *nomadClient) role() string {
	settings, noCgroups := n.settings, ""
	if n.binDir != "" {
		settings += fmt.Sprintf("\ncni_path = %q\ncni_config_dir = %q", n.binDir, n.confDir)
	}
	if n.cluster.release == "1.6" {
		noCgroups = "no_cgroups = true"
	}
	return fmt.Sprintf(`
		log_level = "trace"
		client {
			enabled           = true
			servers           = ["%s"]
			network_interface = %q
			cpu_total_compute = 4000
			%s
		}
		plugin "raw_exec" {
			config {
				enabled = true
				%s
			}
		}
	`, n.cluster.server.IPv4, rig.Uplink, settings, noCgroups)
}

// start starts the agent and waits until it can take jobs.
func (n *nomadClient) start() {
	c := n.cluster
	c.t.Helper()
	n.configure(n.role())
	// A client that finds no leader waits many seconds before it tries again.
	rig.Eventually(c.t, nomadPatience, func() error { return c.server.get("nodes", new(any)) })
	n.launch()
	rig.Eventually(c.t, nomadPatience, func() error {
		node, err := n.node()
		if err == nil && node.Status != "ready" {
			err = fmt.Errorf("%s is %s", n.Name, node.Status)
		}
		return err
	})
}

type nomadNode struct {
	Status     string
	Attributes map[string]string
}

// node returns what the server knows of the client, once the client is up.
func (n *nomadClient) node() (node nomadNode, err error) {
	var self struct {
		Stats struct{ Client map[string]string }
	}
	if err := n.get("agent/self", &self); err != nil {
		return node, err
	}
	err = n.cluster.server.get("node/"+self.Stats.Client["node_id"], &node)
	return node, err
}

// stop ends the agent. Its tasks run on.
func (n *nomadClient) stop() {
	n.process.Signal(os.Interrupt)
	n.process.Wait()
}

// reboot ends the host without warning, and starts it and the agent again.
func (n *nomadClient) reboot() {
	n.cluster.t.Helper()
	n.Reboot()
	n.DropForward()
	// Nomad kills whatever has the process ID of a task it cannot get back. The
	// setting belongs to the host's PID namespace.
	n.Sh("echo 20000 >/proc/sys/kernel/ns_last_pid")
	n.start()
}
