package doctor

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

func TestDropsAreExplained(t *testing.T) {
	listed := func(table string) trace.Table {
		return trace.Table{Table: ruleset.Table{Family: unix.NFPROTO_IPV4, Name: table}, Program: "iptables-nft"}
	}
	native := trace.Table{Table: ruleset.Table{Family: unix.NFPROTO_INET, Name: "filter"}}
	dropIn := func(chain string) trace.Place {
		return trace.Place{Chain: chain, Number: 1, Handle: 7, Words: []string{"-m", "comment", "--comment", "it's", "-j", "DROP"}}
	}
	policy := []trace.Place{{Chain: "FORWARD"}}
	for name, c := range map[string]struct {
		verdict trace.Verdict
		// pendingIn is the firewall in which repair has work to do.
		pendingIn, want string
	}{
		"a policy that repair gets round": {trace.Verdict{Table: listed("filter"), Hook: trace.Forward, Path: policy}, "iptables-nft",
			"iptables-drop fault: gangway repair"},
		"the same, with work in another flavour": {trace.Verdict{Table: listed("filter"), Hook: trace.Forward, Path: policy}, "ip6tables-nft",
			"iptables-drop fault: iptables-nft -t filter -I FORWARD -i gw-mynet -j ACCEPT"},
		"a native policy": {trace.Verdict{Table: native, Hook: trace.Forward, Path: []trace.Place{{Chain: "forward"}}}, "",
			`nftables-drop fault: nft 'insert rule inet filter forward iifname "gw-mynet" accept'`},
		"a native rule before routing": {trace.Verdict{Table: native, Hook: trace.Prerouting, Path: []trace.Place{dropIn("early")}}, "",
			"nftables-drop fault: nft 'delete rule inet filter early handle 7'"},
		"the admin chain": {trace.Verdict{Table: listed("filter"), Hook: trace.Forward, Path: []trace.Place{dropIn("GANGWAY-ADMIN"), dropIn("CNI-ADMIN")}}, "",
			`admin-chain note: iptables-nft -t filter -D CNI-ADMIN -m comment --comment 'it'\''s' -j DROP`},
		"Calico": {trace.Verdict{Table: listed("filter"), Hook: trace.Forward, Path: []trace.Place{dropIn("cali-FORWARD")}}, "",
			"network-policy note: "},
		"firewalld after a reload": {trace.Verdict{Table: trace.Table{Table: ruleset.Table{Family: unix.NFPROTO_INET, Name: "firewalld"}}, Hook: trace.Forward, Path: policy}, "firewalld",
			"firewalld-zone fault: gangway repair"},
	} {
		e := &exam{drift: []drift.Fault{{Piece: drift.Firewall, Place: c.pendingIn}}}
		f := e.explain(&kernel.Network{Network: config.Network{Name: "mynet"}},
			&obstacle{Verdict: c.verdict, cut: []flow{{name: "172.22.0.2"}}, passages: []passage{leaving(trace.Link{Name: "gw-mynet"})}})
		if got := fmt.Sprintf("%s %s: %s", f.Check, f.Severity, strings.Join(f.Commands, "; ")); got != c.want || f.Effect != "blocks egress from 172.22.0.2" {
			t.Errorf("%s:\n got %s (%s)\nwant %s", name, got, f.Effect, c.want)
		}
	}
}

func TestListenersAreJudged(t *testing.T) {
	var ports []trace.Packet
	for _, target := range []string{"172.22.0.2:80", "[fd00:22::2]:80"} {
		ports = append(ports, trace.Packet{Protocol: config.TCP, Dst: netip.MustParseAddrPort(target)})
	}
	for listeners, want := range map[string]Severity{
		"": Fault, "0.0.0.0:81": Fault, "127.0.0.1:80 [::1]:80": Fault,
		"0.0.0.0:80": Note, "[::]:80": Note,
		"0.0.0.0:80 [fd00:22::2]:80": OK, "[::]:80+dual": OK,
	} {
		var all []sockets.Listener
		for _, text := range strings.Fields(listeners) {
			addr, dual := strings.CutSuffix(text, "+dual")
			all = append(all, sockets.Listener{Addr: netip.MustParseAddrPort(addr), DualStack: dual})
		}
		if _, found := listening("the container", ports, all); Worst(found) != want {
			t.Errorf("listening on %q: got %+v, want %s", listeners, found, want)
		}
	}
}

func TestDriftWithOneRemedyIsOneFinding(t *testing.T) {
	mend := func() error { return nil }
	found := drifted([]drift.Fault{
		{Piece: drift.Firewall, Network: "a", Text: "first", Mend: mend},
		{Piece: drift.Firewall, Network: "b", Text: "second", Mend: mend},
		{Piece: drift.Firewall, Network: "a", Text: "minor", Mend: mend, Minor: true},
		{Piece: drift.Firewall, Network: "a", Text: "past mending"},
	})
	var got []string
	for _, f := range found {
		got = append(got, fmt.Sprintf("%s %q %s %s %s", f.Severity, f.Network, f.Message, f.Details, f.Commands))
	}
	want := `fault "" first [second] [gangway repair]; note "a" minor [] [gangway repair]; fault "a" past mending [] []`
	if got := strings.Join(got, "; "); got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestRemotePodIsInTheClusterAndNotHere(t *testing.T) {
	n := &kernel.Network{Subnets: []kernel.Subnet{{Prefix: netip.MustParsePrefix("10.244.0.0/24")}}}
	for cluster, want := range map[string]string{
		"10.244.0.0/16": "10.244.1.2", "10.0.0.0/8": "10.0.0.2", "10.244.0.0/24": "invalid IP", "10.9.9.9/32": "invalid IP", "fd00::/48": "fd00::2",
	} {
		if got, _ := remotePod(netip.MustParsePrefix(cluster), n); got.String() != want {
			t.Errorf("%s: got %v, want %s", cluster, got, want)
		}
	}
}
