package kernel

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

func TestNames(t *testing.T) {
	// Running containers have veths of this name, so it can never change.
	if got := (Key{"web", "eth0"}).Name(); got != "vethgaeod5os3h4" || !IsName(got) {
		t.Errorf("got %s", got)
	}
	if (Key{"ab", "c"}).Name() == (Key{"a", "bc"}).Name() {
		t.Error("two keys run together")
	}
	for _, name := range []string{"", "veth0a1b2c3d", "vethgaeod5os3h", "vethgaeod5os3h44", "vethgaeod/os3h4", "vethgaeod1os3h4"} {
		if IsName(name) {
			t.Errorf("%q passes for a name", name)
		}
	}
}

func TestFoldingKeepsEveryPort(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 1))
	hosts := []netip.Addr{{}, netip.MustParseAddr("192.0.2.1"), netip.IPv6Unspecified()}
	for range 500 {
		want := map[config.Port]bool{}
		for range dice.IntN(60) {
			port := []uint16{1, 65526}[dice.IntN(2)] + uint16(dice.IntN(10))
			want[config.Port{
				Protocol: []config.Protocol{config.TCP, config.UDP}[dice.IntN(2)], HostIP: hosts[dice.IntN(3)],
				HostPort: port, ContainerPort: []uint16{port, 80}[dice.IntN(2)],
			}] = true
		}
		folded := FoldPorts(slices.Collect(maps.Keys(want)))
		got := slices.Collect(folded.All())
		if len(got) != len(want) || slices.ContainsFunc(got, func(p config.Port) bool { defer delete(want, p); return !want[p] }) {
			t.Fatalf("%v differs from its ports by %v", folded, want)
		}
		for _, p := range got {
			if low, high := folded.Span(p.Protocol); p.HostPort < low || p.HostPort > high {
				t.Fatalf("%v lies outside %d-%d", p, low, high)
			}
		}
	}
}

func TestEveryPortFoldsToOneRun(t *testing.T) {
	var ports []config.Port
	for port := range uint16(65535) {
		ports = append(ports, config.Port{Protocol: config.TCP, HostPort: port + 1, ContainerPort: port + 1})
	}
	folded := FoldPorts(ports)
	if low, high := folded.Span(config.TCP); len(folded) != 1 || low != 1 || high != 65535 {
		t.Errorf("got %v", folded)
	}
}
