//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// piholeNetwork is the network of a Pi-hole: its web page and DNS on their own
// ports, and one port that Nomad picks.
const piholeNetwork = `
	mode = "cni/mynet"
	port "http" {
		static = 80
		to     = 80
	}
	port "dns" {
		static = 53
		to     = 53
	}
	port "metrics" { to = 9617 }
`

// mynetClient makes a client with gangway and the example's conflist.
func (c *nomadCluster) mynetClient(name string) *nomadClient {
	c.t.Helper()
	n := c.newClient(name)
	n.install("--conflist", rig.Path(c.t, "conflist-examples", "nomad.conflist"))
	return n
}

// servePihole answers on piholeNetwork's ports, and on one that is not published.
func servePihole(a *nomadAlloc) *nomadAlloc {
	a.Serve(80, 53, 9617, 4711)
	return a
}

// wantPiholeWorks checks egress, and each published port from everywhere.
func wantPiholeWorks(t *testing.T, pihole *nomadAlloc, laptop *rig.Node) {
	t.Helper()
	host, internet := pihole.client, pihole.client.cluster.Internet
	for _, target := range rig.Targets(443, internet.IPv4) {
		if seen := pihole.Reaches(target, internet.Name); seen != host.IPv4 {
			t.Errorf("%v sees %s, want the host's address", target, seen)
		}
	}
	for _, port := range []int{80, 53, pihole.ports["metrics"]} {
		for _, target := range rig.Targets(port, host.IPv4) {
			if seen := laptop.Reaches(target, pihole.Name); seen != laptop.IPv4 {
				t.Errorf("%v sees %s, want the laptop's address", target, seen)
			}
		}
		host.ReachesAll(rig.Targets(port, host.IPv4, rig.Localhost4), pihole.Name)
		pihole.ReachesAll(rig.Targets(port, host.IPv4), pihole.Name)
	}
}

func TestNomadPihole(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.mynetClient("host"), c.Client("laptop")
		before := host.Snapshot()
		host.start()
		pihole := servePihole(host.run("pihole", piholeNetwork))
		wantPiholeWorks(t, pihole, laptop)
		host.Diagnose().WantNone()
		host.Diagnose("--port", "53").WantNone()

		t.Log("what is not published stays closed, even to a neighbour with a route")
		laptop.Sh("ip route add 172.22.0.0/16 via %s", host.IPv4)
		host.ReachesAll(pihole.Port(4711), "pihole")
		laptop.Blocked(append(pihole.Port(4711), rig.Targets(4711, host.IPv4)...)...)

		t.Log("the client restarts, and with no bridge plugin sends no CHECK")
		conn := laptop.Dial(rig.TCP(host.IPv4, 80))
		host.stop()
		host.start()
		pihole.restored()
		if _, err := conn.Ask(nomadPatience); err != nil {
			t.Errorf("a connection did not outlast the restart: %v", err)
		}
		wantPiholeWorks(t, pihole, laptop)

		t.Log("gangway cannot be uninstalled until the job has stopped, and then nothing is left")
		if out := host.Gangway("uninstall"); out.ExitCode != 1 {
			t.Errorf("uninstall with a job running: %v", out)
		}
		pihole.stop()
		laptop.Blocked(rig.Targets(53, host.IPv4)...)
		host.MustGangway("uninstall")
		host.Run("iptables", "-X", "NOMAD-ADMIN") // the operator's, and never deleted
		host.Unchanged(before)
		if left := host.Run("find", host.binDir, host.confDir, "-mindepth", "1"); left != "" {
			t.Errorf("uninstall left:\n%s", left)
		}
	})
}

// Nomad 1.11 sends CHECK when a client restarts, if a plugin named bridge is
// installed, and 1.6 never does.
func TestNomadRestartAfterAFirewallFlush(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.mynetClient("host"), c.Client("laptop")
		host.addReference("bridge")
		host.start()
		pihole := servePihole(host.run("pihole", piholeNetwork))
		laptop.ReachesAll(rig.Targets(53, host.IPv4), "pihole")

		host.stop()
		host.Run("nft", "flush", "ruleset")
		host.DropForward()
		laptop.Blocked(rig.Targets(53, host.IPv4)...)
		host.start()
		pihole.restored()
		if c.release == "1.6" {
			laptop.Blocked(rig.Targets(53, host.IPv4)...)
			host.MustGangway("repair")
		}
		wantPiholeWorks(t, pihole, laptop)
		pihole.stop()
	})
}

func TestNomadReboot(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.mynetClient("host"), c.Client("laptop")
		host.start()
		before := host.run("pihole", piholeNetwork)

		host.reboot()
		pihole := servePihole(host.await("pihole"))
		if pihole.id != before.id {
			t.Errorf("allocation %s was replaced by %s", before.id, pihole.id)
		}
		wantPiholeWorks(t, pihole, laptop)
		pihole.stop()
	})
}

// In an update, Nomad sends the new allocation's ADD and the old one's DEL in
// either order.
func TestNomadStaticPortsSurviveUpdates(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.mynetClient("host"), c.Client("laptop")
		host.start()
		pihole := host.run("pihole", piholeNetwork)
		for i := range 3 {
			pihole = pihole.update(piholeNetwork + fmt.Sprintf(`port "added%d" {}`, i))
		}
		wantPiholeWorks(t, servePihole(pihole), laptop)
		pihole.stop()
	})
}

func TestNomadFixedAddressSurvivesAnUpdate(t *testing.T) {
	t.Parallel()
	c := newNomadCluster(t, "1.11")
	host, laptop := c.mynetClient("host"), c.Client("laptop")
	host.start()
	const fixed = "172.22.0.53"
	network := piholeNetwork + fmt.Sprintf("cni {\n args = { IP = %q }\n}\n", fixed)

	first := host.run("pihole", network)
	second := servePihole(first.update(network + `port "added" {}`))
	if first.IPv4.String() != fixed || second.IPv4.String() != fixed {
		t.Errorf("allocation %s had %s, and then %s has %s; want both with %s", first.id, first.IPv4, second.id, second.IPv4, fixed)
	}
	wantPiholeWorks(t, second, laptop)
	second.stop()
}

func TestNomadHostNetwork(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.mynetClient("host"), c.Client("laptop")
		private := netip.MustParseAddr("203.0.113.10")
		host.Sh("ip link add private up type bridge; ip addr add %s/24 dev private", private)
		laptop.Sh("ip route add %s via %s", private, host.IPv4)
		host.settings = `host_network "private" { cidr = "203.0.113.0/24" }`
		host.start()
		app := host.run("app", `
			mode = "cni/mynet"
			port "public" { static = 80 }
			port "admin" {
				static       = 8443
				to           = 443
				host_network = "private"
			}`)
		app.Serve(80, 443)

		for _, from := range []*rig.Node{laptop, host.Node, app.Node} {
			from.ReachesAll(rig.Targets(80, host.IPv4), "app")
			from.ReachesAll(rig.Targets(8443, private), "app")
			from.Blocked(append(rig.Targets(8443, host.IPv4), rig.Targets(80, private)...)...)
		}
		host.Blocked(rig.TCP(rig.Localhost4, 8443), rig.TCP(rig.Localhost4, 80))
		app.stop()
	})
}

// Both clients have the same subnet, and both jobs the same address.
func TestNomadTwoClients(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		left, right := c.mynetClient("left"), c.mynetClient("right")
		left.start()
		right.start()
		a, b := servePihole(left.run("a", piholeNetwork)), servePihole(right.run("b", piholeNetwork))
		for from, to := range map[*nomadAlloc]*nomadAlloc{a: b, b: a} {
			for _, target := range append(rig.Targets(53, to.client.IPv4), rig.Targets(to.ports["metrics"], to.client.IPv4)...) {
				if seen := from.Reaches(target, to.Name); seen != from.client.IPv4 {
					t.Errorf("%s sees %s as %s, want its host's address", to.Name, from.Name, seen)
				}
			}
		}
	})
}

// The steps of docs/nomad.md.
func TestNomadExampleJob(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.mynetClient("host"), c.Client("laptop")
		host.start()
		// Nomad 1.6 does not ask plugins for their versions.
		if node, err := host.node(); c.release != "1.6" {
			if got := node.Attributes["plugins.cni.version.gangway"]; err != nil || "gangway "+got+"\n" != host.MustGangway("version") {
				t.Errorf("Nomad read the version %q: %v", got, err)
			}
		}
		c.nomad("job", "run", "-detach", rig.Path(t, "conflist-examples", "web.nomad.hcl"))
		c.running("web")
		rig.Eventually(t, nomadPatience, func() error {
			out := laptop.Try("curl", "--silent", "--show-error", "--noproxy", "*", "--max-time", "5", fmt.Sprintf("http://%s:8080/", host.IPv4))
			if strings.TrimSpace(out.Stdout) != "Hello from web" {
				return fmt.Errorf("curl: %v", out)
			}
			return nil
		})
	})
}
