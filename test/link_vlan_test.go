package test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/test/rig"
)

func hasVLANs(host *rig.Host) bool {
	return host.Try("sh", "-c", "ip link add probe type bridge vlan_filtering 1 && ip link del probe").ExitCode == 0
}

func newVLANSite(t *testing.T) *site {
	s := newSite(t)
	if !hasVLANs(s.host) {
		t.Skip("this kernel's bridges have no VLANs; make test-kernels runs this test on Debian's")
	}
	return s
}

// vlansOf lists the VLANs of c's port, as in "7 PVID Egress Untagged 10-12".
func (s *site) vlansOf(c *rig.Container) string {
	_, listed, _ := strings.Cut(s.host.Run("bridge", "-compressvlans", "vlan", "show", "dev", attachmentName(c.ID)), attachmentName(c.ID))
	return strings.Join(strings.Fields(listed), " ")
}

func TestVLANGateway(t *testing.T) {
	s := newVLANSite(t)
	red := rig.Conflist("red", `"bridge": "br7", "vlan": 7, `+ipamDual)
	blue := rig.Conflist("blue", `"bridge": "br7", "vlan": 8, "ipam": {"subnet": "172.23.0.0/24"}`)
	web := s.host.Container("web")
	web.Serve(80)
	if links := web.MustAdd(red, rig.Publish(8080, 80)).Interfaces; len(links) != 4 || links[3].Name != "br7.7" {
		t.Errorf("interfaces %v, want br7.7 as the fourth", links)
	}
	web.ReachesAtOnce(rig.TCP(s.internet.IPv6, 443), "internet")
	db := s.attach("db", blue)
	s.wantWorking(web, 8080)
	s.wantEgress(db)
	s.host.Reaches(rig.TCP(rig.Localhost4, 8080), "web")
	web.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
	db.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
	db.Blocked(rig.TCP(web.IPv4, 80))
	s.host.Diagnose().WantNone()

	s.host.Sh("ip link del br7")
	wantCNIError(t, web.Check(red), "br7")
	s.host.MustGangway("repair")
	s.wantWorking(web, 8080)

	s.host.Sh("rm -rf /run/gangway; " + wipeState)
	s.host.MustGangway("repair")
	s.wantWorking(web, 8080)
	s.host.Sh("bridge vlan add dev %s vid 8", attachmentName("web"))
	wantCNIError(t, web.Check(red), "VLANs")
	s.host.MustGangway("repair")
	web.MustCheck(red)

	// The gateway cannot leave a VLAN that has containers.
	moved := strings.Replace(red, `"vlan": 7`, `"vlan": 9`, 1)
	next := s.host.Container("next")
	s.wantRefused(next, moved, nil, "br7.7", "container web")
	web.MustDel(red)
	next.MustAdd(moved)
	s.wantEgress(next)
	wantNoText(t, s.host.Run("ip", "link"), "br7.7")
}

func TestVLANGatewayWithBridgeNetfilter(t *testing.T) {
	s := newVLANSite(t)
	s.host.Sh("[ -e /proc/sys/net/bridge ] || $(cat /proc/sys/kernel/modprobe) br_netfilter")
	s.host.SetSysctl("bridge/bridge-nf-call-iptables", "1")
	s.host.SetSysctl("bridge/bridge-nf-call-ip6tables", "1")
	s.host.SetSysctl("ipv4/conf/default/rp_filter", "2") // as systemd sets it
	conflist := mynetWith(`"vlan": 7, "ipspoofchk": true`, ipamDual)
	web, neighbour := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("neighbour", conflist)
	s.wantWorking(web, 8080)
	neighbour.ReachesAll(web.Port(80), "web")
	neighbour.ReachesAll(s.host.Port(8080), "web")
	web.ReachesAll(s.host.Port(8080), "web")
	s.host.Reaches(rig.TCP(rig.Localhost4, 8080), "web")
}

func TestVLANPortsMatchTheReference(t *testing.T) {
	s := newVLANSite(t)
	reference := s.lan.Host("reference")
	useNames(t, s.host)
	for i, keys := range []string{
		`"vlan": 7`,
		`"vlan": 7, "preserveDefaultVlan": true`,
		`"vlanTrunk": [{"id": 20}, {"minID": 10, "maxID": 12}, {"minID": 4094, "maxID": 4094}]`,
		`"vlan": 7, "vlanTrunk": [{"minID": 10, "maxID": 12}], "preserveDefaultVlan": true`,
	} {
		conflist := rig.Chain("1.0.0", "mynet", `{"type": "bridge", `+keys+`}`)
		name := fmt.Sprint("c", i)
		ours := s.attach(name, conflist)
		veth := reference.Container(name).MustAdd(conflist).Interfaces[1].Name
		_, want, _ := strings.Cut(reference.Run("bridge", "-compressvlans", "vlan", "show", "dev", veth), veth)
		if got, want := s.vlansOf(ours), strings.Join(strings.Fields(want), " "); got != want || got == "" {
			t.Errorf("%s: the port has %q, and the reference's %q", keys, got, want)
		}
		ours.MustCheck(conflist)
	}
}

func TestVLANGatewayOfTheReferenceIsKept(t *testing.T) {
	s := newVLANSite(t)
	bridge := strings.Replace(bridgeV4Entry, `"ipam"`, `"vlan": 7, "ipMasq": true, "ipam"`, 1)
	useReference(t, s.host)
	old := s.attach("old", chainOf(bridge))
	useNames(t, s.host)
	chain := chainOf(bridge, firewallEntry, portmapEntry)
	web := s.attach("web", chain, rig.Publish(8080, 80))
	wantText(t, s.host.Run("ip", "link", "show", "type", "veth"), "cni0.7")
	s.wantWorking(web, 8080)
	old.Reaches(rig.TCP(web.IPv4, 80), "web")
	web.MustCheck(chain)
}

func TestVLANTrunk(t *testing.T) {
	s := newVLANSite(t)
	layer2 := func(name, keys string, addr int) *rig.Container {
		c := s.attach(name, mynetWith(keys, `"ipam": {}`))
		c.Sh("ip addr add 172.22.0.%d/24 dev eth0", addr)
		return c
	}
	layer2("in", `"vlan": 11`, 11)
	layer2("out", `"vlan": 13`, 13)
	trunk := s.attach("trunk", mynetWith(`"vlanTrunk": [{"minID": 10, "maxID": 12}], "ipam": {}`))
	for _, id := range []int{11, 13} {
		trunk.Sh("ip link add link eth0 name v%[1]d up type vlan id %[1]d; ip addr add 172.22.0.2 peer 172.22.0.%[1]d dev v%[1]d", id)
	}
	trunk.Reaches(rig.TCP(netip.MustParseAddr("172.22.0.11"), 80), "in")
	trunk.Blocked(rig.TCP(netip.MustParseAddr("172.22.0.13"), 80))

	before := s.vlansOf(trunk)
	s.host.Sh("rm -rf /run/gangway; " + wipeState)
	s.host.MustGangway("repair")
	s.host.Sh("ip link set %s nomaster", attachmentName("trunk"))
	s.host.MustGangway("repair")
	if after := s.vlansOf(trunk); after != before {
		t.Errorf("the port has %q, and had %q", after, before)
	}
}

func TestVLANOnSomeoneElsesBridge(t *testing.T) {
	s := newVLANSite(t)
	s.host.Sh("ip link add br7 up type bridge; ip link add vm master br7 type veth peer name vm0")
	web, conflist := s.host.Container("web"), mynetWith(`"bridge": "br7", "vlan": 7`, ipamV4)
	s.wantRefused(web, conflist, nil, "vlan_filtering", "vm")
	s.host.Sh("ip link set br7 type bridge vlan_filtering 1")
	web.MustAdd(conflist)
	s.wantEgress(web)
	web.MustDel(conflist)
	s.host.MustGangway("uninstall")
	wantNoText(t, s.host.Run("ip", "link"), "br7.7")
}

func TestKernelWithoutVLANsIsNamed(t *testing.T) {
	s := newSite(t)
	if hasVLANs(s.host) {
		t.Skip("this kernel has VLANs")
	}
	for _, ipam := range []string{ipamV4, `"ipam": {}`} {
		web := s.host.Container(fmt.Sprint("web", len(ipam)))
		if code := s.wantRefused(web, mynetWith(`"vlan": 7`, ipam), nil, "CONFIG_BRIDGE_VLAN_FILTERING"); code != types.ErrPluginNotAvailable {
			t.Errorf("code %d, want %d", code, types.ErrPluginNotAvailable)
		}
	}
}
