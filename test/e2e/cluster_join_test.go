//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestTwentyClientsJoinAtOnce(t *testing.T) {
	lan := rig.NewLAN(t)
	server := lan.Host("server").StartNomadServer()
	var clients []*rig.ClusterClient
	for i := range 20 {
		clients = append(clients, server.Client(lan.Host(fmt.Sprint("n", i))))
	}
	for _, n := range clients {
		n.StartAgent()
	}
	holders := map[netip.Prefix]string{}
	for _, n := range clients {
		n.AwaitPage("/readyz", "ok\n")
		if other, taken := holders[subnetOf(n)]; taken {
			t.Errorf("%s and %s both have %s", n.Name, other, subnetOf(n))
		}
		holders[subnetOf(n)] = n.Name
	}
}

// TestJobWipe has a short name, which is in the path of the job's socket.
func TestJobWipe(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		n := c.newClient("n1")
		n.install()
		n.start()
		c.nomad("namespace", "apply", "gangway")
		c.nomad("job", "run", "-detach", "-var", "agent="+rig.Path(t, "bin", "gangway-agent"),
			"-var", fmt.Sprintf(`flags=["--cni-bin-dir=%s", "--cni-conf-dir=%s"]`, n.binDir, n.confDir), rig.Path(t, "conflist-examples", "gangway.nomad.hcl"))
		if c.release == "1.6" {
			awaitOutput(t, n.Host, "a cluster needs 1.9.4 or later", "sh", "-c", "cat "+n.dir+"/data/alloc/*/alloc/logs/agent.stderr.0")
			return
		}
		awaitAgent(t, n)

		t.Log("a client whose data_dir is wiped is a new node to Nomad, and keeps its subnet")
		conflist := filepath.Join(n.confDir, "gangway-cluster.conflist")
		n.Reboot()
		n.Run("rm", "-r", filepath.Join(n.dir, "data"), conflist)
		n.start()
		awaitAgent(t, n)
		awaitOutput(t, n.Host, "10.46.0.0/24", "cat", conflist)
	})
}
