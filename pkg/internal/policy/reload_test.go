package policy

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

// The rules that only a cluster's agent asks for must survive being saved and loaded too.
func TestAnAgentsRulesSurviveAReload(t *testing.T) {
	rules := []Rule{{Peers: []Peer{{Kind: Group, Group: "g"}, {Kind: Host, CIDR: netip.MustParsePrefix("10.0.0.0/8")}}, Ports: []Port{{Protocol: TCP, Name: "http"}}}}
	rs := Ruleset{
		CloseUnknown: true, Unfiltered: []string{"vethg1"},
		Policies: []Policy{{Name: "p", Limits: [2]bool{true, true}, Rules: [2][]Rule{rules, rules}}},
		Workloads: []Workload{{
			Name: "w", Addrs: []netip.Addr{netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("fd00::2")}, Veth: "vethg1", Bridge: "br0",
			Policies: []string{"p"}, Groups: []string{"g"}, Ports: []Port{{Protocol: TCP, Name: "http", First: 80}}, DHCP: true,
		}},
	}
	host := rig.NewHost(t, "host")
	var e *Enforcer
	host.MustDo(func() error {
		reader, err := ruleset.Open()
		if err != nil {
			return err
		}
		conn := nft.New(reader)
		t.Cleanup(reader.Close)
		t.Cleanup(conn.Close)
		e = NewEnforcer("test", conn)
		return e.Sync(rs)
	})
	host.Sh("nft list ruleset >/run/saved && nft flush ruleset && nft -f /run/saved")
	if faults, err := e.Verify(rs); err != nil || len(faults) > 0 {
		t.Errorf("after a reload: %+v, %v", faults, err)
	}
}
