package test

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestEgressIsMasqueradedPerSubnet(t *testing.T) {
	s := newSite(t)
	a := s.attach("a", mynet)
	// A container's own elements have its veth as their comment.
	rules := func() rig.Snapshot {
		return s.host.Snapshot().Matching("nft ", "iptables ", "ip6tables ").Without(`comment "veth`)
	}
	before := rules()
	b := s.attach("b", mynet)
	if diff := before.Diff(rules()); diff != "" {
		t.Errorf("a container with no ports changed the rules:\n%s", diff)
	}
	wantText(t, s.host.Nft("table", "inet", "gangway"), "masquerade")
	wantNoText(t, s.host.IptablesSave("iptables"), "MASQUERADE")

	s.wantEgress(a)
	s.wantEgress(b)
	s.wantEgress(s.attach("other", othernet))

	s.host.Serve(22)
	for _, target := range b.Port(80) {
		wantSeenAs(t, a.Reaches(target, "b"), a.Node)
	}
	for _, target := range s.host.Port(22) {
		wantSeenAs(t, a.Reaches(target, "host"), a.Node)
	}
}

func TestEgressWithoutMasquerade(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(`"ipMasq": false`, ipamDual))
	web.Blocked(s.internet.Port(443)...)
	s.lan.Router.Sh("ip route add 172.22.0.0/24 via %s; ip route add fd00:22::/64 via %s", s.host.IPv4, s.host.IPv6)
	for _, target := range s.internet.Port(443) {
		wantSeenAs(t, web.Reaches(target, "internet"), web.Node)
	}
}

func TestForwardGetsTwoJumps(t *testing.T) {
	s := newSite(t)
	s.host.Sh("for c in iptables ip6tables; do $c -N THEIRS; $c -A FORWARD -j THEIRS; done")
	s.attach("a", mynet)
	s.attach("b", mynet)
	s.attach("c", othernet)
	const want = "-P FORWARD DROP|-A FORWARD -j GANGWAY-ADMIN|-A FORWARD -j THEIRS|-A FORWARD -j GANGWAY-FORWARD|"
	for _, iptables := range []string{"iptables", "ip6tables"} {
		if got := strings.ReplaceAll(s.host.Run(iptables, "-S", "FORWARD"), "\n", "|"); got != want {
			t.Errorf("%s has %s, want %s", iptables, got, want)
		}
		wantText(t, s.host.Run(iptables, "-S", "GANGWAY-ADMIN"), "-j CNI-ADMIN")
	}
}

// This is the control for every test that passes under FORWARD DROP.
func TestWithoutTheFirewallStepNothingPasses(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(`"backend": "none"`, ipamDual), rig.Publish(8080, 80))
	wantNoText(t, s.host.IptablesSave("iptables"), "GANGWAY", "CNI-ADMIN")
	web.Blocked(s.internet.Port(443)...)
	s.client.Blocked(s.host.Port(8080)...)

	s.host.Sh("iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT")
	s.wantEgress(web)
	s.wantPublished(web, 8080)
}

func TestOperatorsDropHoldsAndOutlivesContainers(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"iptablesAdminChainName": "NOMAD-ADMIN"`, ipamDual)
	banned := s.lan.Client("banned")
	banned.Serve(443)
	// One chain is there before gangway, and gangway makes the other.
	s.host.Sh("iptables -N NOMAD-ADMIN; iptables -A NOMAD-ADMIN -s %[1]s -j DROP; iptables -A NOMAD-ADMIN -d %[1]s -j DROP", banned.IPv4)
	first := s.attach("first", conflist)
	s.host.Sh("ip6tables -A NOMAD-ADMIN -s %[1]s -j DROP; ip6tables -A NOMAD-ADMIN -d %[1]s -j DROP", banned.IPv6)
	const list = "iptables -S NOMAD-ADMIN; ip6tables -S NOMAD-ADMIN"
	written := s.host.Sh(list)
	first.MustDel(conflist)

	web := s.attach("web", conflist, rig.Publish(8080, 80))
	s.wantPublished(web, 8080)
	s.wantEgress(web)
	banned.Blocked(s.host.Port(8080)...)
	web.Blocked(banned.Port(443)...)

	// The chain is mynet's alone.
	other := s.attach("other", othernet, rig.Publish(8081, 80))
	banned.ReachesAll(s.host.Port(8081), "other")
	other.ReachesAll(banned.Port(443), "banned")

	web.MustDel(conflist)
	other.MustDel(othernet)
	if got := s.host.Sh(list); got != written {
		t.Errorf("the admin chain is\n%s\nwant\n%s", got, written)
	}
}
