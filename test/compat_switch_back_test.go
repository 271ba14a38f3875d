package test

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestGoingBack(t *testing.T) {
	eachSwitch(t, 3, func(t *testing.T, s *switchSite) {
		s.old = withoutSpoofCheck(s.old)
		s.conflist = s.old
		s.toGangway()
		ours := s.attach("ours", s.conflist, rig.Publish(8080, 80))
		useReference(t, s.host)
		s.host.Sh("rm %slast_reserved_ip.*", mynetLeases)
		theirs := s.attach("theirs", s.old, rig.Publish(8081, 80))
		wantAddrs(t, theirs, "172.22.0.3", "fd00:22::3")
		s.wantPublished(ours, 8080)
		s.wantServed(theirs, 8081)
		s.wantEgress(theirs)

		t.Log("the reference deletes gangway's container, and gangway gc and uninstall remove the rest")
		ours.MustDel(s.old, rig.Publish(8080, 80))
		s.host.MustGangway("gc")
		s.wantNoTraces(ours)
		s.host.MustGangway("uninstall")
		wantNoText(t, s.host.Snapshot().String(), "gangway", "GANGWAY")
		s.wantEgress(theirs)
		s.wantServed(theirs, 8081)
		theirs.MustCheck(s.old, rig.Publish(8081, 80))
		s.wantServed(s.attach("heir", s.old, rig.Publish(8080, 80)), 8080)
	})
}

// These are the steps in docs/migrating.md.
func TestGoingBackFromTheNamesWithoutDraining(t *testing.T) {
	s := newSite(t)
	dir := t.TempDir()
	s.host.CNIPath = []string{dir}
	// Some systems install plugins as relative links.
	s.host.Sh("cp %s/* %s; cd %[2]s; mv portmap portmap.real; ln -s portmap.real portmap", rig.ReferenceDir(t), dir)
	s.host.MustGangway("install", "--dir", dir, "--conf-dir", t.TempDir(), "--drop-in")
	ours := s.attach("ours", namesChain, rig.Publish(8080, 80))

	s.host.Sh("cd /var/lib/gangway/originals%[1]s; cp -a --remove-destination bridge firewall portmap host-local %[1]s", dir)
	theirs := s.attach("theirs", namesChain, rig.Publish(8081, 80))
	s.wantPublished(ours, 8080)
	wantCNIError(t, ours.Check(namesChain, rig.Publish(8080, 80)), "not found")
	ours.MustDel(namesChain, rig.Publish(8080, 80))
	s.host.MustGangway("gc")
	s.host.MustGangway("uninstall")
	wantNoText(t, s.host.Snapshot().String(), "gangway", "GANGWAY")
	theirs.MustCheck(namesChain, rig.Publish(8081, 80))
	s.wantEgress(theirs)
}

func TestAnIDThatTheReferenceAttachedAgainIsAlive(t *testing.T) {
	s := newSite(t)
	old := withoutSpoofCheck(oldChain("iptables", 2))
	useNames(t, s.host)
	web := s.attach("web", old)
	useReference(t, s.host)
	web.MustDel(old)
	web.MustAdd(old)

	useNames(t, s.host)
	web.MustCheck(old)
	_, err := s.host.Container("surplus").Add(old)
	wantCNIError(t, err, "is full")
	web.MustDel(old)
	s.wantNoTraces(web)
	if heir := s.attach("heir", old); heir.IPv4 != netip.MustParseAddr("172.22.0.2") {
		t.Errorf("got %v", heir.IPv4)
	}
}
