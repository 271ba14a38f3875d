package test

import (
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	ipamDHCP = `"bridge": "br0", "ipam": {"type": "dhcp"}`
	// dhcpLog is on the router, and dhcpDaemonLog on the host.
	dhcpLog       = "/run/dnsmasq.log"
	dhcpDaemonLog = "/run/dhcp.log"
)

var (
	dhcpPool = netip.MustParsePrefix("192.0.2.128/28")

	dhcpAsGangway  = mynetWith(ipamDHCP, `"isGateway": false, "ipMasq": false, "ingressPolicy": "open"`)
	dhcpUnderNames = chainOf(`{"type": "bridge", `+ipamDHCP+`}`, firewallEntry, portmapEntry)
)

// newDHCPSite has a host whose uplink is a port of br0, and which runs the
// reference's dhcp daemon. No server answers until serveDHCP.
func newDHCPSite(t *testing.T) *site {
	s := newNamesSite(t)
	s.host.Sh(`ip addr flush dev eth0
		ip link add br0 address 02:00:00:00:00:0a up type bridge
		ip link set eth0 master br0
		ip addr add %s/24 dev br0
		ip route add default via %s
		iptables -A FORWARD -i br0 -o br0 -j ACCEPT`, s.host.IPv4, s.lan.Router.IPv4)
	s.host.Start(exec.Command("sh", "-c", `exec "$0" daemon -timeout 1s -resendmax 1s -resendtimeout 60s 2>`+dhcpDaemonLog, filepath.Join(rig.ReferenceDir(t), "dhcp")))
	s.await(s.host.Node, "test -S /run/cni/dhcp.sock")
	return s
}

// serveDHCP starts dnsmasq on the router. It has its clients renew every second or two.
func (s *site) serveDHCP() {
	s.t.Helper()
	s.lan.Router.Start(exec.Command("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--interface=lan", "--no-ping",
		"--dhcp-authoritative", "--dhcp-range=192.0.2.128,192.0.2.143,2m", "--dhcp-option=option:T1,3",
		"--dhcp-leasefile=/run/dnsmasq.leases", "--log-facility="+dhcpLog))
	s.await(s.lan.Router, "grep -q 'IP range' "+dhcpLog)
}

// await waits until a script succeeds on n.
func (s *site) await(n *rig.Node, script string) {
	s.t.Helper()
	rig.Eventually(s.t, kernelPatience, func() error {
		if out := n.Try("sh", "-ec", script); out.ExitCode != 0 {
			return errors.New(script + ": " + out.String())
		}
		return nil
	})
}

// wantOnLAN checks that c has an address from the server, and talks to the LAN and beyond as itself.
func (s *site) wantOnLAN(c *rig.Container) {
	s.t.Helper()
	if !dhcpPool.Contains(c.IPv4) {
		s.t.Fatalf("%s has %v, want an address in %v", c.Name, c.IPv4, dhcpPool)
	}
	s.client.ReachesAll(c.Port(80), c.Name)
	wantSeenAs(s.t, c.Reaches(rig.TCP(s.internet.IPv4, 443), "internet"), c.Node)
}

func (s *site) awaitRenewal(c *rig.Container) {
	s.t.Helper()
	renewals := fmt.Sprintf("grep -c '^.* %s/mynet/eth0: lease renewed' %s", c.ID, dhcpDaemonLog)
	s.await(s.host.Node, fmt.Sprintf(`[ "$(%s)" -gt %s ]`, renewals, strings.TrimSpace(s.host.Sh("%s || true", renewals))))
}

func (s *site) awaitRelease(c *rig.Container) {
	s.t.Helper()
	s.await(s.lan.Router, fmt.Sprintf("grep -qF 'DHCPRELEASE(lan) %s ' %s", c.IPv4, dhcpLog))
}

func TestDHCP(t *testing.T) {
	t.Parallel()
	for name, conflist := range map[string]string{
		"as gangway":      dhcpAsGangway,
		"under the names": dhcpUnderNames,
		"spoof checks":    strings.Replace(dhcpAsGangway, `"bridge"`, `"macspoofchk": true, "ipspoofchk": true, "bridge"`, 1),
	} {
		t.Run(name, func(t *testing.T) {
			s := newDHCPSite(t)
			s.serveDHCP()
			web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist)
			s.wantOnLAN(web)
			s.wantOnLAN(db)
			s.host.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
			wantNoText(t, s.host.Snapshot().Matching("addr ").String(), "addr "+s.lan.Router.IPv4.String()+"/")
			s.awaitRenewal(web)
			web.MustCheck(conflist, rig.Publish(8080, 80))
			wantText(t, s.host.MustGangway("repair"), "nothing to mend")
			// With isGateway false, forwarding is the operator's to turn on.
			s.client.Blocked(rig.TCP(s.host.IPv4, 8080))
			s.host.Mend(s.host.Diagnose().Want("fault", "sysctls", "br0.forwarding", "8080/tcp"))
			s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
			s.host.MustGangway("doctor")

			web.MustDel(conflist)
			s.awaitRelease(web)
			s.wantNoTraceOf(web)
			s.awaitRenewal(db)
			s.wantOnLAN(db)
		})
	}
}

func TestDHCPWhereBridgedTrafficMeetsFORWARD(t *testing.T) {
	t.Parallel()
	newClosedSite := func(t *testing.T) *site {
		s := newDHCPSite(t)
		s.setBridgeNetfilter("1")
		s.sh("iptables -D FORWARD -i br0 -o br0 -j ACCEPT")
		s.serveDHCP()
		return s
	}
	t.Run("as gangway", func(t *testing.T) {
		s := newClosedSite(t)
		web := s.attach("web", dhcpAsGangway)
		s.wantOnLAN(web)
		s.awaitRenewal(web)
	})
	t.Run("under the names", func(t *testing.T) {
		s := newClosedSite(t)
		web := s.attach("web", dhcpUnderNames)
		wantSeenAs(t, web.Reaches(rig.TCP(s.internet.IPv4, 443), "internet"), web.Node)
		s.awaitRenewal(web)
		web.MustCheck(dhcpUnderNames)
		wantText(t, s.host.MustGangway("repair"), "nothing to mend")

		// As with the reference, the LAN gets in only by a rule of the operator's.
		s.client.Blocked(rig.TCP(web.IPv4, 80))
		s.sh("iptables -A FORWARD -i br0 -o br0 -j ACCEPT")
		s.wantOnLAN(web)
	})
	t.Run("the reference waits for that rule", func(t *testing.T) {
		s := newClosedSite(t)
		useReference(t, s.host)
		add := s.host.StartCall(s.host.Container("web").Call("ADD", dhcpUnderNames))
		s.sh("iptables -A FORWARD -p udp --dport 67")
		s.await(s.host.Node, `iptables -vxnL FORWARD | awk '/dpt:67/ && $1 > 1 { found = 1 } END { exit !found }'`)
		wantNoText(t, s.lan.Router.ReadFile(dhcpLog), "DHCPDISCOVER")
		s.sh("iptables -A FORWARD -i br0 -o br0 -j ACCEPT")
		if out := add.Wait(); out.ExitCode != 0 {
			t.Error(out)
		}
	})
}

func TestDHCPLeaseIsReleasedAfterStateIsLost(t *testing.T) {
	s := newDHCPSite(t)
	s.serveDHCP()
	web := s.attach("web", dhcpAsGangway)
	s.host.Sh("rm -rf /run/gangway; " + wipeState)
	s.host.MustGangway("repair")
	web.MustDel(dhcpAsGangway)
	s.awaitRelease(web)
	s.wantNoTraceOf(web)
}

func TestSilentDHCPServerHoldsUpNoOtherCall(t *testing.T) {
	s := newDHCPSite(t)
	web := s.reborn("web", "web")
	add := s.host.StartCall(web.Call("ADD", dhcpAsGangway))
	s.await(s.host.Node, "grep -q 'acquiring lease' "+dhcpDaemonLog)
	s.attach("far", rig.Conflist("far", ipamV4), rig.Publish(9090, 80))
	s.client.Reaches(rig.TCP(s.host.IPv4, 9090), "far")
	s.host.MustGangway("repair")
	s.host.MustGangway("gc")
	s.host.MustGangway("doctor")

	s.serveDHCP()
	if out := add.Wait(); out.ExitCode != 0 {
		t.Fatal(out)
	}
	web.IPv4, _ = addressesInside(web)
	s.wantOnLAN(web)
}

func TestRefusedDHCPAddLeavesNothing(t *testing.T) {
	s := newDHCPSite(t)
	s.serveDHCP()
	web := s.attach("web", dhcpAsGangway, rig.Publish(8080, 80))
	late := s.host.Container("late")
	s.wantRefused(late, dhcpAsGangway, sending(rig.Publish(8080, 80)), "8080")
	s.await(s.host.Node, "grep -q 'late/mynet/eth0: releasing lease' "+dhcpDaemonLog)
	s.wantRefused(late, strings.Replace(dhcpAsGangway, `"dhcp"`, `"dhcp", "daemonSocketPath": "/run/none.sock"`, 1), nil, "DHCP daemon")
	s.wantOnLAN(web)
}

// With gangway's own default the bridge would take the router's address.
func TestDHCPNeverGivesTheHostTheRoutersAddress(t *testing.T) {
	s := newDHCPSite(t)
	s.serveDHCP()
	s.wantRefused(s.host.Container("web"), mynetWith(ipamDHCP), nil, "isGateway")
	s.host.Reaches(rig.TCP(s.internet.IPv4, 443), "internet")
}

func TestDropInOnANodeThatUsesDHCP(t *testing.T) {
	s := newDHCPSite(t)
	s.serveDHCP()
	s.host.Sh("cp -r '%s' /run/bin", rig.ReferenceDir(t))
	s.host.CNIPath = []string{"/run/bin"}
	s.host.WriteFile("/run/net.d/mynet.conflist", dhcpUnderNames)
	old := s.attach("old", dhcpUnderNames)

	s.host.MustGangway("install", "--drop-in", "--dir", "/run/bin", "--conf-dir", "/run/net.d")
	web := s.attach("web", dhcpUnderNames)
	wantText(t, s.host.Snapshot().String(), attachmentName("web"))
	for _, c := range []*rig.Container{old, web} {
		s.awaitRenewal(c)
		s.wantOnLAN(c)
		c.MustCheck(dhcpUnderNames)
		c.MustDel(dhcpUnderNames)
		wantNoText(t, c.Snapshot().String(), "eth0")
		s.await(s.host.Node, fmt.Sprintf("grep -q '%s/mynet/eth0: releasing lease' %s", c.ID, dhcpDaemonLog))
	}
	s.awaitRelease(web)
}

func TestDHCPUnderAPolicyThatAllowsNothing(t *testing.T) {
	s := newDHCPSite(t)
	s.serveDHCP()
	s.host.WritePolicy("jail.json", `{"policies": [{"name": "jail", "select": {"namespace": "jail"}, "ingress": [], "egress": []}]}`)
	web, jailed := s.attach("web", dhcpAsGangway, rig.Job("default", "web")), s.attach("jailed", dhcpAsGangway, rig.Job("jail", "job"))
	s.wantOnLAN(web)
	s.client.Blocked(jailed.Port(80)...)
	jailed.Blocked(rig.TCP(s.internet.IPv4, 443), rig.TCP(web.IPv4, 80))
	s.awaitRenewal(jailed)
	wantText(t, s.host.MustGangway("repair"), "nothing to mend")
}
