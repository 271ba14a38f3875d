//go:build kernels

package kernels

import (
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/gangway-cni/gangway/test/rig"
)

// TestNames plays the agent's part: it writes the member, listens, and sends a heartbeat.
func TestNames(t *testing.T) {
	host := rig.NewHost(t, "host")
	host.Sh("ip addr add 192.0.2.11/32 dev lo")
	host.WriteFile(rig.StateDir+"/gangway/cluster/member.json",
		`{"format": 1, "id": "a", "subnets": ["10.46.0.0/24"], "addresses": ["192.0.2.11"], "dns": {"resolvers": [{"address": "127.0.0.1", "local": true}]}}`)
	web := attach(host, "web", rig.Conflist("cluster", `"bridge": "gw.cluster", "ipam": {"subnet": "10.46.0.0/24"}`), rig.Job("team-a", "web"))
	fallback, agent := netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("203.0.113.2")
	host.ServeDNS("127.0.0.1:53", fallback)
	host.ServeDNS("10.46.0.1:653", agent)
	wantAnswer := func(want netip.Addr) {
		t.Helper()
		conn, err := web.DialDNS("udp", netip.MustParseAddrPort("169.254.46.53:53"), time.Minute)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		m, err := rig.Exchange(conn, "example.test", dns.TypeA, 10*time.Second)
		wantText(t, fmt.Sprint(m, err), want.String())
	}
	wantAnswer(fallback)
	host.MustDo(func() error {
		pulse, err := net.ListenPacket("udp", "127.0.0.1:653")
		if err == nil {
			defer pulse.Close()
			_, err = pulse.WriteTo(nil, pulse.LocalAddr())
		}
		return err
	})
	wantAnswer(agent)
	web.MustCheck(rig.Conflist("cluster", `"bridge": "gw.cluster", "ipam": {"subnet": "10.46.0.0/24"}`), rig.Job("team-a", "web"))
}
