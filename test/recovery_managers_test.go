package test

import (
	"fmt"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// A network's first ADD tells the network managers of its bridge with the host's lock let go.
func TestRepairSparesABridgeThatIsAboutToBeMade(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet)
	announced := 0
	eachMoment(t, rig.LockCall, 1, func(n int) bool {
		name := fmt.Sprint("new", n)
		conflist := rig.Conflist(name, fmt.Sprintf(`"ipam": {"subnet": "172.24.%d.0/24"}`, n))
		listed := func() bool { return s.host.Try("grep", "-rqw", "gw-"+name, "/run/systemd/network").ExitCode == 0 }
		add := s.host.StartPaused(s.host.Command(s.host.Container(name).Call("ADD", conflist)), rig.LockCall, n)
		made := s.host.Try("ip", "link", "show", "gw-"+name).ExitCode == 0
		if add.Stopped && !made && listed() && s.host.Try("flock", "-n", "/run/gangway/lock", "true").ExitCode == 0 {
			announced++
			wantText(t, s.host.MustGangway("repair"), "nothing to mend")
			if !listed() {
				t.Error("the repair took the bridge out of the managers' files")
			}
		}
		if out := add.Finish(); out.ExitCode != 0 || !listed() {
			t.Errorf("the ADD failed, or its bridge is not in the managers' files: %v", out)
		}
		return add.Stopped && !made
	})
	if announced == 0 {
		t.Error("no repair came between the announcement and the bridge")
	}

	// What an ADD that was killed there leaves is removed.
	s.sh("sed -i 's/^Name=/Name=gw-killed /' /run/systemd/network/*")
	wantText(t, s.host.MustGangway("repair"), "mended")
	wantNoText(t, s.host.Sh("cat /run/systemd/network/*"), "gw-killed")
}
