//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func (s *walledSite) wantSources(zone, want string) {
	s.t.Helper()
	if got := strings.TrimSpace(s.host.Sh("firewall-cmd --zone %s --list-sources | xargs -n1 | sort | xargs", zone)); got != want {
		s.t.Errorf("zone %s has the sources %q, want %q", zone, got, want)
	}
}

const walledSubnets = "172.22.0.0/24 fd00:22::/64"

func TestFirewalld(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nftables", "iptables"} {
		t.Run(backend, func(t *testing.T) { eachFirewalld(t, backend, testReload) })
	}
}

func testReload(t *testing.T, s *walledSite) {
	conflist := walledNetwork()
	web := s.attach("web", conflist, rig.Publish(8080, 80))
	s.wantThrough(web)
	s.wantSources("trusted", walledSubnets)
	s.wantWalled(s.client)
	s.routeTo(s.client, web)
	s.client.Blocked(web.Port(80)...)

	for name, cure := range map[string]func(){
		"ADD":    func() { s.attach("next", conflist) },
		"repair": func() { s.host.MustGangway("repair") },
	} {
		t.Log("a reload, and then", name)
		s.host.Run("firewall-cmd", "--reload")
		s.wantNoEgress(web)
		if web.Check(conflist) == nil {
			t.Error("CHECK passes after a reload")
		}
		cure()
		s.wantThrough(web)
		s.wantSources("trusted", walledSubnets)
		web.MustCheck(conflist)
	}
}

func TestFirewalldAndTheWatcher(t *testing.T) {
	t.Parallel()
	for name, start := range firewallds {
		t.Run(name, func(t *testing.T) {
			s := newWalledSite(t)
			web := s.attach("web", walledNetwork(), rig.Publish(8080, 80))
			s.host.Start(exec.Command(rig.Gangway(t), "repair", "--watch"))
			start(s.host, "nftables")
			s.wantWalled(s.client)
			s.wantThrough(web)
			s.host.Run("firewall-cmd", "--reload")
			s.wantThrough(web)
			s.wantSources("trusted", walledSubnets)
		})
	}
}

// followRecipe runs the commands in docs/firewall.md that contain text, as that page says to.
func (s *walledSite) followRecipe(text string) {
	s.t.Helper()
	s.host.Run("sh", "-ec", rig.Recipe(s.t, "firewall.md", text)+"firewall-cmd --reload")
	s.host.MustGangway("repair")
}

func TestFirewalldZoneAndBackend(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		before := s.host.Snapshot()
		if _, err := s.host.Container("lost").Add(walledNetwork(`"firewalldZone": "nowhere"`)); err == nil || !strings.Contains(err.Error(), "no such zone") {
			t.Errorf("ADD with an unknown zone: %v", err)
		}
		if diff := before.Matching("link", "addr", "file", "gangway").Diff(s.host.Snapshot().Matching("link", "addr", "file", "gangway")); diff != "" {
			t.Errorf("the refused ADD left:\n%s", diff)
		}

		web := s.attach("web", walledNetwork(`"backend": "iptables"`), rig.Publish(8080, 80))
		s.wantSources("trusted", "")
		s.wantNoEgress(web)

		s.attach("second", walledNetwork(`"backend": "firewalld"`))
		s.wantSources("trusted", walledSubnets)
		s.wantThrough(web)
		if rules := s.host.IptablesSave("iptables"); strings.Contains(rules, "GANGWAY") {
			t.Errorf("backend firewalld has iptables rules:\n%s", rules)
		}
		s.host.Serve(2380)
		web.ReachesAll(s.host.Port(2380), "host")

		// The recipe in docs/firewall.md for a zone that keeps containers from the host.
		s.followRecipe("--new-zone containers")
		s.wantSources("trusted", walledSubnets)
		s.attach("third", walledNetwork(`"firewalldZone": "containers"`))
		s.wantSources("trusted", "")
		s.wantSources("containers", walledSubnets)
		s.wantThrough(web)
		web.Blocked(s.host.Port(2380)...)

		// A reload empties the admin chain, but for firewalld's own direct rules.
		s.host.Sh("iptables -A CNI-ADMIN -p sctp -j DROP")
		s.host.Run("sh", "-ec", strings.ReplaceAll(rig.Recipe(t, "firewall.md", "--direct --add-chain"), "ipv4", "ipv6"))
		s.followRecipe("--direct --add-chain")
		for _, addr := range s.lan.Internet.Addrs() {
			web.Reaches(rig.TCP(addr, 443), "internet")
			web.Blocked(rig.UDP(addr, 443))
		}
		if rules := s.host.IptablesSave("iptables"); strings.Contains(rules, "sctp") {
			t.Errorf("a rule added by hand outlived the reload:\n%s", rules)
		}
	})
}

func TestFirewalldAndAdmittedSources(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		far := &walledSite{t, s.lan, s.lan.Host("far"), s.client}
		const cluster = `"clusterCIDRs": ["172.16.0.0/12", "fd00::/16"]`
		web := s.attach("web", walledNetwork(cluster, fmt.Sprintf(`"ingressCIDRs": ["%s/32", "%s/128"]`, far.host.IPv4, far.host.IPv6)), rig.Publish(8080, 80))
		pod := far.attach("pod", rig.Conflist("mynet", cluster+`, "ipam": {"ranges": [[{"subnet": "172.23.0.0/24"}], [{"subnet": "fd00:23::/64"}]]}`))
		s.routeTo(far.host.Node, web)
		s.routeTo(s.client, web)
		far.routeTo(s.host.Node, pod)

		s.wantThrough(web)
		for _, pair := range [][2]*rig.Container{{web, pod}, {pod, web}} {
			for i, target := range pair[1].Port(80) {
				if seen := pair[0].Reaches(target, pair[1].Name); seen != pair[0].Addrs()[i/2] {
					t.Errorf("%s saw %s as %v", pair[1].Name, pair[0].Name, seen)
				}
			}
		}

		// ingressCIDRs needs the recipe in docs/firewall.md, which opens nothing else.
		far.host.Blocked(web.Port(80)...)
		s.followRecipe("--new-policy containers-in")
		far.host.ReachesAll(web.Port(80), "web")
		s.client.Blocked(web.Port(80)...)
		s.wantWalled(far.host.Node)

		// A NodePort on the other node, which hides the client behind the node's address.
		far.host.Run("nft", fmt.Sprintf(`table inet proxy {
		chain services { type nat hook prerouting priority -100; th dport 30080 meta l4proto { tcp, udp } dnat ip to %s:80; th dport 30080 meta l4proto { tcp, udp } dnat ip6 to [%s]:80; }
		chain masquerading { type nat hook postrouting priority 100; ct status dnat masquerade; }
	}`, web.IPv4, web.IPv6))
		s.client.ReachesAll(far.host.Port(30080), "web")
	})
}

func TestFirewalldAndABridgeThatIsNotRouted(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		if s.host.Try("test", "-d", "/proc/sys/net/bridge").ExitCode != 0 {
			t.Skip("br_netfilter is not loaded, and loading it would change the real machine; run: sudo modprobe br_netfilter")
		}
		s.host.SetSysctl("bridge/bridge-nf-call-iptables", "1")
		s.host.SetSysctl("bridge/bridge-nf-call-ip6tables", "1")
		conflist := walledNetwork(`"isGateway": false, "ipMasq": false`)
		web, db := s.attach("web", conflist), s.attach("db", conflist)
		s.wantSources("trusted", "")
		// As on a LAN, the host has a route, without which firewalld's IPv6_rpfilter drops everything.
		s.host.Sh("ip route add fd00:22::/64 dev gw-mynet")
		web.Blocked(db.Port(80)...)
		s.host.Sh("firewall-cmd --permanent --zone public --add-interface gw-mynet; firewall-cmd --reload")
		s.host.MustGangway("repair")
		web.ReachesAll(db.Port(80), "db")
	})
}

func TestFirewalldTrustsOnlyTheContainersOfASharedBridge(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		// With no MAC of its own, the bridge could take the VM's port's, and web would keep the old one.
		s.host.Sh("ip link add virbr0 address 52:54:00:00:00:01 up type bridge; ip link add vx0 master virbr0 type vxlan id 1 dstport 4789")
		conflist := walledNetwork(`"bridge": "virbr0", "isGateway": true, "ipMasq": true, "ingressPolicy": "published"`)
		web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist)
		db.MustDel(conflist)
		s.wantSources("trusted", "172.22.0.2/32 fd00:22::2/128")
		s.wantThrough(web)

		vm := s.host.Container("vm")
		s.host.Sh("ip link add vnet0 master virbr0 up type veth peer name eth0 netns vm")
		vm.Sh(`ip link set eth0 up; ip addr add 172.22.0.99/24 dev eth0; ip addr add fd00:22::99/64 dev eth0 nodad
		ip route add default via 172.22.0.1; ip route add default via fd00:22::1`)
		s.host.Serve(22)
		web.ReachesAll(s.host.Port(22), s.host.Name)
		s.wantWalled(vm.Node)
		s.host.Sh("firewall-cmd --add-port 22/tcp --add-port 22/udp")
		vm.ReachesAll(s.host.Port(22), s.host.Name)
	})
}

func TestFirewalldAfterTheReference(t *testing.T) {
	eachFirewalld(t, "nftables", func(t *testing.T, s *walledSite) {
		s.host.WriteFile("/run/old.conflist", rig.Chain("1.0.0", "mynet",
			`{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "172.22.0.0/24"}}`,
			`{"type": "firewall", "backend": "firewalld"}`))
		first, second := s.attach("first", s.host.ReadFile("/run/old.conflist")), s.attach("second", s.host.ReadFile("/run/old.conflist"))
		s.wantSources("trusted", "172.22.0.2/32 172.22.0.3/32")

		migrated := s.host.MustGangway("migrate", "/run/old.conflist")
		fresh := s.attach("fresh", migrated)
		first.MustDel(migrated)
		s.wantSources("trusted", "172.22.0.0/24 172.22.0.3/32")
		for _, c := range []*rig.Container{second, fresh} {
			c.ReachesAll(rig.Targets(443, s.lan.Internet.IPv4), "internet")
		}
	})
}
