package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestNomadExampleRunsPihole(t *testing.T) {
	s := newSite(t)
	conflist := rig.Example(t, "nomad.conflist")
	pihole := s.host.Container("pihole")
	pihole.Serve(53, 80)
	pihole.MustAdd(conflist, rig.Publish(53, 53), rig.Publish(80, 80))
	wantAddrs(t, pihole, "172.22.0.2")
	s.wantEgress(pihole)
	s.wantPublished(pihole, 53)
	s.wantPublished(pihole, 80)
	pihole.MustCheck(conflist)
	pihole.MustDel(conflist)
	s.client.Blocked(s.host.Port(53)...)
}

func TestDemoLeavesItsMachineAsItWas(t *testing.T) {
	s := newSite(t)
	rig.Gangway(t)
	rig.ReferenceDir(t)
	before, files := s.host.Snapshot(), s.host.Run("ls", "-AR", "/run", "/var/lib")
	wantText(t, s.host.Run(rig.Path(t, "scripts", "demo.sh")),
		"-P FORWARD DROP", "laptop sees a client at 192.0.2.10", "web sees a client at 192.0.2.20", "no longer answers")
	s.host.Unchanged(before)
	if now := s.host.Run("ls", "-AR", "/run", "/var/lib"); now != files {
		t.Errorf("files before:\n%s\nafter:\n%s", files, now)
	}
}
