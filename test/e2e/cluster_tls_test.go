//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// TestJobTLS runs the manual's commands as they are written, under mTLS. The job gets no -var,
// and Nomad and gangway have their default folders. Short names keep the job's socket's path short.
func TestJobTLS(t *testing.T) {
	t.Parallel()
	for name, acl := range map[string]string{"acl": rig.NomadACL, "open": ""} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			runJobUnedited(t, acl)
		})
	}
}

const idleOnCluster = `job "web" {
	group "main" {
		network { mode = "cni/cluster" }
		task "main" {
			driver = "raw_exec"
			logs { disabled = true }
			config {
				command = "/bin/sleep"
				args    = ["3600"]
			}
		}
	}
}`

func runJobUnedited(t *testing.T, acl string) {
	program, err := exec.LookPath("nomad-1.11")
	kubeMust(t, err)
	c, certs := &nomadCluster{LAN: rig.NewLAN(t), t: t, release: "1.11", program: program}, t.TempDir()
	c.server = c.newAgent("server")
	c.server.Sh("cd %s; %[2]s tls ca create; %[2]s tls cert create -server; %[2]s tls cert create -client", certs, program)
	launch := func(a *nomadAgent, role, settings string) {
		a.configure(settings + acl + fmt.Sprintf(`
			tls {
				http                   = true
				rpc                    = true
				verify_server_hostname = true
				verify_https_client    = true
				ca_file                = "%[1]s/nomad-agent-ca.pem"
				cert_file              = "%[1]s/global-%[2]s-nomad.pem"
				key_file               = "%[1]s/global-%[2]s-nomad-key.pem"
			}`, certs, role))
		a.launch()
	}
	var root struct{ SecretID string }
	nomad := func(args ...string) []string {
		return slices.Concat([]string{
			"-i", "NOMAD_ADDR=https://127.0.0.1:4646", "NOMAD_TOKEN=" + root.SecretID, "NOMAD_CACERT=" + filepath.Join(certs, "nomad-agent-ca.pem"),
			"NOMAD_CLIENT_CERT=" + filepath.Join(certs, "global-client-nomad.pem"), "NOMAD_CLIENT_KEY=" + filepath.Join(certs, "global-client-nomad-key.pem"), program,
		}, args)
	}
	launch(c.server, "server", rig.NomadServerRole)
	if acl != "" {
		rig.Eventually(t, nomadPatience, func() error {
			return json.Unmarshal([]byte(c.server.Try("env", nomad("acl", "bootstrap", "-json")...).Stdout), &root)
		})
	}
	awaitOutput(t, c.server.Host, "Successfully", "env", nomad("namespace", "apply", "gangway")...)

	n := c.newClient("n1")
	n.binDir, n.confDir = "", ""
	n.Sh(`cd %q
		for dir in opt usr/local/bin; do
			mkdir -p own/$dir work/$dir
			mount -t overlay -o "lowerdir=/$dir,upperdir=$PWD/own/$dir,workdir=$PWD/work/$dir" overlay /$dir
		done`, n.dir)
	n.Sh("rm -rf /opt/cni; install %q %q /usr/local/bin; gangway install --no-watcher", rig.Gangway(t), rig.Path(t, "bin", "gangway-agent"))
	launch(n.nomadAgent, "client", n.role())

	if acl != "" {
		c.server.Run("env", nomad("acl", "policy", "apply", "-namespace", "gangway", "-job", "gangway", "gangway", rig.Path(t, "conflist-examples", "gangway.acl.hcl"))...)
	}
	c.server.Run("env", nomad("job", "run", "-detach", rig.Path(t, "conflist-examples", "gangway.nomad.hcl"))...)
	awaitAgent(t, n)
	c.server.Run("env", nomad("var", "put", "-namespace", "gangway", "gangway/policy/site", `json={"policies": [{"name": "tenants", "select": {}, "ingress": []}]}`)...)

	c.server.WriteFile("/run/web.nomad.hcl", idleOnCluster)
	c.server.Run("env", nomad("job", "run", "-detach", "/run/web.nomad.hcl")...)
	rig.Eventually(t, nomadPatience, func() error {
		listed := n.MustGangway("ls")
		if !strings.Contains(listed, "10.46.0.2") || !strings.Contains(listed, "tenants") {
			c.server.Run("env", nomad("job", "eval", "-detach", "web")...) // the servers may not have heard of the network yet
			return fmt.Errorf("the job is not on the cluster's network under its policy:\n%s", listed)
		}
		return nil
	})
}
