//go:build kernels

package kernels

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// The first ADD of a boot has the kernel load all that it needs.
func TestColdStart(t *testing.T) {
	host := rig.NewHost(t, "host")
	wantNotLoaded(t, "bridge", "veth", "nf_tables", "nf_conntrack", "nft_compat")
	web := attach(host, "web", mynet, rig.Publish(8080, 80))
	for _, target := range rig.Targets(8080, rig.Localhost4, netip.MustParseAddr("fd00:22::1")) {
		host.ReachesAtOnce(target, "web")
	}
	web.MustCheck(mynet)
}

func TestMainJob(t *testing.T) {
	lan := rig.NewLAN(t)
	host, client := lan.Host("host"), lan.Router
	host.DropForward()
	host.Run("iptables-legacy", "-P", "FORWARD", "DROP")
	lan.Internet.Serve(443)
	conflist := rig.Conflist("mynet", ipam+`, "macspoofchk": true`)

	web := attach(host, "web", conflist, rig.Publish(8080, 80))
	wantWorking := func(c *rig.Container) {
		t.Helper()
		c.ReachesAll(lan.Internet.Port(443), "internet")
		for _, from := range []*rig.Node{client, host.Node, c.Node} {
			from.ReachesAll(host.Port(8080), c.Name)
		}
		client.Blocked(c.Port(80)...)
	}
	client.Sh("ip route add 172.22.0.0/24 via %s; ip route add fd00:22::/64 via %s", host.IPv4, host.IPv6)
	wantWorking(web)
	web.MustCheck(conflist)
	host.Diagnose().WantNone()

	senders := []*rig.Conn{client.Dial(rig.UDP(host.IPv4, 8080)), client.Dial(rig.UDP(host.IPv6, 8080))}
	wantAnswers := func(name string) {
		t.Helper()
		for _, sender := range senders {
			if answer, err := sender.Ask(10 * time.Second); answer.Name != name {
				t.Errorf("the UDP flow to %s gets %+v, %v; want %s", sender.RemoteAddr(), answer, err, name)
			}
		}
	}
	wantAnswers("web")
	web.MustDel(conflist)
	next := attach(host, "next", conflist, rig.Publish(8080, 80), rig.Capability("ips", []string{web.IPv4.String(), web.IPv6.String()}))
	wantAnswers("next")

	host.Run("nft", "flush", "ruleset")
	client.Blocked(host.Port(8080)...)
	host.MustGangway("repair")
	wantWorking(next)

	if log := host.Run("dmesg"); strings.Contains(log, "advertised our address") {
		t.Errorf("the kernel complains:\n%s", host.Sh("dmesg | grep advertised"))
	}
}

// These keys need modules and expressions that the main job does not.
func TestOptionalKeys(t *testing.T) {
	lan := rig.NewLAN(t)
	host, client, stranger := lan.Host("host"), lan.Router, lan.Client("stranger")
	lan.Internet.Serve(443)
	conflist := rig.Conflist("mynet", fmt.Sprintf(`%s, "ipspoofchk": true, "conditionsV4": ["!", "-s", "%s"], "snatAddresses": ["%s"],
		"nonMasqueradeCIDRs": ["2001:db8:ffff::/48"]`, ipam, stranger.IPv4, host.IPv4))
	conflist = strings.Replace(conflist, `"mac": true`, `"bandwidth": true`, 1)
	web := attach(host, "web", conflist, rig.Publish(8080, 80), rig.Capability("bandwidth", map[string]int{"ingressRate": 4e6, "egressRate": 8e6}))
	wantText(t, host.Run("tc", "qdisc", "show"), "rate 4Mbit", "rate 8Mbit")
	web.ReachesAll(lan.Internet.Port(443), "internet")
	client.ReachesAll(host.Port(8080), "web")
	stranger.Blocked(rig.TCP(host.IPv4, 8080))
	web.MustCheck(conflist)
}

func TestSCTP(t *testing.T) {
	lan := rig.NewLAN(t)
	host, client := lan.Host("host"), lan.Router
	host.DropForward()
	sctp := func(port int) rig.Option {
		return rig.Ports(rig.Port{HostPort: port, ContainerPort: 80, Protocol: "sctp"})
	}
	// The source port is fixed, as between telephone switches, so that every association is one flow.
	wantAnswer := func(want string) {
		t.Helper()
		wantSCTP(t, client, host.Node, 9000, want, "sourceport=2905", "reuseaddr")
	}

	serveSCTP(t, host.Node, 9001)
	web := host.Container("web")
	if _, err := web.Add(mynet, sctp(9001)); err == nil || !strings.Contains(err.Error(), "9001/sctp") {
		t.Errorf("ADD on the port of a server on the host: %v", err)
	}
	web.MustAdd(mynet, sctp(9000))
	serveSCTP(t, web.Node, 80)
	wantAnswer("web")
	host.Diagnose("--port", "9000/sctp").WantNone()

	flows := func() string { return host.Sh("conntrack -L -p sctp -f ipv4; conntrack -L -p sctp -f ipv6") }
	wantText(t, flows(), "src="+web.IPv4.String(), "src="+web.IPv6.String())
	web.MustDel(mynet)
	if left := flows(); left != "" {
		t.Errorf("flows outlive DEL:\n%s", left)
	}
	wantAnswer("")
	next := host.Container("next")
	next.MustAdd(mynet, sctp(9000))
	serveSCTP(t, next.Node, 80)
	wantAnswer("next")
}
