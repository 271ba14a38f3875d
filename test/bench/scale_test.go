//go:build bench

package bench

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const routerRoutes = 100000

func makeRouter(s *station) {
	var routes strings.Builder
	for i := range routerRoutes {
		fmt.Fprintf(&routes, "route add 10.%d.%d.%d/30 via %s\n", i>>14, i>>6&0xff, i<<2&0xff, s.client.IPv4)
	}
	batch := exec.Command("ip", "-batch", "-")
	batch.Stdin = strings.NewReader(routes.String())
	if out := s.host.Start(batch).Wait(); out.ExitCode != 0 {
		s.t.Fatal(out)
	}
}

// cpu does one verb of gangway's, and returns the processor time that it took.
func (s *station) cpu(verb string, b *box) time.Duration {
	cmd := s.host.Command(s.call(verb, s.chain[0], b))
	must(s.t, s.host.Start(cmd).Wait().CNIError())
	s.confirm(b)
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}

func TestManyRoutes(t *testing.T) {
	stations := append(ready(t, nil, ours), ready(t, makeRouter, ours)...)
	adds, checks := []work{{}, {}}, []work{{}, {}}
	for round := range *rounds + 1 {
		for i, s := range stations {
			b := s.box(0)
			b.ports = []rig.Port{{HostPort: 53, ContainerPort: 80, Protocol: "tcp"}, {HostPort: 53, ContainerPort: 80, Protocol: "udp"}}
			if add, check := s.cpu("ADD", b), s.cpu("CHECK", b); round > 0 { // from then on the port has had traffic
				adds[i].add(ours, add)
				checks[i].add(ours, check)
			}
			s.run("DEL", b)
		}
	}
	checks[1].report("Processor time of CHECK, beside 100,000 routes").atMost(2, checks[1].median(gangway)/checks[0].median(gangway), "an idle host")
	adds[1].report("The same, for ADD of a UDP port that has had traffic").atMost(2, adds[1].median(gangway)/adds[0].median(gangway), "an idle host")
}

// Each repair may open only 32 files, so one for each network would fail it.
func TestManyNetworks(t *testing.T) {
	s, times := newStation(t, ours), map[int]work{40: {}, 160: {}}
	for count := 1; count <= 160; count++ {
		b := s.box(1, "tcp")
		b.MustAdd(rig.Conflist(fmt.Sprint("net", count), fmt.Sprintf(`"ipam": {"subnet": "10.%d.0.0/24"}`, count)), rig.Ports(b.ports...))
		for i := 0; times[count] != nil && i < 5; i++ {
			s.host.Run("nft", "flush", "ruleset")
			out := s.host.Start(exec.Command("prlimit", "--nofile=32", rig.Gangway(t), "repair")).Wait()
			if out.ExitCode != 0 {
				t.Fatalf("repair of %d networks: %v", count, out)
			}
			s.confirm(b)
			times[count].add(ours, out.Elapsed)
		}
	}
	times[160].report("`repair` of 160 networks after `nft flush ruleset`").atMost(5, times[160].median(gangway)/times[40].median(gangway), "40 networks")
}
