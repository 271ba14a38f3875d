package config

import (
	"strings"
	"testing"
)

const someSubnet = `, "ipam": {"subnet": "10.1.0.0/24"}`

func TestVLANs(t *testing.T) {
	for keys, want := range map[string]struct {
		VLANs    VLANs
		HostLink string
	}{
		`"vlan": 0, "vlanTrunk": [], "preserveDefaultVlan": true` + someSubnet: {VLANs{}, "gw-net"},
		`"vlan": 7` + someSubnet:                     {VLANs{Native: 7}, "gw-net.7"},
		`"vlan": 1` + someSubnet:                     {VLANs{Native: 1}, "gw-net"},
		`"vlan": 7, "isGateway": false` + someSubnet: {VLANs{Native: 7}, "gw-net"},
		`"vlan": 7, "ipam": {}`:                      {VLANs{Native: 7}, "gw-net"},
		`"vlanTrunk": [{"id": 9}, {"minID": 4, "maxID": 8}, {"id": 4094}, {}], "preserveDefaultVlan": true` + someSubnet: {
			VLANs{Native: 1, Trunk: []VLANRange{{4, 9}, {4094, 4094}}, KeepDefault: true}, "gw-net",
		},
		`"vlan": 5, "vlanTrunk": [{"minID": 4, "maxID": 8}]` + someSubnet: {VLANs{Native: 5, Trunk: []VLANRange{{4, 4}, {6, 8}}}, "gw-net.5"},
	} {
		req := mustParse(t, RoleGangway, keys, "")
		same(t, keys, req.Interface.VLANs, want.VLANs)
		same(t, keys, req.Network.HostLink(), want.HostLink)
	}
}

func TestLongBridgesGetVLANLinksOfTheirOwn(t *testing.T) {
	name := func(bridge string) string { return Network{Bridge: bridge, Link: Link{GatewayVLAN: 4094}}.HostLink() }
	first, second := name("cni-podman14"), name("cni-podman15")
	if first == second || len(first) > maxLinkName || !strings.HasSuffix(first, ".4094") {
		t.Errorf("the links are %s and %s", first, second)
	}
}

func TestBandwidth(t *testing.T) {
	for burst, want := range map[string]uint32{
		"null": 50_000, "0": 50_000, "80000": 10_000,
		// What kubelet, containerd and CRI-O send for none.
		"2147483647": 50_000, "4294967295": 50_000, "34359738359": 50_000,
	} {
		req := mustParse(t, RoleGangway, `"runtimeConfig": {"bandwidth": {"EgressRate": 4000000, "EgressBurst": `+burst+`}}`+someSubnet, "")
		same(t, burst, req.Interface.Bandwidth, Bandwidth{Egress: Limit{Rate: 500_000, Burst: want}})
	}
}
