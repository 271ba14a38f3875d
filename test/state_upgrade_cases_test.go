//go:build upgrade

package test

import (
	"path/filepath"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// useReleased makes an earlier release the plugin that the host's calls find.
func (s *site) useReleased(version string) {
	s.host.CNIPath = []string{filepath.Dir(rig.Released(s.t, version))}
}

// 0.1.0 masqueraded the whole subnet, the VMs in it too.
func TestUpgradeNarrowsASharedBridge(t *testing.T) {
	s := newOpenSite(t)
	vm := s.hypervisor()
	s.useReleased("0.1.0")
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	wantSeenAs(t, vm.Reaches(rig.TCP(s.client.IPv4, 80), "client"), s.host.Node)

	s.host.CNIPath = nil
	web.MustCheck(mynet)
	s.host.MustGangway("repair")
	s.wantLeftAlone(vm)
	s.wantWorking(web, 8080)
	web.MustCheck(mynet)
}

// 0.1.0 took such a name. Its lease has the bytes, and its record U+FFFD in their place.
func TestUpgradeFreesTheLeaseOfAnInterfaceNameThatIsNotUTF8(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*site, *rig.Container){
		"DEL":    func(s *site, c *rig.Container) { s.mustInvoke(c.Call("DEL", mynet, rig.IfName(notUTF8))) },
		"detach": func(s *site, c *rig.Container) { s.host.MustGangway("detach", c.ID) },
		"gc": func(s *site, c *rig.Container) {
			c.Run("ip", "link", "del", notUTF8)
			s.host.MustGangway("gc")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.useReleased("0.1.0")
			web := s.attach("web", mynet, rig.IfName(notUTF8), rig.Publish(8080, 80))
			s.wantWorking(web, 8080)
			s.host.CNIPath = nil
			end(s, web)
			if left := s.host.Snapshot().Matching("vethg", "file "); len(left) > 0 {
				t.Errorf("left:\n%s", left)
			}
		})
	}
}
