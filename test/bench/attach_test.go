//go:build bench

package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// cycle adds, checks and deletes a container on each station in turn, so that
// noise on the machine falls on all alike.
func cycle(stations []*station, rounds, ports int, protocols ...string) (add, check, del work) {
	add, check, del = work{}, work{}, work{}
	for range rounds {
		for _, s := range stations {
			b := s.box(ports, protocols...)
			add.add(s.peer, s.timed("ADD", b))
			if s.chain != nil && s.backend != "nftables" && ports == 1 { // that back end fails its own CHECK
				check.add(s.peer, s.timed("CHECK", b))
			}
			del.add(s.peer, s.timed("DEL", b))
		}
	}
	return add, check, del
}

func TestOnePort(t *testing.T) {
	stations := ready(t, nil, peers...)
	add, _, _ := cycle(stations, *rounds, 1, "tcp")
	add.report("ADD, one TCP port")
	add, check, del := cycle(stations, *rounds, 1, "tcp", "udp")
	add.report("ADD, one port as TCP and UDP", 12, 4)
	del.report("DEL, the same", 5, 1.2)
	check.report("CHECK, the same", 1)
}

// A UDP port that has had traffic costs a walk over conntrack.
func TestUsedPort(t *testing.T) {
	stations := ready(t, nil, peers...)
	add := work{}
	for _, s := range stations {
		first := s.box(1, "tcp", "udp")
		for round := range *rounds/2 + 1 {
			b := s.box(0)
			b.ports = first.ports
			if took := s.timed("ADD", b); round > 0 {
				add.add(s.peer, took)
			}
			s.run("DEL", b)
		}
	}
	add.report("ADD, the same, where the UDP port has had traffic")
}

func TestManyPorts(t *testing.T) {
	stations := ready(t, nil, withoutIptables(reference, netavark)...)
	add, _, _ := cycle(stations, max(*rounds/10, 1), 1000, "tcp")
	add.report("ADD, 1,000 TCP ports", 4, 4)
	most, _, _ := cycle(stations[:1], max(*rounds/10, 1), 10000, "tcp")
	most.report("ADD, 10,000 TCP ports").atMost(12, most.median(gangway)/add.median(gangway), "1,000 ports")
}

func TestFreshHost(t *testing.T) {
	first := work{}
	for range max(*rounds/5, 1) {
		for _, p := range peers {
			t.Run(p.name, func(t *testing.T) {
				s := newStation(t, p)
				b := s.box(1, "tcp", "udp")
				time.Sleep(200 * time.Millisecond) // the last host is being torn down
				first.add(p, s.timed("ADD", b))
			})
		}
	}
	first.report("First ADD on a fresh host", 1, 1)
}

func TestParallel(t *testing.T) {
	all := work{}
	for range max(*rounds/25, 1) {
		for _, p := range peers {
			t.Run(p.name, func(t *testing.T) {
				s := ready(t, nil, p)[0]
				var boxes []*box
				for range 100 {
					boxes = append(boxes, s.box(1, "tcp", "udp"))
				}
				var turn sync.Mutex
				var adds sync.WaitGroup
				began := time.Now()
				for _, b := range boxes {
					adds.Go(func() {
						if p.name == netavark { // it needs podman's lock around it
							turn.Lock()
							defer turn.Unlock()
						}
						s.run("ADD", b)
					})
				}
				adds.Wait()
				all.add(p, time.Since(began))
				for _, b := range boxes {
					s.confirm(b)
				}
			})
		}
	}
	all.report("100 parallel ADDs, in all", 1, 1)
}

func TestDropIn(t *testing.T) {
	stations := ready(t, nil, peer{name: gangway, chain: nomadBridge, dropIn: true}, peer{name: reference, backend: "iptables", chain: nomadBridge})
	add, _, del := cycle(stations, *rounds, 1, "tcp", "udp")
	add.report("ADD, Nomad's built-in bridge under the reference names", 4)
	del.report("DEL, the same")
}

func TestLegacy(t *testing.T) {
	legacy := t.TempDir()
	for _, name := range []string{"iptables", "ip6tables"} {
		program, err := exec.LookPath(name + "-legacy")
		must(t, err)
		must(t, os.Symlink(program, filepath.Join(legacy, name)))
	}
	useLegacy := func(s *station) { s.env = []string{"PATH=" + legacy + ":" + os.Getenv("PATH")} }
	add, _, del := cycle(ready(t, useLegacy, peers...), *rounds/2+1, 1, "tcp", "udp")
	add.report("ADD, TCP and UDP, on iptables-legacy")
	del.report("DEL, the same")
}

func TestFootprint(t *testing.T) {
	s := ready(t, nil, ours)[0]
	b := s.box(1, "tcp", "udp")
	// A child of this process would inherit its peak.
	call := s.call("ADD", s.chain[0], b)
	call.Wrapper = []string{"time", "-f", "%M"}
	out := s.host.StartCall(call).Wait()
	must(t, out.CNIError())
	s.confirm(b)
	peak, err := strconv.Atoi(strings.TrimSpace(out.Stderr))
	must(t, err)
	megabytes := float64(peak) * 1024 / 1e6
	other("Peak memory of an ADD", "%.1f MB", megabytes).under(20, megabytes, "MB")

	size := func(path string) float64 {
		info, err := os.Stat(path)
		must(t, err)
		return float64(info.Size()) / 1e6
	}
	var five float64
	for _, name := range []string{"bridge", "host-local", "firewall", "portmap", "loopback"} {
		five += size(filepath.Join(rig.ReferenceDir(t), name))
	}
	one := size(rig.Gangway(t))
	report("The binary, and the five that it replaces", fmt.Sprintf("%.1f MB", one), fmt.Sprintf("%.1f MB", five)).under(12, one, "MB")
}

func TestFirewalld(t *testing.T) {
	stations := ready(t, func(s *station) { s.host.StartFirewalld("nftables") }, peers...)
	add, _, del := cycle(stations, *rounds/5+1, 1, "tcp", "udp")
	add.report("ADD, TCP and UDP, under firewalld")
	del.report("DEL, the same")
}
