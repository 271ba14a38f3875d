//go:build e2e

package e2e

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestNomadDocker(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.newDockerClient("host"), c.Client("laptop")
		host.install("--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))
		host.start()
		pihole := servePihole(host.runDocker("pihole", "network {"+piholeNetwork+"}"))
		wantPiholeWorks(t, pihole, laptop)
	})
}
