//go:build e2e

package e2e

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"path"
	"strings"

	"github.com/gangway-cni/gangway/test/rig"
)

// A nomadAlloc is a running allocation. Its node is the network namespace that
// its task is in, which is not always the one that Nomad last set up.
type nomadAlloc struct {
	*rig.Node
	client *nomadClient
	id     string
	pid    string
	// ports holds the host's side of each port, by label.
	ports map[string]int
}

// run submits a job of one idle task to the client, or updates it, and waits
// until it runs. network is the inside of the group's network block. Give the
// task something to answer with through Serve.
func (n *nomadClient) run(job, network string) *nomadAlloc {
	n.cluster.t.Helper()
	file := "/run/" + job + ".nomad.hcl"
	n.cluster.server.WriteFile(file, fmt.Sprintf(`
		job %q {
			constraint {
				attribute = "${node.unique.name}"
				value     = %q
			}
			group "main" {
				update { max_parallel = 0 }
				restart { delay = "0s" }
				reschedule {
					attempts  = 0
					unlimited = false
				}
				network {
					%s
				}
				task "idle" {
					driver = "raw_exec"
					logs { disabled = true }
					config {
						command = "/bin/sh"
						args    = ["-c", "echo $$ >/run/$NOMAD_ALLOC_ID.pid; exec sleep 3600"]
					}
				}
			}
		}`, job, n.Name, network))
	n.cluster.nomad("job", "run", "-detach", file)
	return n.await(job)
}

type nomadAllocStatus struct {
	ID, ClientStatus, DesiredStatus string
	JobVersion                      int
	NetworkStatus                   struct{ Address string }
	AllocatedResources              struct {
		Shared struct {
			Ports []struct {
				Label string
				Value int
			}
		}
	}
	TaskStates map[string]struct {
		Events []struct{ DisplayMessage string }
	}
}

// running waits until the job's latest version runs, and returns its allocation.
// A job outside the default namespace is called "namespace/name".
func (c *nomadCluster) running(job string) (alloc nomadAllocStatus) {
	c.t.Helper()
	namespace, name := path.Split(job)
	name, query := url.PathEscape(name), "?namespace="+path.Clean(cmp.Or(namespace, "default"))
	rig.Eventually(c.t, nomadPatience, func() error {
		var latest struct{ Version int }
		var allocs []nomadAllocStatus
		if err := c.server.get("job/"+name+query, &latest); err != nil {
			return err
		}
		if err := c.server.get("job/"+name+"/allocations"+query, &allocs); err != nil {
			return err
		}
		for _, a := range allocs {
			if a.JobVersion != latest.Version || a.DesiredStatus != "run" {
				continue
			}
			switch a.ClientStatus {
			case "failed":
				c.t.Fatalf("job %s failed: %v", job, a.TaskStates)
			case "running":
				return c.server.get("allocation/"+a.ID+query, &alloc)
			}
		}
		return fmt.Errorf("job %s is not running: %+v", job, allocs)
	})
	return alloc
}

// await waits until the task of a job from run has a process on the client.
func (n *nomadClient) await(job string) *nomadAlloc {
	t := n.cluster.t
	t.Helper()
	a := &nomadAlloc{client: n, ports: map[string]int{}}
	var status nomadAllocStatus
	rig.Eventually(t, nomadPatience, func() error {
		status = n.cluster.running(job)
		return n.Do(func() error {
			text, err := os.ReadFile("/run/" + status.ID + ".pid")
			if a.pid = strings.TrimSpace(string(text)); a.pid == "" {
				return fmt.Errorf("job %s has no process: %w", job, err)
			}
			return nil
		})
	})
	a.id = status.ID
	for _, port := range status.AllocatedResources.Shared.Ports {
		a.ports[port.Label] = port.Value
	}
	a.Node = n.Enter(job, "/proc/"+a.pid+"/ns/net")
	// What Nomad reports may lag what the task has.
	rig.Eventually(t, nomadPatience, func() (err error) {
		a.IPv4, err = netip.ParseAddr(n.cluster.running(job).NetworkStatus.Address)
		if has := a.Snapshot().Matching("addr "); err == nil && len(has.Matching(" "+a.IPv4.String()+"/")) == 0 {
			err = fmt.Errorf("job %s is said to have %s, and has %q", job, a.IPv4, has)
		}
		return err
	})
	return a
}

// restored waits until a client that was restarted has taken the allocation
// back, which is after any CHECK, and ends the test unless its task ran on.
func (a *nomadAlloc) restored() {
	c := a.client.cluster
	c.t.Helper()
	// Nomad's API does not tell when the network hook has run.
	rig.Eventually(c.t, nomadPatience, func() error {
		if len(rig.Snapshot(a.client.logged("finished pre-run hooks")).Matching(a.id)) == 0 {
			return fmt.Errorf("job %s is not restored", a.Name)
		}
		return nil
	})
	if failures := a.client.logged("prerun failed"); len(failures) > 0 {
		c.t.Fatalf("job %s was not restored: %s", a.Name, failures)
	}
	if now := a.client.await(a.Name); now.id != a.id || now.pid != a.pid || now.IPv4 != a.IPv4 {
		c.t.Fatalf("job %s was allocation %s, process %s at %s, and is now %s, %s at %s", a.Name, a.id, a.pid, a.IPv4, now.id, now.pid, now.IPv4)
	}
}

// update gives the job another network block, and returns the allocation that
// replaces a once Nomad has sent both its ADD and a's DEL, in either order.
func (a *nomadAlloc) update(network string) *nomadAlloc {
	t := a.client.cluster.t
	t.Helper()
	a.Release() // or its servers, which are the test's, would outlive the task
	next := a.client.run(a.Name, network)
	if next.id == a.id {
		t.Fatalf("the update kept allocation %s", a.id)
	}
	a.awaitDEL()
	return next
}

// awaitDEL waits until libcni has dropped its copy of the result, which it does
// when DEL has succeeded. Until then the host is changing under any Snapshot.
func (a *nomadAlloc) awaitDEL() {
	t := a.client.cluster.t
	t.Helper()
	rig.Eventually(t, nomadPatience, func() error {
		if strings.Contains(a.client.Run("ls", rig.StateDir+"/results"), a.id) {
			return fmt.Errorf("allocation %s of job %s has had no DEL that succeeded", a.id, a.Name)
		}
		return nil
	})
}

// stop stops the job, and waits until the client holds no trace of the
// allocation: nothing with its ID or its address, and no veth but the uplink.
// It is for a client's last job.
func (a *nomadAlloc) stop() {
	c := a.client.cluster
	c.t.Helper()
	traces := func() rig.Snapshot {
		address := a.IPv4.String()
		return a.client.Snapshot().Matching(a.id, address+" ", address+",", address+"/", "type veth").Without("link " + rig.Uplink + " ")
	}
	if len(traces()) == 0 {
		c.t.Fatalf("job %s has left no trace while it runs", a.Name)
	}
	c.nomad("job", "stop", "-detach", a.Name)
	a.awaitDEL()
	if left := traces(); len(left) > 0 {
		c.t.Errorf("job %s left behind:\n%s", a.Name, left)
	}
}
