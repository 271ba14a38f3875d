package model

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestAdmit(t *testing.T) {
	const oneAddress = `"name": "a", "ipam": {"subnet": "10.1.0.0/30"}`
	fixed := func(addr string) string { return subnetA + `, "runtimeConfig": {"ips": ["` + addr + `"]}` }
	uplink := func(h *host) { h.Links["br0"] = Link{Type: "bridge", Uplink: "eth0"} }
	for name, tc := range map[string]struct {
		before func(*host)
		keys   string
		action Action
		// want is the address given, or a part of the first refusal.
		want string
	}{
		"the first":   {func(*host) {}, subnetA, 0, "10.1.0.2"},
		"the next":    {func(h *host) { h.add("db", subnetA) }, subnetA, 0, "10.1.0.3"},
		"a fixed one": {func(*host) {}, fixed("10.1.0.9"), 0, "10.1.0.9"},
		"its own again": {
			func(h *host) { h.add("db", subnetA); h.kill(h.add("web", subnetA)); h.add("cache", subnetA) }, subnetA, 0, "10.1.0.3",
		},
		"a second ADD":       {func(h *host) { h.add("web", subnetA) }, subnetA, Refuse, "already attached"},
		"after a killed ADD": {func(h *host) { h.add("web", subnetA); h.Unfinished = true }, subnetA, Evict, "already attached"},

		"a live holder's address": {func(h *host) { h.add("db", subnetA) }, fixed("10.1.0.2"), Refuse, "is held by container db"},
		"a dead holder's address": {func(h *host) { h.kill(h.add("db", subnetA)) }, fixed("10.1.0.2"), Evict, "is held by container db"},
		"a full range":            {func(h *host) { h.add("db", oneAddress) }, oneAddress, Refuse, "is full"},
		"one full of the dead":    {func(h *host) { h.kill(h.add("db", oneAddress)) }, oneAddress, Evict, "is full"},

		"a live holder's port": {func(h *host) { h.add("db", subnetB+port80) }, subnetA + port80, Refuse, "80/tcp is published by container db"},
		"a dead holder's port": {func(h *host) { h.kill(h.add("db", subnetB+port80)) }, subnetA + port80, Evict, "80/tcp"},
		"a port whose DEL is running": {
			func(h *host) { h.Presence[h.add("db", subnetB+port80).Name] = Presence{Life: Dead, Busy: true} }, subnetA + port80, Wait, "80/tcp",
		},
		"a port whose namespace lingers": {
			func(h *host) { h.Presence[h.add("db", subnetB+port80).Name] = Presence{Life: Alive} }, subnetA + port80, Wait, "lingers",
		},
		"its other network's port": {func(h *host) { h.add("web/eth1", subnetB+port80) }, subnetA + port80, 0, "10.1.0.2"},
		"a host process's port": {
			func(h *host) {
				h.Listeners = []Listener{{sockets.Listener{Protocol: config.TCP, Addr: netip.MustParseAddrPort("0.0.0.0:80")}, func() string { return "nginx" }}}
			}, subnetA + port80, Refuse, "in use by nginx",
		},
		"a port of a family that it lacks": {
			func(*host) {}, subnetA + `, "runtimeConfig": {"portMappings": [{"hostPort": 80, "containerPort": 80, "hostIP": "2001:db8::1"}]}`, Refuse, "no range of that family",
		},

		"a subnet in another's use": {func(h *host) { h.add("db", strings.Replace(subnetA, `"a"`, `"old"`, 1)) }, subnetA, Refuse, "belongs to network old"},
		"an idle network's subnet":  {func(h *host) { h.kill(h.add("db", strings.Replace(subnetA, `"a"`, `"old"`, 1))) }, subnetA, 0, "10.1.0.2"},
		"a subnet of the host's": {
			func(h *host) { h.Uses = []link.Use{{Link: "eth0", Prefix: netip.MustParsePrefix("10.1.0.50/24")}} }, subnetA, Refuse, "overlaps 10.1.0.50/24",
		},
		"a gateway that a container has": {
			func(h *host) { h.add("db", subnetA) }, `"name": "a", "ipam": {"subnet": "10.1.0.0/24", "gateway": "10.1.0.2"}`, Refuse, "is the address of container db",
		},
		"a gateway that old containers use": {
			func(h *host) { h.add("db", subnetA) }, `"name": "a", "ipam": {"subnet": "10.1.0.0/24", "gateway": "10.1.0.9"}`, 0, "10.1.0.3",
		},
		"a link that is no bridge": {func(h *host) { h.Links["gw-a"] = Link{Type: "dummy"} }, subnetA, Refuse, "of type dummy"},

		"defaults on the LAN":   {uplink, subnetA + `, "bridge": "br0"`, Refuse, "may be the LAN"},
		"the LAN, deliberately": {uplink, subnetA + forLAN, 0, "10.1.0.2"},
		"the host's address on the LAN": {
			func(h *host) {
				uplink(h)
				h.Uses = []link.Use{{Link: "br0", Prefix: netip.MustParsePrefix("10.1.0.2/24")}}
			}, subnetA + forLAN, 0, "10.1.0.3",
		},
		"defaults on a bridge that has gained a port": {
			func(h *host) {
				h.Links["br0"] = Link{Type: "bridge"}
				h.add("db", subnetA+`, "bridge": "br0"`)
				uplink(h)
			}, subnetA + `, "bridge": "br0"`, 0, "10.1.0.3",
		},

		"an invalid policy file": {func(h *host) { h.Policies.Invalid = errors.New("a typo") }, subnetA, Refuse, "invalid policy file: a typo"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			tc.before(h)
			request := h.request("web", tc.keys)
			before := store.Digest(h.Networks, h.Records, request.Record)
			admitted, conflicts := Admit(h.State, h.Facts, request)

			got := Conflict{Refusal: errors.New(fmt.Sprint(kernel.Addrs(admitted.Record.Addresses)))}
			if len(conflicts) > 0 {
				got = conflicts[0]
			}
			if got.Action != tc.action || !strings.Contains(got.Refusal.Error(), tc.want) {
				t.Errorf("got action %d and %q, want %d and %q", got.Action, got.Refusal, tc.action, tc.want)
			}
			if store.Digest(h.Networks, h.Records, request.Record) != before {
				t.Error("Admit changed its input")
			}
		})
	}
}

func TestOnlyTheUsualAddGoesByLeasesAlone(t *testing.T) {
	for keys, whole := range map[string]bool{
		subnetA:          false,
		subnetA + port80: false,
		subnetA + `, "runtimeConfig": {"ips": ["10.1.0.9"]}`: false,
		subnetA + `, "runtimeConfig": {"ips": ["10.1.0.2"]}`: true,
		subnetA + `, "ipMasq": false`:                        true,
		subnetB:                                              true,
	} {
		h := newHost(t)
		h.add("db", subnetA)
		request := h.request("web", keys)
		if got := NeedsWholeState(State{Networks: h.Networks}, h.Facts, request); got != whole {
			t.Errorf("%s: got %t", keys, got)
		}
	}
}
