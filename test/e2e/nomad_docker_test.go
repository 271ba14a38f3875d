//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	fixedAddress = "172.22.0.53"
	fixedArgs    = `cni { args = { IP = "` + fixedAddress + `" } }`
	// nameAnswer is what the internet's name server says of every name.
	nameAnswer = "203.0.113.7"
)

// serveNames makes the internet a name server.
func (c *nomadCluster) serveNames() {
	var conn net.PacketConn
	c.Internet.MustDo(func() (err error) {
		conn, err = net.ListenPacket("udp4", ":53")
		return err
	})
	c.t.Cleanup(func() { conn.Close() })
	go func() {
		for {
			message := make([]byte, 512)
			size, from, err := conn.ReadFrom(message)
			if err != nil {
				return
			}
			// The question, marked as answered, and one A record that points back at its name.
			message[2], message[3], message[7] = 0x81, 0x80, 1
			message = append(message[:size], 0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4)
			_, _ = conn.WriteTo(append(message, net.ParseIP(nameAnswer).To4()...), from)
		}
	}()
}

// A piholeSite is a client that was set up by docs/nomad.md. It runs the
// example's job, and beside it one with mode = "bridge".
type piholeSite struct {
	t           *testing.T
	host        *dockerClient
	laptop      *rig.Node
	job         string
	pihole, web *nomadAlloc
}

func newPiholeSite(t *testing.T, c *nomadCluster) *piholeSite {
	s := &piholeSite{t: t, host: c.newDockerClient("host"), laptop: c.Client("laptop"), job: rig.Example(t, "pihole.nomad.hcl")}
	c.serveNames()
	s.host.docker("tag", "busybox:1", regexp.MustCompile(`pihole/pihole:[^"]+`).FindString(s.job))
	s.host.Run("sh", "-ec", `cd "$0"; PATH=$1:$PATH; `+strings.ReplaceAll(rig.Recipe(t, "nomad.md", "gangway install"), "sudo ", ""),
		rig.Path(t), filepath.Dir(rig.Gangway(t)))
	s.host.start()

	// Nomad waits 15 s before it restarts a task, and longer between updates.
	s.job = strings.Replace(s.job, "network {", "restart {\n delay = \"1s\"\n attempts = 20\n}\nupdate { max_parallel = 0 }\nnetwork {", 1)
	if c.release != "1.6" {
		s.job = strings.Replace(s.job, "# "+fixedArgs, fixedArgs, 1)
	}
	s.host.submit(s.job)
	s.web, s.pihole = s.host.runDocker("web", "network {"+bridgeNetwork+"}"), s.host.awaitDocker("pihole")
	s.serve()
	return s
}

func (s *piholeSite) serve() {
	s.pihole.Serve(80, 53)
	s.web.Serve(80)
}

// release lets go of the tasks' namespaces, so that they can end with their containers.
func (s *piholeSite) release() {
	s.pihole.Release()
	s.web.Release()
}

// awaitTasks waits until Nomad has started both tasks again, in the same allocations.
func (s *piholeSite) awaitTasks() {
	s.t.Helper()
	for _, alloc := range []**nomadAlloc{&s.pihole, &s.web} {
		before := *alloc
		if *alloc = s.host.awaitDocker(before.Name); (*alloc).id != before.id {
			s.t.Fatalf("job %s: allocation %s was replaced", before.Name, before.id)
		}
	}
	s.serve()
}

func (s *piholeSite) restartDocker(flags ...string) {
	s.t.Helper()
	s.release()
	s.host.restartDocker(flags...)
	s.awaitTasks()
}

// links describes what the tasks have of the network.
func (s *piholeSite) links() (text string) {
	for _, a := range []*nomadAlloc{s.pihole, s.web} {
		text += a.Sh("ip -brief -4 address; ip -brief link; ip route")
	}
	return regexp.MustCompile(`@if\d+ +`).ReplaceAllString(text, " ")
}

// wantWorking waits for both jobs to have links, and checks that their tasks were not restarted for that.
func (s *piholeSite) wantWorking(links string) {
	s.t.Helper()
	rig.Eventually(s.t, nomadPatience, func() error {
		if now := s.links(); now != links {
			return fmt.Errorf("the tasks have\n%swant\n%s", now, links)
		}
		return nil
	})
	wantBridgeModeWorks(s.web, 8080, s.laptop)
	wantBridgeModeWorks(s.pihole, 80, s.laptop)
	wantBridgeModeWorks(s.pihole, 53, s.laptop)
	if out := s.host.docker("exec", "pihole-"+s.pihole.id, "/bin/nslookup", "-type=a", "example.test"); !strings.Contains(out, nameAnswer) {
		s.t.Errorf("the task's lookup gave: %s", out)
	}
	for _, a := range []*nomadAlloc{s.pihole, s.web} {
		if pid := s.host.taskProcess(s.host.cluster.running(a.Name)); pid != a.pid {
			s.t.Errorf("job %s was process %s, and is now %q", a.Name, a.pid, pid)
		}
	}
}

func TestNomadDockerPihole(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		s := newPiholeSite(t, c)
		host, links, checks := s.host, s.links(), c.release != "1.6"
		if checks && s.pihole.IPv4.String() != fixedAddress {
			t.Errorf("the job has %s, want %s", s.pihole.IPv4, fixedAddress)
		}
		host.Sh("iptables -S FORWARD | grep -e '-P FORWARD DROP'")
		s.wantWorking(links)
		host.Diagnose().Want("note", "reboot", "repair --watch")

		t.Log("dockerd restarts, doctor says so, and repair mends it")
		s.restartDocker()
		s.laptop.Blocked(rig.TCP(host.IPv4, 80), rig.TCP(host.IPv4, 8080))
		host.Mend(host.Diagnose().Want("fault", "docker", s.pihole.id[:8], s.web.id[:8]))
		s.wantWorking(links)

		if checks {
			t.Log("dockerd restarts and then the client, whose CHECK mends it")
			s.restartDocker()
			host.stop()
			host.start()
			s.wantWorking(links)

			t.Log("the host reboots, with no watcher")
			host.reboot()
			host.start()
			s.awaitTasks()
			s.wantWorking(links)
		}

		t.Log("the host reboots, and starts the watcher")
		host.reboot("/opt/cni/bin/gangway", "repair", "--watch")
		host.start()
		s.awaitTasks()
		s.wantWorking(links)
		host.Diagnose().WantNone()

		t.Log("dockerd restarts under the watcher, and then again with live restore")
		s.restartDocker("--live-restore")
		s.wantWorking(links)
		conn := s.laptop.Dial(rig.TCP(host.IPv4, 80))
		host.restartDocker("--live-restore")
		if _, err := conn.Ask(nomadPatience); err != nil {
			t.Errorf("a connection did not outlast a live restore: %v", err)
		}

		t.Log("the job is updated, and both are stopped")
		old := s.pihole
		old.Release()
		host.submit(strings.Replace(s.job, `port "dns"`, "port \"metrics\" { to = 9617 }\nport \"dns\"", 1))
		s.pihole = servePihole(host.awaitDocker("pihole"))
		old.awaitDEL()
		wantPiholeWorks(t, s.pihole, s.laptop)
		s.release()
		c.nomad("job", "stop", "-detach", "web")
		s.web.awaitDEL()
		s.pihole.stop()
		if left := host.Snapshot().Matching(old.id, s.web.id, s.web.IPv4.String()+" "); len(left) > 0 {
			t.Errorf("left behind:\n%s", left)
		}
	})
}

// gangway does not run other plugins again, so this allocation cannot be mended.
func TestNomadDockerReschedulesWhatCannotBeMended(t *testing.T) {
	t.Parallel()
	c := newNomadCluster(t, "1.11")
	host, laptop := c.newDockerClient("host"), c.Client("laptop")
	host.install("--drop-in")
	host.addReference("tuning")
	host.WriteFile(host.confDir+"/mynet.conflist", strings.Replace(rig.Example(t, "nomad.conflist"), "}]", `}, {"type": "tuning", "mtu": 1300}]`, 1))
	host.start()
	first := host.runDocker("web", `
		reschedule {
			delay          = "5s"
			delay_function = "constant"
			unlimited      = true
		}
		network {
			`+strings.Replace(bridgeNetwork, `"bridge"`, `"cni/mynet"`, 1)+fixedArgs+`
		}`)
	first.Release()
	host.restartDocker()
	host.awaitDocker("web").Release()
	host.Diagnose().Want("fault", "docker", "tuning", "nomad alloc stop")

	host.stop()
	host.start()
	rig.Eventually(t, nomadPatience, func() error {
		var alloc struct{ NextAllocation string }
		if err := c.server.get("allocation/"+first.id, &alloc); err != nil || alloc.NextAllocation == "" {
			return fmt.Errorf("the allocation is not rescheduled (%w)", err)
		}
		return nil
	})
	second := host.awaitDocker("web")
	second.Serve(80)
	wantBridgeModeWorks(second, 8080, laptop)
	second.Sh("ip address show eth0 | grep 'mtu 1300' && ip address show eth0 | grep %s/", fixedAddress)
}

func TestNomadDockerJobIsRunAgainWhileItStops(t *testing.T) {
	t.Parallel()
	c := newNomadCluster(t, "1.11")
	host := c.newDockerClient("host")
	host.install("--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))
	host.Sh("rm /etc/resolv.conf") // a job must also start on a host with no resolver
	host.start()
	job := `job "web" {
		group "main" {
			network {
				mode = "cni/mynet"
				` + fixedArgs + `
			}
			task "main" {
				driver         = "docker"
				shutdown_delay = "8s"
				config { image = "busybox:1" }
			}
		}
	}`
	host.submit(job)
	first := host.awaitDocker("web")
	first.Release()
	c.nomad("job", "stop", "-detach", "web")
	host.submit(job)
	second := host.awaitDocker("web")
	if second.id == first.id || second.IPv4.String() != fixedAddress {
		t.Errorf("after %s, allocation %s has %s; want a new one with %s", first.id, second.id, second.IPv4, fixedAddress)
	}
	first.awaitDEL()
	second.Serve(80)
	host.ReachesAll(second.Port(80), "web")
}

func TestNomadExecTaskResolvesNames(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host := c.newDockerClient("host")
		c.serveNames()
		host.install("--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))
		host.start()
		lookUp := func(job, dns, want string) {
			t.Helper()
			host.submit(fmt.Sprintf(`job %q {
				group "main" {
					network {
						mode = "cni/mynet"
						%s
					}
					task "main" {
						driver = "exec"
						config {
							command = "/bin/busybox"
							args    = ["sh", "-c", "/bin/busybox nslookup -type=a example.test >/alloc/answer 2>&1; exec /bin/busybox sleep 3600"]
						}
					}
				}
			}`, job, dns))
			answer := filepath.Join(host.dir, "data", "alloc", c.running(job).ID, "alloc", "answer")
			rig.Eventually(t, nomadPatience, func() error {
				if out := host.Try("cat", answer); !strings.Contains(out.Stdout, want) {
					return fmt.Errorf("the task's lookup gave: %v", out)
				}
				return nil
			})
		}
		if c.release != "1.6" {
			lookUp("plain", "", nameAnswer)
			return
		}
		t.Log("Nomad 1.6 gives the task the host's file, and not the result's servers")
		lookUp("plain", "", "refused")
		host.Diagnose().Want("note", "dns", "127.0.0.53")
		lookUp("mended", fmt.Sprintf("dns { servers = [%q] }", c.Internet.IPv4), nameAnswer)
	})
}
