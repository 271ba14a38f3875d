package test

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// useIPAMScript installs the IPAM plugin "script", beside gangway under the names.
func (s *site) useIPAMScript(script string) {
	s.t.Helper()
	s.host.WriteFile("/run/cni/script", "#!/bin/sh\n"+script)
	s.host.Run("chmod", "+x", "/run/cni/script")
	s.host.CNIPath = append(s.host.CNIPath, "/run/cni")
}

func TestAddThatFailsAfterItsIPAMPluginLeavesNothing(t *testing.T) {
	s := newSite(t)
	s.attach("far", othernet)
	s.wantRefused(s.host.Container("web"), mynetWith(`"ipam": {"type": "static", "addresses": [{"address": "172.22.0.7/24", "gateway": "172.22.0.1"}],
		"routes": [{"dst": "198.51.100.0/24", "gw": "203.0.113.1"}]}`), sending(rig.Publish(8080, 80)), "203.0.113.1")
}

func TestAddKilledWhileItsIPAMPluginRuns(t *testing.T) {
	t.Parallel()
	for turn, next := range []string{"DEL", "ADD"} {
		t.Run("then "+next, func(t *testing.T) {
			s := newNamesSite(t)
			s.useIPAMScript(`"${CNI_PATH%%:*}/host-local" && { ! rm /run/cni/kill 2>/dev/null || kill -KILL $PPID; }`)
			conflist := mynetWith(`"ipam": {"type": "script", "subnet": "172.22.0.0/24"}`)
			s.host.WriteFile("/run/cni/kill", "")
			web := s.reborn("web", "web")
			if out := s.host.StartCall(web.Call("ADD", conflist, rig.Publish(8080, 80))).Wait(); out.ExitCode != -1 {
				t.Fatalf("the ADD was not killed: %v", out)
			}
			s.wantLeases("172.22.0.2")
			if turn == 1 {
				web.MustAdd(conflist, rig.Publish(8080, 80))
				s.wantWorking(web, 8080)
				s.wantLeases(web.IPv4.String())
			}
			s.mustInvoke(bareDel("web"))
			wantNoText(t, s.host.Snapshot().Matching("vethg", "file ").String(), "vethg", "file ")
		})
	}
}

func TestDeadContainerOfAnIPAMPluginThatCallsHostLocalGivesWay(t *testing.T) {
	s := newNamesSite(t)
	s.useIPAMScript(`exec "${CNI_PATH%%:*}/host-local"`)
	conflist := strings.Replace(namesChain, `"host-local"`, `"script"`, 1)
	dead := s.attach("dead", conflist, rig.Publish(8080, 80))
	s.lose(dead)
	web := s.attach("web", conflist, rig.Publish(8080, 80))
	s.wantWorking(web, 8080)
	s.wantNoTraceOf(dead)
}

func TestIPAMPluginSeesTheLinkAndItsStderrIsPassedOn(t *testing.T) {
	s := newSite(t)
	s.host.WriteFile("/run/cni/looker", `#!/bin/sh
echo "looker $CNI_COMMAND: $(nsenter --net="$CNI_NETNS" ip -brief link show "$CNI_IFNAME" | tr -s ' ' | cut -d' ' -f2)" >&2
[ "$CNI_COMMAND" != ADD ] || echo '{"cniVersion": "1.1.0", "ips": [{"address": "172.22.0.9/24", "gateway": "172.22.0.1"}]}'
`)
	s.host.Sh("chmod +x /run/cni/looker; ln -s '%s' /run/cni", rig.Gangway(t))
	s.host.CNIPath = []string{"/run/cni"}
	web := s.host.Container("web")
	for _, said := range []string{"ADD: UP", "DEL: "} {
		out := s.host.StartCall(web.Call(said[:3], mynetWith(`"ipam": {"type": "looker"}`))).Wait()
		wantText(t, out.String(), "exit 0", "looker "+said)
	}
}
