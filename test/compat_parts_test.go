package test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// bothWays runs a story on the reference's binaries, which shows that it asks
// for what they do, and then on gangway's.
func bothWays(t *testing.T, story func(*testing.T, *site)) {
	t.Parallel()
	for _, plugins := range []string{"reference", "names"} {
		t.Run(plugins, func(t *testing.T) {
			s := newNamesSite(t)
			if plugins == "reference" {
				useReference(t, s.host)
			}
			story(t, s)
		})
	}
}

// leaseCall calls host-local by itself, for one range of mynet.
func leaseCall(command, id, subnet, members string) rig.Call {
	return rig.Call{
		Plugin: "host-local", Command: command, ContainerID: id, NetNS: "/run/netns/" + id, IfName: "eth0",
		Stdin: fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "mynet", %s "ipam": {"type": "host-local", "subnet": %q}}`, members, subnet),
	}
}

func (s *site) wantLeases(want ...string) {
	s.t.Helper()
	var got []string
	for name := range strings.FieldsSeq(s.host.Run("ls", mynetLeases)) {
		if _, err := netip.ParseAddr(name); err == nil {
			got = append(got, name)
		}
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		s.t.Errorf("the leases are %v, want %v", got, want)
	}
}

func TestHostLocalFreesLeasesAtAGCWithANullList(t *testing.T) {
	bothWays(t, func(_ *testing.T, s *site) {
		for _, members := range []string{`"cni.dev/valid-attachments": null,`, ""} {
			s.mustInvoke(leaseCall("ADD", "gone", "172.22.0.0/24", ""))
			s.mustInvoke(leaseCall("GC", "", "172.22.0.0/24", members))
			s.wantLeases()
		}
	})
}

func TestHostLocalSparesTheLivingAtAGCWithANullList(t *testing.T) {
	s := newNamesSite(t)
	web := s.attach("web", namesChain, rig.Publish(8080, 80))
	routed := s.attach("routed", chainOf(ptpEntry, firewallEntry))
	s.mustInvoke(leaseCall("ADD", "gone", "172.22.0.0/24", ""))
	s.mustInvoke(leaseCall("GC", "", "172.22.0.0/24", `"cni.dev/valid-attachments": null,`))
	s.wantLeases(web.IPv4.String(), routed.IPv4.String(), web.IPv6.String(), routed.IPv6.String())
	s.wantPublished(web, 8080)
}

func TestHostLocalServesOneInterfaceFromASecondRange(t *testing.T) {
	bothWays(t, func(t *testing.T, s *site) {
		s.host.Container("web")
		subnets := []string{"172.22.0.0/24", "fd00:22::/64", "172.23.0.0/24"}
		for _, subnet := range subnets {
			s.mustInvoke(leaseCall("ADD", "web", subnet, ""))
		}
		s.host.MustGangway("repair")
		s.wantLeases("172.22.0.2", "172.23.0.2", "fd00:22::2")
		for _, subnet := range subnets {
			s.mustInvoke(leaseCall("CHECK", "web", subnet, ""))
			if _, err := s.host.Invoke(leaseCall("ADD", "web", subnet, "")); err == nil {
				t.Errorf("a second address was given from %s", subnet)
			}
		}
		s.mustInvoke(leaseCall("DEL", "web", subnets[0], ""))
		s.wantLeases()
	})
}
