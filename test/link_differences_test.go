package test

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestDefaultRouteInAnotherTable(t *testing.T) {
	s := newNamesSite(t)
	reference := s.lan.Host("reference")
	for i, route := range []string{`{"dst": "0.0.0.0/0", "gw": "172.22.0.1", "table": 100}`, `{"dst": "0.0.0.0/0", "table": 100}`} {
		keys := `"bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "172.22.0.0/24", "routes": [` + route + `]}`
		defaults := func(host *rig.Host, name, conflist string) string {
			c := host.Container(fmt.Sprint(name, i))
			c.MustAdd(conflist)
			c.MustCheck(conflist)
			return c.Sh("ip route show table all default | sort")
		}
		theirs := reference.Container(fmt.Sprint("theirs", i))
		theirs.MustAdd(chainOf(`{"type": "bridge", ` + keys + `}`))
		want := theirs.Sh("ip route show table all default | sort")
		for name, conflist := range map[string]string{"bridge": chainOf(`{"type": "bridge", ` + keys + `}`), "gangway": mynetWith(keys)} {
			if got := defaults(s.host, name, conflist); got != want {
				t.Errorf("%s with %s gives\n%sand the reference\n%s", name, route, got, want)
			}
		}
	}
}

func TestSecondNetworkTakesOverEgress(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	if routes := web.MustAdd(othernet, rig.IfName("eth1")).Routes; len(routes) > 0 {
		t.Errorf("the second network reports %v", routes)
	}
	for _, addr := range s.internet.Addrs() {
		wantText(t, web.Run("ip", "route", "get", addr.String()), "dev eth0")
	}
	web.Sh("ip link set eth1 mtu 9000") // which the uplink never sees
	s.host.Diagnose().WantNone()
	web.MustDel(mynet)
	s.wantEgress(web)
	web.MustCheck(othernet, rig.IfName("eth1"))
}

func TestCheckFollowsALaterPluginsAddress(t *testing.T) {
	s := newSite(t)
	web, conflist := s.host.Container("web"), mynetWith(ipamV4)
	result, _ := json.Marshal(web.MustAdd(conflist))
	check := func(address string) error {
		call := web.Call("CHECK", conflist)
		call.Stdin = `{"prevResult": ` + strings.Replace(string(result), "172.22.0.2/24", address, 1) + "," + call.Stdin[1:]
		_, err := s.host.Invoke(call)
		return err
	}
	web.Sh("ip addr flush dev eth0; ip addr add 172.22.0.99/24 dev eth0; ip route add default via 172.22.0.1")
	if err := check("172.22.0.99/24"); err != nil {
		t.Error(err)
	}
	wantCNIError(t, check("172.22.0.2/24"), "172.22.0.2/24")
	wantCNIError(t, check("172.22.0.98/24"), "172.22.0.98/24")
}

func TestNetnsOverride(t *testing.T) {
	s := newNamesSite(t)
	for _, plugin := range []string{"gangway", "bridge", "loopback"} {
		call := rig.Call{
			Plugin: plugin, Command: "ADD", ContainerID: "host", NetNS: "/proc/self/ns/net", IfName: "mgmt0",
			Stdin: `{"cniVersion": "1.0.0", "name": "mynet", "ipam": {}}`,
		}
		_, err := s.host.Invoke(call)
		wantCNIError(t, err, "host's own")
		call.Env = []string{"CNI_NETNS_OVERRIDE=True"}
		for _, call.Command = range []string{"ADD", "CHECK", "DEL"} {
			s.mustInvoke(call)
			if has := strings.Contains(s.host.Run("ip", "link"), "mgmt0"); has != (plugin != "loopback" && call.Command != "DEL") {
				t.Errorf("%s: after %s, that the host has mgmt0 is %v", plugin, call.Command, has)
			}
		}
	}
	wantText(t, s.host.Run("ip", "link", "show", "lo"), "UP")
}

func addReadOnly(host *rig.Host, c *rig.Container, conflist string) rig.Output {
	call := c.Call("ADD", conflist, rig.Publish(8080, 80))
	call.Wrapper = []string{"unshare", "--mount", "sh", "-ec", `mount --bind -o ro /proc/sys /proc/sys; exec "$0"`}
	out := host.StartCall(call).Wait()
	if out.ExitCode == 0 {
		c.IPv4, c.IPv6 = addressesInside(c)
	}
	return out
}

func TestReadOnlySysctls(t *testing.T) {
	s := newSite(t)
	web := s.host.Container("web")
	web.Serve(80)
	wantCNIError(t, addReadOnly(s.host, web, mynet).CNIError(), "forward", "read-only")

	s.host.SetSysctl("ipv4/ip_forward", "1")
	s.host.SetSysctl("ipv6/conf/all/forwarding", "1")
	out := addReadOnly(s.host, web, mynet)
	if err := out.CNIError(); err != nil {
		t.Fatal(err)
	}
	wantText(t, out.Stderr, "gw-mynet.accept_ra", "gw-mynet.route_localnet", "eth0.accept_ra=0 in the container")
	s.wantWorking(web, 8080)
	if got := s.host.Sysctl("ipv4/conf/gw-mynet/route_localnet"); got != "0" {
		t.Errorf("route_localnet is %s", got)
	}
}

// The bridge's accept_ra cannot be turned off, so a rule has to stand in for it.
func TestReadOnlySysctlsLetNoContainerSteerTheHost(t *testing.T) {
	s := newSite(t)
	s.host.SetSysctl("ipv4/ip_forward", "1")
	web := s.host.Container("web")
	if err := addReadOnly(s.host, web, mynetWith(ipamV4)).CNIError(); err != nil {
		t.Fatal(err)
	}
	eth0 := newTap(t, web.Node, "eth0")
	// From fe80::1 to all nodes: "I am a router for 1,800 seconds".
	advert, _ := hex.DecodeString("333300000001" + hex.EncodeToString(eth0.mac) + "86dd" + "6000000000103aff" +
		"fe800000000000000000000000000001" + "ff020000000000000000000000000001" + "86003527400007080000000000000000")
	steered := func() bool {
		if _, err := eth0.socket.Write(advert); err != nil {
			t.Fatal(err)
		}
		s.wantEgress(web) // the advertisement is ahead of these packets
		return strings.Contains(s.host.Run("ip", "-6", "route"), "via fe80::1")
	}
	if steered() {
		t.Error("the host took the container for its router")
	}
	s.host.Sh("nft flush chain inet gangway guard")
	if !steered() {
		t.Error("the control has no effect")
	}
}

func TestWatcherMendsSysctlsAfterUdev(t *testing.T) {
	s := newSite(t)
	w := startWatcher(t, s.host)
	s.attach("web", mynet, rig.Publish(8080, 80))
	// The second comes when every event of the ADD has long been looked at.
	for range 2 {
		s.host.SetSysctl("ipv4/conf/gw-mynet/route_localnet", "0")
		w.awaitText("route_localnet")
	}
	s.host.Reaches(rig.TCP(rig.Localhost4, 8080), "web")
}

func TestNetworkManagersHearOfGangwaysBridgesOnly(t *testing.T) {
	s := newSite(t)
	s.host.Sh("ip link add br7 up type bridge; ip link add cni0 up type bridge")
	for i, bridge := range []string{"mine", "br7", "cni0"} {
		conflist := rig.Conflist(bridge, fmt.Sprintf(`"bridge": %q, "ipam": {"subnet": "172.22.%d.0/24"}`, bridge, i))
		s.attach(bridge, conflist).MustDel(conflist)
	}
	// This one was to be the LAN, and its manager has not made it yet.
	early := rig.Conflist("early", `"bridge": "br0", "isGateway": false, "ipam": {"subnet": "172.22.9.0/24"}`)
	s.attach("early", early).MustDel(early)
	const files = "/run/systemd/network/* /run/NetworkManager/conf.d/*"
	wantListed := func() {
		t.Helper()
		wantText(t, s.host.Sh("cat "+files), "\nName=cni0 mine\n", "match-device=interface-name:=cni0,interface-name:=mine\n")
	}
	wantListed()
	s.host.Sh("rm " + files)
	s.host.MustGangway("repair")
	wantListed()
	s.host.MustGangway("uninstall")
	if left := s.host.Sh("find /run/systemd /run/NetworkManager -type f"); left != "" {
		t.Errorf("uninstall left %s", left)
	}
}
