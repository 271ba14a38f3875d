package model

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestKindOf(t *testing.T) {
	for _, tc := range []struct {
		bridge string
		parts  config.Parts
		wasLAN bool
		link   Link
		want   kernel.BridgeKind
	}{
		{"", config.PartPorts, false, Link{}, kernel.NoBridge},
		{"br0", config.AllParts, false, Link{}, kernel.OwnBridge},
		{"cni0", config.AllParts, false, Link{Type: "bridge", Made: true}, kernel.OwnBridge},
		{"cni0", config.AllParts, false, Link{Type: "bridge"}, kernel.ReferenceBridge},
		{"br0", config.AllParts, true, Link{Type: "bridge"}, kernel.SharedBridge},
		{"br0", config.PartFirewall, false, Link{}, kernel.SharedBridge},
		{"cni0", config.AllParts, false, Link{Type: "bridge", Uplink: "eth0"}, kernel.LANBridge},
		{"br0", config.AllParts, true, Link{}, kernel.LANBridge},
	} {
		n := &store.Network{Network: config.Network{Bridge: tc.bridge, Parts: tc.parts}, LAN: tc.wasLAN}
		if got := (Facts{Links: map[string]Link{tc.bridge: tc.link}}).KindOf(n); got != tc.want {
			t.Errorf("%+v: got %d", tc, got)
		}
	}
}

func TestRenderGivesEachPortOneHolder(t *testing.T) {
	const unrouted = `, "isDefaultGateway": false`
	for name, tc := range map[string]struct {
		build  func(*host)
		holder string
		denied int
	}{
		"alone": {func(h *host) { h.add("web", subnetA+port80) }, "web/eth0", 0},
		"dead":  {func(h *host) { h.kill(h.add("web", subnetA+port80)) }, "", 0},
		"the earlier link has the default route": {
			func(h *host) { h.add("web", subnetA+port80); h.add("web/eth1", subnetB+port80+unrouted) }, "web/eth0", 0,
		},
		"the later link has it": {
			func(h *host) { h.add("web", subnetA+port80+unrouted); h.add("web/eth1", subnetB+port80) }, "web/eth1", 0,
		},
		"the link that had it is dead": {
			func(h *host) { h.add("web", subnetA+port80+unrouted); h.kill(h.add("web/eth1", subnetB+port80)) }, "web/eth0", 0,
		},
		"two containers": {
			func(h *host) {
				web, db := h.add("web", subnetA+port80), h.add("db", subnetA)
				db.Ports = web.Ports
			}, "db/eth0", 1,
		},
	} {
		h := newHost(t)
		tc.build(h)
		want, holder := h.render(), ""
		for _, part := range want.Parts {
			if len(part.Ports) > 0 {
				holder += part.Record.ContainerID + "/" + part.Record.IfName
			}
		}
		if holder != tc.holder || len(want.Denied) != tc.denied {
			t.Errorf("%s: the port is with %q, and %d are denied", name, holder, len(want.Denied))
		}
	}
}

func TestPartFollowsFromTheBridge(t *testing.T) {
	for name, tc := range map[string]struct {
		link                           Link
		keys                           string
		opened, members, checksSources bool
	}{
		"its own":                {Link{}, `, "bridge": "br0"`, false, false, true},
		"another program's":      {Link{Type: "bridge"}, `, "bridge": "br0"`, true, true, true},
		"the LAN":                {Link{Type: "bridge", Uplink: "eth0"}, forLAN, true, true, false},
		"one that gained a port": {Link{Type: "bridge", Uplink: "tap0"}, `, "bridge": "br0"`, true, true, true},
	} {
		h := newHost(t)
		h.Links["br0"] = Link{Type: tc.link.Type}
		r := h.add("web", subnetA+tc.keys)
		h.Links["br0"] = tc.link
		part := RenderPart(h.State, h.Facts, r)
		members := slices.ContainsFunc(part.Guards, func(e nat.Element) bool { _, member := e.Member(); return member })
		if got := [3]bool{len(part.Opened) > 0, members, len(h.rules("sources")) > 0}; got != [3]bool{tc.opened, tc.members, tc.checksSources} {
			t.Errorf("%s: opened, members and source checks are %v", name, got)
		}
	}
}

func TestPrune(t *testing.T) {
	const moved = `"name": "a", "ipam": {"subnet": "10.9.0.0/24"}`
	for name, tc := range map[string]struct {
		build func(*host)
		want  string
	}{
		"idle":                     {func(h *host) { h.kill(h.add("web", subnetA)) }, "a 10.1.0.0/24"},
		"idle, with no bridge":     {func(h *host) { h.kill(h.add("web", subnetA)); clear(h.Links) }, ""},
		"in use, with no bridge":   {func(h *host) { h.add("web", subnetA); clear(h.Links) }, "a 10.1.0.0/24"},
		"an old subnet in use":     {func(h *host) { h.add("web", subnetA); h.add("db", moved) }, "a 10.1.0.0/24 10.9.0.0/24"},
		"an old subnet left":       {func(h *host) { web := h.add("web", subnetA); h.add("db", moved); h.kill(web) }, "a 10.9.0.0/24"},
		"renamed":                  {func(h *host) { h.kill(h.add("web", subnetA)); h.add("db", strings.Replace(subnetA, `"a"`, `"c"`, 1)) }, "c 10.1.0.0/24"},
		"beside a newer release's": {func(h *host) { h.kill(h.add("web", subnetA)); clear(h.Links); h.Newer = []string{"x"} }, "a 10.1.0.0/24"},
	} {
		h := newHost(t)
		tc.build(h)
		kept, _ := Prune(h.State, h.Facts)
		var got []string
		for _, n := range kept {
			got = append(got, n.Name)
			for _, s := range n.Subnets {
				got = append(got, s.Prefix.String())
			}
		}
		if strings.Join(got, " ") != tc.want {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestLostNetworkKeepsItsRulesWhileTheyStand(t *testing.T) {
	h := newHost(t)
	h.add("web", subnetA+port80)
	h.Networks[0].Lost = store.Networked
	for _, stand := range []bool{true, false} {
		h.Ruled["a"] = stand
		inet := h.render().Tables[0]
		if spared, described := slices.Contains(inet.Spared.Networks, "a"), len(h.rules("guard")) > 0; spared != stand || described == stand {
			t.Errorf("with rules standing %t: spared %t, described %t", stand, spared, described)
		}
	}
}

// The records alone must lead to the rules that any history of calls led to.
func TestRenderDoesNotDependOnHistory(t *testing.T) {
	settings := []string{"", `, "ipMasq": false`, `, "ingressPolicy": "same-bridge"`, `, "portIsolation": true`, `, "masqAll": true`}
	for seed := range uint64(200) {
		dice, h := rand.New(rand.NewPCG(seed, 0)), newHost(t)
		for step := range 20 {
			name := dice.IntN(2)
			keys := fmt.Sprintf(`"name": "n%d", "ipam": {"subnet": "10.%[1]d.%d.0/24"}%s`, name, dice.IntN(3), settings[dice.IntN(len(settings))])
			h.add(fmt.Sprint("c", step), keys)
			if dice.IntN(2) == 0 {
				h.kill(h.Records[dice.IntN(len(h.Records))])
			}
			h.Networks, _ = Prune(h.State, h.Facts)
		}
		for name := range 2 {
			h.add(fmt.Sprint("last", name), fmt.Sprintf(`"name": "n%d", "ipam": {"subnet": "10.%[1]d.0.0/24"}%s`, name, settings[dice.IntN(len(settings))]))
		}
		summary := func() (lines []string) {
			for _, chain := range []string{"guard", "sources", "forward", "from_closed", "published", "postrouting"} {
				lines = append(lines, h.rules(chain)...)
			}
			for _, n := range h.render().Networks {
				for _, gateway := range n.Gateways() {
					lines = append(lines, gateway.String())
				}
			}
			return slices.Sorted(slices.Values(lines))
		}
		h.Networks, _ = Prune(h.State, h.Facts)
		lived := summary()
		h.Networks = Restore(nil, h.Live(h.Records))
		if restored := summary(); !slices.Equal(lived, restored) {
			t.Fatalf("seed %d: the calls led to\n%q\nand the records lead to\n%q", seed, lived, restored)
		}
	}
}
