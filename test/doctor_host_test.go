package test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// The limit is one for the whole machine, so the host is shown a lower one.
func TestDoctorWatchesTheConntrackTableFill(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.SetSysctl("netfilter/nf_conntrack_udp_timeout", "600")
	for port := range 400 {
		if _, err := s.host.Dial(rig.UDP(rig.Localhost4, 20000+port)).Write([]byte{0}); err != nil {
			t.Fatal(err)
		}
	}
	s.host.Diagnose().WantNone()
	count, _ := strconv.Atoi(s.host.Sysctl("netfilter/nf_conntrack_count"))
	s.host.Sh("echo %d >/run/limit; mount --bind /run/limit /proc/sys/net/netfilter/nf_conntrack_max", count+20)
	s.host.Diagnose().Want("note", "conntrack")
	s.sh("echo 400 >/run/limit")
	s.host.Diagnose().Want("fault", "conntrack", "of its 400", "nf_conntrack_max=800")
	s.host.Diagnose("8080").Want("fault", "conntrack")
}

func TestDoctorJudgesAContainerOnTwoNetworks(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	web.MustAdd(othernet, rig.IfName("eth1"), rig.Publish(8080, 80), rig.Publish(8081, 80))
	wantOpen := func(port int) {
		t.Helper()
		s.client.ReachesAll(s.host.Port(port), "web")
		s.host.Diagnose(fmt.Sprint(port)).WantNone()
	}
	wantOpen(8080)
	wantOpen(8081)
	s.host.Diagnose().WantNone()

	// Replies from 8081 leave by the first network, which a strict filter at either end forbids.
	for _, n := range []*rig.Node{s.host.Node, web.Node} {
		n.SetSysctl("ipv4/conf/all/rp_filter", "1")
		s.client.Blocked(rig.TCP(s.host.IPv4, 8081))
		s.host.Diagnose("8081").Want("fault", "container-route", "rp_filter")
		wantOpen(8080)
		n.SetSysctl("ipv4/conf/all/rp_filter", "0")
	}
}

func TestDoctorNamesNomadsSettingsForItsOwnNetwork(t *testing.T) {
	s := newNamesSite(t)
	s.setBridgeNetfilter("1")
	const bridge = `{"type": "bridge", "bridge": "nomad", "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "172.26.64.0/30"}}`
	web := s.attach("web", rig.Chain("1.0.0", "nomad", bridge, firewallEntry, portmapEntry), rig.Publish(8080, 80))
	port := rig.TCP(s.host.IPv4, 8080)
	s.client.Reaches(port, "web")
	web.Blocked(port)
	s.host.Diagnose("--from", "web", "--to", port.String()).Want("fault", "bridge", "bridge_network_hairpin_mode")
	s.host.Diagnose().Want("fault", "range", "bridge_network_subnet")
}

func TestDoctorGivesOneRemedyOnce(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, rig.Publish(8080, 80))
	s.attach("db", othernet)
	s.sh("nft flush ruleset")
	s.host.DropForward()
	for _, args := range [][]string{{"doctor"}, {"doctor", "8080"}} {
		out := s.host.Gangway(args...).Stdout
		if strings.Count(out, "effect: ") < 2 || strings.Count(out, " gangway repair\n") != 1 {
			t.Errorf("%s: want several findings and one remedy, got:\n%s", args, out)
		}
	}
}
