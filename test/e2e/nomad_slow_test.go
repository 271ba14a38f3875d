//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// runSlowToStop runs a job with a static port, whose task takes 8 seconds to stop.
func (n *nomadClient) runSlowToStop(group string) *nomadAlloc {
	n.cluster.t.Helper()
	n.cluster.server.WriteFile("/run/slow.nomad.hcl", fmt.Sprintf(`
		job "slow" {
			group %q {
				update { max_parallel = 0 }
				reschedule {
					attempts  = 0
					unlimited = false
				}
				network {
					mode = "cni/mynet"
					port "http" { static = 80 }
				}
				task "slow" {
					driver       = "raw_exec"
					kill_timeout = "20s"
					logs { disabled = true }
					config {
						command = "/bin/sh"
						args    = ["-c", "trap 'exec sleep 8' INT TERM; echo $$ >/run/$NOMAD_ALLOC_ID.pid; while :; do sleep 1; done"]
					}
				}
			}
		}`, group))
	n.cluster.nomad("job", "run", "-detach", "/run/slow.nomad.hcl")
	return n.await("slow")
}

// Nomad does not wait for the old allocation here, since it is not the new one's predecessor.
func TestNomadStaticPortWaitsForATaskThatIsStopping(t *testing.T) {
	t.Parallel()
	c := newNomadCluster(t, "1.11")
	host, laptop := c.mynetClient("host"), c.Client("laptop")
	host.start()
	wantServed := func(a *nomadAlloc) {
		t.Helper()
		a.Serve(80)
		laptop.Reaches(rig.TCP(host.IPv4, 80), "slow")
		a.Release() // or its servers, which are the test's, would outlive the task
	}
	wantServed(host.runSlowToStop("main"))

	t.Log("the group is renamed")
	wantServed(host.runSlowToStop("renamed"))

	t.Log("the job is purged and run again, and gets the conflist as it was edited meanwhile")
	conflist := host.confDir + "/nomad.conflist"
	host.WriteFile(conflist, strings.Replace(host.ReadFile(conflist), `"ipam": {`, `"ipam": {"rangeStart": "172.22.0.100", `, 1))
	c.nomad("job", "stop", "-purge", "-detach", "slow")
	again := host.runSlowToStop("renamed")
	wantServed(again)
	if again.IPv4.String() != "172.22.0.100" {
		t.Errorf("the job has %s, want the first address of the edited range", again.IPv4)
	}
}
