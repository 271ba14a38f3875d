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

func TestHostLocalServesOneInterfaceFromTwoRangesOfASubnet(t *testing.T) {
	bothWays(t, func(_ *testing.T, s *site) {
		s.host.Container("web")
		for _, from := range []string{"172.22.0.1", "172.22.0.2"} {
			call := leaseCall("ADD", "web", "172.22.0.0/24", "")
			call.Stdin = strings.Replace(call.Stdin, `"subnet"`, fmt.Sprintf(`"rangeStart": "%[1]s0", "rangeEnd": "%[1]s9", "subnet"`, from), 1)
			s.mustInvoke(call)
		}
		s.wantLeases("172.22.0.10", "172.22.0.20")
		s.mustInvoke(leaseCall("DEL", "web", "172.22.0.0/24", ""))
		s.wantLeases()
	})
}

// A plugin for virtual machines reports an interface that is in no namespace.
func TestFirewallOpensEveryAddressOfTheResult(t *testing.T) {
	t.Parallel()
	for name, interfaces := range map[string]string{
		"no sandbox":   `{"name": "eth0"}, {"name": "eth0"}`,
		"another name": `{"name": "eth0", "sandbox": "/run/netns/web"}, {"name": "tap0", "sandbox": "vm"}`,
	} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, func(t *testing.T, s *site) {
				web := s.attach("web", chainOf(ptpEntry))
				web.Blocked(s.internet.Port(443)...)
				firewall := chainOf(fmt.Sprintf(`{"type": "firewall", "iptablesAdminChainName": "OPS", "prevResult": {"cniVersion": "1.1.0",
					"interfaces": [%s], "ips": [{"interface": 0, "address": "%s/24"}, {"interface": 1, "address": "%s/64"}]}}`, interfaces, web.IPv4, web.IPv6))
				s.mustInvoke(web.Call("ADD", firewall))
				s.wantEgress(web)
				s.mustInvoke(web.Call("CHECK", firewall))
				s.host.Sh("iptables -A OPS -j DROP; ip6tables -A OPS -j DROP")
				web.Blocked(s.internet.Port(443)...)
				s.mustInvoke(web.Call("DEL", firewall))
			})
		})
	}
}

func TestDoctorAcceptsAnAttachmentOfTheHostItself(t *testing.T) {
	s := newSite(t)
	s.mustInvoke(rig.Call{
		Plugin: "gangway", Command: "ADD", ContainerID: "host", NetNS: "/proc/self/ns/net", IfName: "mgmt0",
		Stdin: `{"cniVersion": "1.0.0", "name": "mynet", "ipam": {}}`, Env: []string{"CNI_NETNS_OVERRIDE=1"},
	})
	wantText(t, s.host.MustGangway("doctor"), "1 attachment: no faults")
}

// Rootless podman and nested nodes run the plugins in a network namespace of their own.
func TestTwoHostNamespacesShareTheStateFolder(t *testing.T) {
	t.Parallel()
	for name, conflist := range map[string]string{"as gangway": mynet, "under the names": namesChain} {
		for _, run := range []string{"one /run", "a /run each"} {
			t.Run(name+", "+run, func(t *testing.T) {
				s := newNamesSite(t)
				nested := s.host.Container("nested")
				wrapper := []string{"nsenter", "--net=" + nested.NetNS}
				if run == "a /run each" {
					s.host.Sh("mkdir -p /run/gangway /run/nested")
					wrapper = append(wrapper, "unshare", "--mount", "sh", "-c", `mount --bind /run/nested /run/gangway && exec "$0"`)
				}
				other := strings.NewReplacer("mynet", "inner", "172.22", "172.23", "fd00:22", "fd00:23").Replace(conflist)
				twin := s.reborn("web", "twin")
				callNested := func(verb string) {
					t.Helper()
					call := twin.Call(verb, other)
					call.Wrapper = wrapper
					s.mustInvoke(call)
				}

				callNested("DEL")
				web := s.attach("web", conflist, rig.Publish(8080, 80))
				wantUntouched := func() {
					t.Helper()
					s.wantLeases(web.IPv4.String(), web.IPv6.String())
					web.MustCheck(conflist, rig.Publish(8080, 80))
					s.wantWorking(web, 8080)
				}
				callNested("DEL")
				wantUntouched()
				callNested("ADD")
				twin.IPv4, twin.IPv6 = addressesInside(twin)
				nested.ReachesAll(twin.Port(80), "twin")
				wantUntouched()

				web.MustDel(conflist)
				web.MustDel(conflist)
				s.host.MustGangway("gc")
				s.wantLeases()
				wantText(t, s.host.ReadFile("/var/lib/cni/networks/inner/"+twin.IPv4.String()), "web")
				callNested("CHECK")
				web.MustAdd(conflist, rig.Publish(8080, 80))
				callNested("DEL")
				wantUntouched()
				web.MustDel(conflist)
				wantNoText(t, s.host.Snapshot().Matching("file ").String(), "file ")
			})
		}
	}
}

func TestTwoHostNamespacesShareOneFolderOfLeases(t *testing.T) {
	s := newSite(t)
	web, twin := s.attach("web", mynet, rig.Publish(8080, 80)), s.reborn("web", "twin")
	wrapper := []string{"nsenter", "--net=" + s.host.Container("nested").NetNS}
	for _, verb := range []string{"DEL", "ADD", "CHECK", "DEL", "DEL"} {
		call := twin.Call(verb, mynet)
		call.Wrapper = wrapper
		s.mustInvoke(call)
		s.host.MustGangway("repair")
		if verb == "DEL" {
			s.wantLeases(web.IPv4.String(), web.IPv6.String())
		} else {
			s.wantLeases(web.IPv4.String(), web.IPv4.Next().String(), web.IPv6.String(), web.IPv6.Next().String())
		}
	}
	s.wantWorking(web, 8080)
}
