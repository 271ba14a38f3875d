//go:build bench

package bench

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// The floor works on a network that gangway has set up, so that packets confirm it too.
func TestFloor(t *testing.T) {
	stations := ready(t, nil, ours, ours)
	add, floor := work{}, work{}
	for range *rounds {
		s := stations[0]
		b := s.box(1, "tcp", "udp")
		add.add(ours, s.timed("ADD", b))
		s.timed("DEL", b)
		floor.add(ours, timeFloor(stations[1]))
	}
	floor.report("The floor: a program that only makes the veth, address, route and two elements")
	add.report("ADD, TCP and UDP, taking turns with the floor").atMost(1.5, add.median(gangway)/floor.median(gangway), "the floor")
}

func timeFloor(s *station) time.Duration {
	b := s.box(1, "tcp", "udp")
	port, veth := b.ports[0].HostPort, fmt.Sprint("floor", s.made)
	time.Sleep(30 * time.Millisecond)
	out := s.host.Start(exec.Command(rig.Path(s.t, ".tools/floor"), b.NetNS, veth, "gw-bench", netip.PrefixFrom(b.addr, 16).String(), "172.22.0.1", strconv.Itoa(port))).Wait()
	if out.ExitCode != 0 {
		s.t.Fatalf("floor: %v", out)
	}
	s.confirm(b)
	s.host.Sh("ip link del %s; nft delete element inet gangway ports4 '{ tcp . %[2]d, udp . %[2]d }'", veth, port)
	return out.Elapsed
}
