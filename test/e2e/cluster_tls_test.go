//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// TestJobTLS is TestOneJob's opposite: mTLS, no ACLs, and the job's default cidrs.
func TestJobTLS(t *testing.T) {
	t.Parallel()
	program, err := exec.LookPath("nomad-1.11")
	kubeMust(t, err)
	c, certs := &nomadCluster{LAN: rig.NewLAN(t), t: t, release: "1.11", program: program}, t.TempDir()
	c.server = c.newAgent("server")
	c.server.Sh("cd %s; %[2]s tls ca create; %[2]s tls cert create -server; %[2]s tls cert create -client", certs, program)
	launch := func(a *nomadAgent, role, settings string) {
		a.configure(settings + fmt.Sprintf(`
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
	nomad := func(args ...string) []string {
		return slices.Concat([]string{
			"-i", "NOMAD_ADDR=https://127.0.0.1:4646", "NOMAD_CACERT=" + filepath.Join(certs, "nomad-agent-ca.pem"),
			"NOMAD_CLIENT_CERT=" + filepath.Join(certs, "global-client-nomad.pem"), "NOMAD_CLIENT_KEY=" + filepath.Join(certs, "global-client-nomad-key.pem"), program,
		}, args)
	}
	launch(c.server, "server", "server {\nenabled = true\nbootstrap_expect = 1\nraft_multiplier = 1\n}")
	awaitOutput(t, c.server.Host, "Successfully", "env", nomad("namespace", "apply", "gangway")...)
	n := c.newClient("n1")
	n.install()
	launch(n.nomadAgent, "client", fmt.Sprintf(`
		client {
			enabled           = true
			servers           = ["%s"]
			network_interface = %q
			cpu_total_compute = 4000
			cni_path          = %q
			cni_config_dir    = %q
		}
		plugin "raw_exec" {
			config { enabled = true }
		}`, c.server.IPv4, rig.Uplink, n.binDir, n.confDir))

	c.server.Run("env", nomad("job", "run", "-detach", "-var", "agent="+rig.Path(t, "bin", "gangway-agent"),
		"-var", fmt.Sprintf(`flags=["--cni-bin-dir=%s", "--cni-conf-dir=%s"]`, n.binDir, n.confDir), rig.Path(t, "conflist-examples", "gangway.nomad.hcl"))...)
	awaitOutput(t, n.Host, "10.46.0.0/24", "cat", filepath.Join(n.confDir, "gangway-cluster.conflist"))
	c.server.Run("env", nomad("var", "put", "-namespace", "gangway", "gangway/policy/site", `json={"policies": [{"name": "tenants", `+tenantsAndOutside+`}]}`)...)
	awaitOutput(t, n.Host, "tenants", "cat", "/var/lib/cni/gangway/cluster/member.json")
}
