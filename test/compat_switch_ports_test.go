package test

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestDeadReferenceRulesNeverShadow(t *testing.T) {
	eachSwitch(t, 9, func(t *testing.T, s *switchSite) {
		// Without the ports, the reference's DEL frees the address and leaves its rules.
		forgotten := s.attach("old-forgotten", s.old, rig.Publish(8080, 80))
		forgotten.MustDel(s.old)
		s.host.Sh("rm %slast_reserved_ip.*", mynetLeases)
		successor := s.attach("old-successor", s.old)
		s.host.Reaches(rig.TCP(s.host.IPv4, 8080), successor.Name)
		late := s.attach("old-late", s.old, rig.Publish(8081, 80))

		s.toGangway()
		bystander := s.attach("bystander", s.conflist)
		s.host.Blocked(s.host.Port(8080)...)
		s.wantServed(late, 8081)
		s.wantEgress(successor)
		s.wantEgress(bystander)

		saved := s.host.Sh("nft list table ip cni_hostport 2>/dev/null || iptables-save -t nat")
		late.Destroy()
		web := s.attach("web", s.conflist, rig.Publish(8080, 80), rig.Publish(8081, 80))
		s.wantPublished(web, 8080)
		s.wantPublished(web, 8081)
		s.wantServed(web, 8081)

		t.Log("a saved ruleset brings the rule back, and repair removes it")
		s.host.WriteFile("/run/saved", saved)
		s.host.Sh("if grep -q cni_hostport /run/saved; then nft -f /run/saved; else iptables-restore /run/saved; fi")
		s.client.Blocked(rig.TCP(s.host.IPv4, 8081))
		if s.migrates {
			wantCNIError(t, web.Check(s.conflist), "old-late", "8081/")
			s.host.MustGangway("repair")
		}
		web.MustCheck(s.conflist)
		s.client.Reaches(rig.TCP(s.host.IPv4, 8081), web.Name)
	})
}

// Nomad may send a replacement's ADD before the old allocation's DEL, which the
// reference lets pass.
func TestNomadsReplacementTakesAPortFromTheReference(t *testing.T) {
	s := newSite(t)
	old := oldChain("iptables", 9)
	allocation := func(name string, n int) *rig.Container {
		c := s.host.Container(name)
		c.ID = fmt.Sprintf("0a0a0a0%d-0000-4000-8000-000000000000", n)
		return c
	}
	first, second, third := allocation("first", 1), allocation("second", 2), allocation("third", 3)
	useReference(t, s.host)
	first.MustAdd(old, rig.Publish(8080, 80))
	task := first.Start(exec.Command("sleep", "600"))

	useNames(t, s.host)
	s.host.WriteFile("/run/nomad", "#!/bin/sh\n\"$1\"\nexit\n")
	s.host.Run("chmod", "+x", "/run/nomad")
	publisher := func(c *rig.Container, job string) func() error {
		prev, err := json.Marshal(c.MustAdd(old, rig.Arg("NOMAD_JOB_ID", job)))
		if err != nil {
			t.Fatal(err)
		}
		portmap := fmt.Sprintf(`{"type": "portmap", "capabilities": {"portMappings": true}, "prevResult": %s}`, prev)
		return func() error {
			call := c.Call("ADD", rig.Chain("1.1.0", "mynet", portmap), rig.Publish(8080, 80), rig.Arg("NOMAD_JOB_ID", job))
			call.Wrapper = []string{"/run/nomad"}
			_, err := s.host.Invoke(call)
			return err
		}
	}
	publish := publisher(second, "web")
	wantCNIError(t, publish(), "container 0a0a0a01")
	task.Kill()
	server := first.Serve(80) // which the host's /proc does not show
	wantCNIError(t, publish(), "container 0a0a0a01")
	server.Close()
	if err := publish(); err != nil {
		t.Fatal(err)
	}
	server = second.Serve(80)
	s.wantPublished(second, 8080)
	first.MustDel(old)
	s.wantNoTraces(first)
	s.wantPublished(second, 8080)

	server.Close()
	third.Serve(80)
	if err := publisher(third, "another")(); err != nil {
		t.Fatal(err)
	}
	second.MustDel(old)
	s.wantPublished(third, 8080)
}

// The reference cuts its comments short, and splits long lists of ports.
func TestSwitchWithLongNamesAndManyPorts(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"iptables", "nftables"} {
		t.Run(backend, func(t *testing.T) {
			s := newSite(t)
			old := strings.Replace(oldChain(backend, 9), "mynet", "a-network-with-a-long-name", 1)
			useReference(t, s.host)
			var containers []*rig.Container
			for i := range 3 {
				c := s.host.Container(fmt.Sprint("old", i))
				c.ID, containers = strings.Repeat(fmt.Sprint(i+1, "f"), 32), append(containers, c)
				ports := sending(tcpOn("127.0.0.53", 53+i))
				for port := range 40 >> (3 * i) {
					ports = append(ports, tcpOn("", 8000+100*i+port))
				}
				c.MustAdd(old, ports...)
			}

			useNames(t, s.host)
			web := s.host.Container("web")
			_, err := web.Add(old, rig.Publish(8039, 80))
			wantCNIError(t, err, "8039/tcp", "container 1f1f1f1f ")
			web.MustDel(old)
			web.MustAdd(old, tcpOn("", 53), rig.Ports(rig.Port{HostPort: 8039, ContainerPort: 80, Protocol: "udp"}))

			var dels sync.WaitGroup
			for _, c := range containers {
				dels.Go(func() {
					if err := c.Del(old); err != nil {
						t.Error(err)
					}
				})
			}
			dels.Wait()
			for _, c := range containers {
				s.wantNoTraces(c)
			}
		})
	}
}
