//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// bridgeNetwork uses Nomad's own conflist, which names the five reference plugins.
const bridgeNetwork = `
	mode = "bridge"
	port "http" {
		static = 8080
		to     = 80
	}
`

var fiveNames = []string{"bridge", "firewall", "host-local", "loopback", "portmap"}

// wantBridgeModeWorks checks egress, and a published port from the LAN and the host.
func wantBridgeModeWorks(web *nomadAlloc, port int, laptop *rig.Node) {
	host, internet := web.client, web.client.cluster.Internet
	web.ReachesAll(rig.Targets(443, internet.IPv4), internet.Name)
	laptop.ReachesAll(rig.Targets(port, host.IPv4), web.Name)
	host.ReachesAll(rig.Targets(port, host.IPv4), web.Name)
}

func TestNomadBridgeModeOnTheNames(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host, laptop := c.newClient("host"), c.Client("laptop")
		host.install("--drop-in")
		host.start()
		if c.release != "1.6" { // which reads no versions
			node, err := host.node()
			for _, name := range fiveNames {
				if got := node.Attributes["plugins.cni.version."+name]; !strings.HasPrefix(got, "v1.10.0+gangway.") {
					t.Errorf("Nomad reads %q as the version of %s (%v)", got, name, err)
				}
			}
		}
		web := host.run("web", bridgeNetwork)
		web.Serve(80)
		wantBridgeModeWorks(web, 8080, laptop)
		wantNoReferenceRules(t, host)

		t.Log("the client restarts, the job is updated, and the host reboots")
		host.stop()
		host.start()
		web.restored()
		wantBridgeModeWorks(web, 8080, laptop)
		web = web.update(bridgeNetwork + `port "added" {}`)
		web.Serve(80)
		wantBridgeModeWorks(web, 8080, laptop)
		host.reboot()
		web = host.await("web")
		web.Serve(80)
		wantBridgeModeWorks(web, 8080, laptop)
		web.stop()
	})
}

func wantNoReferenceRules(t *testing.T, host *nomadClient) {
	t.Helper()
	if rules := host.Snapshot().Matching("CNI-DN-", "-A CNI-FORWARD -s", "-A CNI-FORWARD -d", "-A POSTROUTING -s"); len(rules) > 0 {
		t.Errorf("the host has rules of the reference's:\n%s", rules)
	}
}

func TestNomadSwitchesBinariesInMidJob(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		switchInMidJob(t, c.newClient("host"), bridgeNetwork, func(host *nomadClient) { host.install("--drop-in") })
	})
}

func TestNomadSwitchesItsConflistInMidJob(t *testing.T) {
	eachNomad(t, func(t *testing.T, c *nomadCluster) {
		host := c.newClient("host")
		path := host.confDir + "/mynet.conflist"
		host.WriteFile(path, rig.Chain("1.0.0", "mynet",
			`{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "172.22.0.0/24"}}`,
			`{"type": "firewall"}`, `{"type": "portmap", "capabilities": {"portMappings": true}}`))
		// The reference alone needs this to publish a port under FORWARD DROP.
		host.Sh("iptables -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT")
		switchInMidJob(t, host, strings.Replace(bridgeNetwork, `"bridge"`, `"cni/mynet"`, 1), func(host *nomadClient) {
			host.install()
			host.MustGangway("migrate", "-w", path)
		})
	})
}

func switchInMidJob(t *testing.T, host *nomadClient, network string, toGangway func(*nomadClient)) {
	laptop := host.cluster.Client("laptop")
	host.addReference(fiveNames...)
	host.start()
	web := host.run("web", network)
	web.Serve(80)
	wantBridgeModeWorks(web, 8080, laptop)
	conn := laptop.Dial(rig.TCP(host.IPv4, 8080))
	wantOpen := func(after string) {
		t.Helper()
		if _, err := conn.Ask(nomadPatience); err != nil {
			t.Fatalf("the connection did not outlast %s: %v", after, err)
		}
	}
	wantOpen("its opening")

	toGangway(host)
	wantOpen("the switch")
	host.stop()
	host.start()
	web.restored()
	wantOpen("the client's restart")

	api := host.run("api", strings.Replace(network, "8080", "8081", 1))
	api.Serve(80)
	if api.IPv4 == web.IPv4 || !strings.Contains(host.Nft("table", "inet", "gangway"), api.IPv4.String()) {
		t.Errorf("want gangway to have given api an address of its own; it has %s, and web %s", api.IPv4, web.IPv4)
	}
	wantBridgeModeWorks(api, 8081, laptop)
	wantBridgeModeWorks(web, 8080, laptop)
	wantOpen("gangway's first ADD")

	t.Log("an update takes the static port from the reference's allocation")
	old := web
	web = web.update(network + `port "added" {}`)
	web.Serve(80)
	wantBridgeModeWorks(web, 8080, laptop)
	if left := host.Snapshot().Matching(old.id); len(left) > 0 {
		t.Errorf("left behind:\n%s", left)
	}
	wantNoReferenceRules(t, host)
}
