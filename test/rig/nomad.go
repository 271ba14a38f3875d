package rig

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// ClusterCIDRs are the ranges that a ClusterClient's agent is given.
const ClusterCIDRs = "10.46.0.0/16,fd00:46::/48"

// NomadServerRole and NomadACL are settings to go with NomadSettings.
const (
	NomadServerRole = `
		server {
			enabled          = true
			bootstrap_expect = 1
			raft_multiplier  = 1
			heartbeat_grace  = "10m" # a client that restarts or is cut off keeps its allocations
		}
	`
	NomadACL = "acl { enabled = true }\n"
)

// NomadSettings returns those of any agent on the host, whose data goes below dir. Left to
// itself, Nomad would look for updates, Consul, Vault and the metadata services of clouds.
func (h *Host) NomadSettings(dir string, moreDrivers ...string) string {
	return fmt.Sprintf(`
		data_dir             = %q
		disable_update_check = true
		advertise {
			http = "%[2]s"
			rpc  = "%[2]s"
			serf = "%[2]s"
		}
		consul {
			auto_advertise   = false
			server_auto_join = false
			client_auto_join = false
		}
		client {
			options {
				"fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
				"driver.allowlist"     = %[3]q
			}
		}
	`, filepath.Join(dir, "data"), h.IPv4, strings.Join(append(moreDrivers, "raw_exec"), ","))
}

// A NomadServer is a Nomad server with ACLs, and the namespace gangway. It has no clients.
type NomadServer struct {
	*Host
	// Token has the rights of conflist-examples/gangway.acl.hcl.
	Token string
	// Process is the server's.
	Process *Process

	dir, root string
	client    http.Client
}

// StartNomadServer runs nomad-1.11 on the host, and waits until it can store Variables.
func (h *Host) StartNomadServer() *NomadServer {
	h.t.Helper()
	id := make([]byte, 16)
	_, _ = rand.Read(id)
	s := &NomadServer{Host: h, dir: h.t.TempDir(), root: fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])}
	h.WriteFile(filepath.Join(s.dir, "server.hcl"), h.NomadSettings(s.dir)+NomadServerRole+NomadACL+"limits { http_max_conns_per_client = 0 }")
	transport := h.Transport()
	h.own(closerFunc(transport.CloseIdleConnections))
	s.client = http.Client{Transport: transport, Timeout: time.Minute}
	s.launch()
	Eventually(h.t, 2*time.Minute, func() error {
		return s.Send(http.MethodPost, "acl/bootstrap", map[string]string{"BootstrapSecret": s.root}, nil)
	})
	s.MustSend(http.MethodPost, "namespace/gangway", map[string]string{"Name": "gangway"})
	s.GrantRights()
	var token struct{ SecretID string }
	must(h.t, s.Send(http.MethodPost, "acl/token", map[string]any{"Type": "client", "Policies": []string{"gangway"}}, &token))
	s.Token = token.SecretID
	Eventually(h.t, 2*time.Minute, func() error { // its keyring comes a little after its leader
		return s.Send(http.MethodPut, "var/ready?namespace=gangway", map[string]any{"Items": map[string]string{"ready": "yes"}}, nil)
	})
	return s
}

// Transport returns one whose connections start on the node.
func (n *Node) Transport() *http.Transport {
	return &http.Transport{DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = n.Do(func() (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}}
}

func (s *NomadServer) launch() {
	s.t.Helper()
	program, err := exec.LookPath("nomad-1.11")
	if err != nil {
		s.t.Fatalf("%v; make e2e fetches it", err)
	}
	cmd := exec.Command("sh", "-c", `exec "$@" >>"$0" 2>&1`, filepath.Join(s.dir, "log"), program, "agent", "-config", filepath.Join(s.dir, "server.hcl"))
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=/run", "HOME=/run"}
	s.Process = s.Start(cmd)
}

// Resume starts a server whose Process has ended, and waits until it answers.
func (s *NomadServer) Resume() {
	s.t.Helper()
	s.launch()
	Eventually(s.t, 2*time.Minute, func() error { return s.Send(http.MethodGet, "var/ready?namespace=gangway", nil, nil) })
}

// Address is the server's NOMAD_ADDR.
func (s *NomadServer) Address() string { return fmt.Sprintf("http://%s:4646", s.IPv4) }

// GrantRights writes the ACL policy that Token has.
func (s *NomadServer) GrantRights() {
	s.t.Helper()
	s.MustSend(http.MethodPost, "acl/policy/gangway", map[string]string{"Name": "gangway", "Rules": Example(s.t, "gangway.acl.hcl")})
}

// Send makes one request under /v1/ as an administrator. body and into may be nil.
func (s *NomadServer) Send(method, path string, body, into any) error {
	var data []byte
	if body != nil {
		data, _ = json.Marshal(body) // the server says what is wrong with it
	}
	request, err := http.NewRequest(method, s.Address()+"/v1/"+path, bytes.NewReader(data))
	if err != nil {
		return err
	}
	if path != "acl/bootstrap" {
		request.Header.Set("X-Nomad-Token", s.root)
	}
	response, err := s.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	switch {
	case err == nil && response.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, answer)
	case err == nil && into != nil:
		return json.Unmarshal(answer, into)
	}
	return err
}

// MustSend is Send that ends the test on an error.
func (s *NomadServer) MustSend(method, path string, body any) {
	s.t.Helper()
	must(s.t, s.Send(method, path, body, nil))
}

// PutPolicy writes the Variable gangway/policy/<name>, whose one item is a policy file.
func (s *NomadServer) PutPolicy(name, text string) {
	s.t.Helper()
	s.MustSend(http.MethodPut, "var/gangway/policy/"+name+"?namespace=gangway", map[string]any{"Items": map[string]string{"json": text}})
}

// A ClusterClient is a host that runs gangway-agent nomad, and no Nomad. The test attaches its containers.
type ClusterClient struct {
	*Host
	// Agent is nil until StartAgent.
	Agent *Process

	server *NomadServer
}

// clusterConfDir outlives Reboot.
const clusterConfDir = StateDir + "/net.d"

// Client makes h a client of s, with no agent yet. Its containers' name server is the LAN's router.
func (s *NomadServer) Client(h *Host) *ClusterClient {
	h.t.Helper()
	c := &ClusterClient{Host: h, server: s}
	c.furnish()
	return c
}

func (c *ClusterClient) furnish() {
	c.t.Helper()
	c.DropForward()
	c.HideInEtc("resolv.conf")
	c.WriteFile("/etc/resolv.conf", fmt.Sprintln("nameserver", nth(LAN4, 1)))
}

// Reboot is the host's, and leaves it with no agent.
func (c *ClusterClient) Reboot() {
	c.t.Helper()
	c.Host.Reboot()
	c.Agent = nil
	c.furnish()
}

// AgentCommand returns gangway-agent nomad with the server's address and token. It logs to /run/agent.log.
func (c *ClusterClient) AgentCommand(args ...string) *exec.Cmd {
	c.t.Helper()
	cmd := exec.Command("sh", append([]string{"-c", `exec "$@" 2>>/run/agent.log`, "sh", Path(c.t, "bin", "gangway-agent"), "nomad"}, args...)...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "NOMAD_ADDR=" + c.server.Address(), "NOMAD_TOKEN=" + c.server.Token}
	return cmd
}

// StartAgent starts the agent, in place of any that runs.
func (c *ClusterClient) StartAgent(flags ...string) {
	c.t.Helper()
	c.StopAgent()
	c.Agent = c.Start(c.AgentCommand(append([]string{"--cni-bin-dir", Path(c.t, "bin"), "--cni-conf-dir", clusterConfDir}, withCIDRs(flags)...)...))
}

func withCIDRs(flags []string) []string {
	if strings.Contains(strings.Join(flags, " "), "--cidrs") {
		return flags
	}
	return append([]string{"--cidrs", ClusterCIDRs}, flags...)
}

// RunAgent is StartAgent, and waits until the agent is ready.
func (c *ClusterClient) RunAgent(flags ...string) {
	c.t.Helper()
	c.StartAgent(flags...)
	c.AwaitPage("/readyz", "ok\n")
}

// StopAgent ends the agent, if one runs.
func (c *ClusterClient) StopAgent() {
	if c.Agent != nil {
		c.Agent.Signal(syscall.SIGTERM)
		c.Agent.Wait()
	}
}

// AgentLog returns what the client's agents have logged in this boot.
func (c *ClusterClient) AgentLog() string { return c.Try("cat", "/run/agent.log").Stdout }

// AwaitPage waits until what the agent serves at path holds text.
func (c *ClusterClient) AwaitPage(path, text string) {
	c.t.Helper()
	client := http.Client{Transport: c.Transport(), Timeout: time.Minute}
	defer client.CloseIdleConnections()
	var page []byte
	err := retry(time.Minute, func() error {
		response, err := client.Get("http://127.0.0.1:9642" + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if page, _ = io.ReadAll(response.Body); !bytes.Contains(page, []byte(text)) {
			return fmt.Errorf("it lacks %q", text)
		}
		return nil
	})
	if err != nil {
		c.t.Fatalf("%s of %s: %v:\n%s\n%s", path, c.Name, err, page, c.AgentLog())
	}
}

// Conflist returns the one that the agent has written.
func (c *ClusterClient) Conflist() string {
	c.t.Helper()
	return c.ReadFile(clusterConfDir + "/gangway-cluster.conflist")
}

// Allocation attaches a container to the cluster's network, as Nomad would one of a job. It serves port 80.
func (c *ClusterClient) Allocation(name, namespace, job string, options ...Option) *Container {
	c.t.Helper()
	container := c.Container(name)
	container.Serve(80)
	container.MustAdd(c.Conflist(), append(options, Job(namespace, job))...)
	return container
}
