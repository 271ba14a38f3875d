//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestNomadPolicy(t *testing.T) {
	t.Parallel()
	c := newNomadCluster(t, "1.11")
	host := c.newDockerClient("host")
	host.install("--drop-in", "--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))
	host.WriteFile(rig.PolicyDir+"/jobs.json", rig.Recipe(t, "policy.md", `{"name": "tenants"`))
	host.start()
	c.nomad("namespace", "apply", "team-a")
	c.nomad("namespace", "apply", "team-b")
	network := func(mode, args string) string {
		return fmt.Sprintf("network {\nmode = %q\nport \"http\" { to = 80 }\n%s\n}", mode, args)
	}

	var targets []rig.Target
	for _, mode := range []string{"cni/mynet", "bridge"} {
		name := strings.TrimPrefix(mode, "cni/")
		db, web := host.runDocker("team-a/db-"+name, network(mode, "")), host.runDocker("team-a/web-"+name, network(mode, ""))
		db.Serve(80)
		targets = slices.Concat(rig.Targets(80, db.IPv4), rig.Targets(db.ports["http"], host.IPv4))
		web.ReachesAll(targets, db.Name)

		// It has the name of team-a's job, claims its namespace, and then takes its address.
		impostor := host.runDocker("team-b/web-"+name, network(mode, `cni { args = { NOMAD_NAMESPACE = "team-a" } }`))
		impostor.Serve(80)
		host.ReachesAll(rig.Targets(80, impostor.IPv4), impostor.Name)
		impostor.Blocked(targets...)
		impostor.Sh(`ip addr add %[1]s/32 dev eth0; ip route add %[2]s dev eth0 src %[1]s`, web.IPv4, db.IPv4)
		impostor.Blocked(targets...)
		web.ReachesAll(targets, db.Name)
	}
	if listed := host.MustGangway("ls"); strings.Count(listed, "tenants") != 6 || strings.Count(listed, "team-b/") != 2 {
		t.Errorf("want six jobs under the policy, two of them in team-b:\n%s", listed)
	}
}
