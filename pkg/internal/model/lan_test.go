package model

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestAdmitAsksTheLAN(t *testing.T) {
	const mac = "02:00:00:00:00:0b"
	for name, tc := range map[string]struct {
		uplink, keys string
		answers      map[string]string
		// want is the addresses to ask for, and then the one picked or the refusal.
		want string
	}{
		"a private bridge":  {want: "[] 10.1.0.2/24"},
		"nobody was asked":  {uplink: "eth0", want: "[10.1.0.2] 10.1.0.2/24"},
		"nobody answers":    {uplink: "eth0", answers: map[string]string{"10.1.0.2": ""}, want: "[] 10.1.0.2/24"},
		"a machine answers": {uplink: "eth0", answers: map[string]string{"10.1.0.2": mac}, want: "[10.1.0.3 10.1.0.4] 10.1.0.3/24"},
		"a spare is free":   {uplink: "eth0", answers: map[string]string{"10.1.0.2": mac, "10.1.0.3": mac, "10.1.0.4": ""}, want: "[] 10.1.0.4/24"},
		"another VLAN":      {uplink: "eth0", keys: `, "vlan": 7`, want: "[] 10.1.0.2/24"},
		"a fixed address": {
			uplink: "eth0", keys: `, "runtimeConfig": {"ips": ["10.1.0.9"]}`, answers: map[string]string{"10.1.0.9": mac},
			want: "[] address 10.1.0.9 belongs to the machine " + mac + " on bridge br0; stop that, or ask for another",
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			h.Links["br0"] = Link{Type: "bridge", Uplink: tc.uplink}
			r := h.request("web", subnetA+forLAN+tc.keys)
			r.Record.VLANs, r.Answers = r.Interface.VLANs, Answers{}
			for addr, mac := range tc.answers {
				r.Answers[netip.MustParseAddr(addr)] = mac
			}
			admitted, conflicts := Admit(h.State, h.Facts, r)
			var outcome any = admitted.Record.Addresses[0].Prefix
			if len(conflicts) > 0 {
				outcome = conflicts[0].Refusal
			}
			if got := fmt.Sprintf("%v %v", admitted.Unasked, outcome); got != tc.want {
				t.Errorf("got %s, want %s", got, tc.want)
			}
		})
	}
}
