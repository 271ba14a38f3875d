//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// lookUpInC prints the IPv4 addresses of a name, as the C library finds them. Given a
// file too, it makes that, and first repeats the lookup until the file is gone.
const lookUpInC = `
#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>
int main(int argc, char **argv) {
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *a;
	if (argc > 2) creat(argv[2], 0644);
	do {
		int err = getaddrinfo(argv[1], NULL, &hints, &a);
		if (err) return puts(gai_strerror(err)), 1;
	} while (argc > 2 && !usleep(20000) && !access(argv[2], F_OK));
	for (; a; a = a->ai_next)
		if (a->ai_family == AF_INET) puts(inet_ntoa(((struct sockaddr_in *)a->ai_addr)->sin_addr));
}`

const namesServerJob = `job "postgres" {
	namespace = "team-a"
	constraint {
		attribute = "${node.unique.name}"
		value     = "n3"
	}
	group "main" {
		update { min_healthy_time = "0s" }
		network {
			mode = "cni/cluster"
			port "sql" { to = %d }
		}
		service {
			name     = "db"
			provider = "nomad"
			port     = "sql"
		}
		service {
			name     = "portless"
			provider = "nomad"
		}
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

const namesClientJob = `job "app" {
	namespace = "team-a"
	constraint {
		attribute = "${node.unique.name}"
		value     = "n1"
	}
	group "main" {
		network { mode = "bridge" }
		task "docker" {
			driver = "docker"
			logs { disabled = true }
			config { image = "busybox:1" }
		}
		task "exec" {
			driver = "exec"
			logs { disabled = true }
			config {
				command = "/bin/busybox"
				args    = ["sleep", "3600"]
			}
		}
	}
}`

// findsNames has Docker and exec tasks look up a service of another client's, with glibc and with musl.
func (c *jobCluster) findsNames(t *testing.T) {
	t.Helper()
	t.Log("tasks find a service by name")
	defer c.n1.ServeDNS("127.0.0.53:53", netip.MustParseAddr(localAnswer))() // as systemd-resolved
	c.n1.submit(fmt.Sprintf(namesServerJob, 5432))
	c.n1.submit(namesClientJob)
	app, db := c.running("team-a/app").ID, c.enter("team-a/postgres", c.n3)
	shared := filepath.Join(c.n1.dir, "data", "alloc", app, "alloc")
	c.n1.WriteFile("/run/lookup.c", lookUpInC)
	c.n1.Sh("export TMPDIR=/run; gcc -static -o %[1]s/glibc /run/lookup.c 2>&1; musl-gcc -static -o %[1]s/musl /run/lookup.c", shared)
	finds := func(task, libc, name string, want any) {
		t.Helper()
		rig.Eventually(t, nomadPatience, func() error {
			out := c.server.Try("env", "-i", c.program, "alloc", "exec", "-namespace", "team-a", "-i=false", "-task", task, app, "/alloc/"+libc, name)
			if strings.TrimSpace(out.Stdout) != fmt.Sprint(want) {
				return fmt.Errorf("in the %s task, %s does not find %s at %v: %v", task, libc, name, want, out)
			}
			return nil
		})
	}
	for _, task := range []string{"docker", "exec"} {
		for _, libc := range []string{"glibc", "musl"} {
			finds(task, libc, dbName, db.IPv4)
			finds(task, libc, "db", db.IPv4)
			finds(task, libc, "example.test", localAnswer)
		}
	}
	finds("docker", "musl", "portless", db.IPv4)

	t.Log("an update of the agent fails no lookup")
	var repeating []*rig.Process
	for _, libc := range []string{"glibc", "musl"} {
		repeating = append(repeating, c.server.Start(exec.Command("sh", "-c", `exec "$@" >>/run/repeated 2>&1`, "sh", "env", "-i", c.program,
			"alloc", "exec", "-namespace", "team-a", "-i=false", "-task", "docker", app, "/alloc/"+libc, "db", "/alloc/"+libc+".repeats")))
		awaitOutput(t, c.n1.Host, libc+".repeats", "ls", shared)
	}
	c.updateAgents()
	c.n1.Sh("rm %s/*.repeats", shared)
	for _, p := range repeating {
		p.Wait()
	}
	if got := c.server.ReadFile("/run/repeated"); got != strings.Repeat(fmt.Sprintln(db.IPv4), len(repeating)) {
		t.Errorf("the lookups across an update ended with:\n%s", got)
	}

	t.Log("the name follows a deployment")
	old := c.running("team-a/postgres").ID
	db.Release()
	c.n1.submit(fmt.Sprintf(namesServerJob, 5433))
	rig.Eventually(t, nomadPatience, func() error {
		if c.running("team-a/postgres").ID == old {
			return fmt.Errorf("allocation %s still runs", old)
		}
		return nil
	})
	db = c.enter("team-a/postgres", c.n3)
	finds("docker", "musl", "db", db.IPv4)
	db.Release()
	for _, job := range []string{"app", "postgres"} {
		c.nomad("job", "stop", "-namespace", "team-a", "-detach", job)
	}
}

// updateAgents has Nomad replace each allocation of the job gangway, and waits for the new ones.
func (c *jobCluster) updateAgents() {
	c.t.Helper()
	c.server.WriteFile("/run/next.json", strings.Replace(c.admin("job", "inspect", "-namespace", "gangway", "gangway"), "--dns=true", "--dns=1", 1))
	c.admin("job", "run", "-detach", "-json", "/run/next.json")
	for _, n := range c.clients() {
		awaitOutput(c.t, n.Host, "2", "sh", "-c", "grep -l version= "+n.dir+"/data/alloc/*/alloc/logs/agent.stderr.0 | wc -l")
		awaitAgent(c.t, n)
	}
}
