package test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestChainedWithReferencePlugins(t *testing.T) {
	s := newSite(t)
	conflist := rig.Chain("1.0.0", "mynet",
		`{"type": "loopback"}`,
		`{"type": "gangway", "capabilities": {"portMappings": true}, `+ipamSingle+`}`,
		`{"type": "tuning", "capabilities": {"mac": true}, "mtu": 1400, "sysctl": {"net.core.somaxconn": "500"}}`,
		`{"type": "bandwidth", "ingressRate": 8000000, "ingressBurst": 8000000, "egressRate": 8000000, "egressBurst": 8000000}`)
	// The second container takes the first one's addresses, and then a new MAC.
	for i := range 2 {
		mac := fmt.Sprint("02:00:00:00:aa:0", i)
		options := sending(rig.Publish(8080, 80), rig.Capability("mac", mac))
		web := s.host.Container(fmt.Sprint("web", i))
		web.Serve(80)
		result := web.MustAdd(conflist, options...)

		wantAddrs(t, web, "172.22.0.2", "fd00:22::2")
		wantText(t, web.Snapshot().String(), "mac "+mac+" mtu 1400")
		wantText(t, s.host.Run("tc", "qdisc", "show", "dev", result.Interfaces[1].Name), "tbf")
		for _, target := range s.host.Port(8080) {
			s.client.ReachesAtOnce(target, web.Name)
		}
		s.wantEgress(web)
		web.MustCheck(conflist, options...)
		web.MustDel(conflist, options...)
		wantNoText(t, s.host.Snapshot().String(), "vethg", "type ifb", "8080")
	}
}

func TestEarlierResultIsPassedOn(t *testing.T) {
	s := newSite(t)
	call := s.host.Container("web").Call("ADD", mynetWith(ipamV4, `"prevResult": {"cniVersion": "1.1.0",
		"interfaces": [{"name": "lo", "sandbox": "/run/netns/web"}, {"name": "net1", "sandbox": "/run/netns/web"}],
		"ips": [{"address": "127.0.0.1/8", "interface": 0}, {"address": "203.0.113.5/24", "interface": 1}],
		"routes": [{"dst": "10.0.0.0/8", "gw": "203.0.113.1"}],
		"dns": {"nameservers": ["203.0.113.53"]}}`))
	out, err := s.host.Invoke(call)
	if err != nil {
		t.Fatal(err)
	}
	var result current.Result
	if err := json.Unmarshal([]byte(out), &result); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, ip := range result.IPs {
		got = append(got, ip.Address.String()+" on "+result.Interfaces[*ip.Interface].Name)
	}
	for _, route := range result.Routes {
		got = append(got, route.Dst.String())
	}
	const want = "172.22.0.2/24 on eth0, 203.0.113.5/24 on net1, 0.0.0.0/0, 10.0.0.0/8, 203.0.113.53"
	if got := strings.Join(append(got, result.DNS.Nameservers...), ", "); got != want || len(result.Interfaces) != 4 {
		t.Errorf("got %s with interfaces %v, want %s with four", got, result.Interfaces, want)
	}
}

func TestTwiceInOneContainer(t *testing.T) {
	for name, second := range map[string]string{"two networks": othernet, "one network": mynet} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			alone, eth0 := web.Snapshot(), web.Port(80)
			eth1 := rig.IfName("eth1")
			web.MustAdd(second, eth1)

			for _, addr := range s.internet.Addrs() {
				wantText(t, web.Sh("ip route get %s", addr), "dev eth0")
			}
			s.host.ReachesAll(append(eth0, web.Port(80)...), "web")
			s.wantEgress(web)
			web.MustCheck(mynet)
			web.MustCheck(second, eth1)

			web.MustDel(second, eth1)
			if diff := alone.Diff(web.Snapshot()); diff != "" {
				t.Errorf("eth1 came and went:\n%s", diff)
			}
			s.wantPublished(web, 8080)
			web.MustCheck(mynet)
		})
	}
}

func TestSecondInterfaceThatAsksForTheDefaultRouteGetsIt(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	second := numbered(24, `"isDefaultGateway": true`)
	web.MustAdd(second, rig.IfName("eth1"))
	wantText(t, web.Sh("ip route get %s", s.internet.IPv4), "dev eth1")
	web.Reaches(rig.TCP(s.internet.IPv4, 443), "internet")
	web.MustCheck(mynet)

	web.MustDel(second, rig.IfName("eth1"))
	wantText(t, web.Sh("ip route get %s", s.internet.IPv4), "dev eth0")
	web.Reaches(rig.TCP(s.internet.IPv4, 443), "internet")
}

// If it did, neighbours could keep its MAC for the first one's address after its DEL.
func TestSecondInterfaceDoesNotAnswerARPForTheFirst(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(ipamV4)
	web := s.attach("web", conflist)
	first := rig.TCP(web.IPv4, 80)
	web.MustAdd(conflist, rig.IfName("eth1"))

	const never = "8"
	web.SetSysctl("ipv4/conf/eth0/arp_ignore", never)
	s.host.Blocked(first)
	web.SetSysctl("ipv4/conf/eth0/arp_ignore", "0")
	s.host.Reaches(first, "web")
	s.host.Reaches(rig.TCP(web.IPv4, 80), "web")
}

// With strict reverse-path filtering, a port answers only on the link that its replies leave by.
func TestSharedPortFollowsTheWinningDefaultRoute(t *testing.T) {
	t.Parallel()
	for link, priority := range map[string]int{"eth1": 0, "eth0": 100} {
		t.Run(link, func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynetWith(ipamV4), rig.Publish(8080, 80))
			web.SetSysctl("ipv4/conf/all/rp_filter", "1")
			second := rig.Conflist("second", fmt.Sprintf(
				`"isDefaultGateway": true, "ipam": {"subnet": "172.24.0.0/24", "routes": [{"dst": "0.0.0.0/0", "priority": %d}]}`, priority))
			web.MustAdd(second, rig.IfName("eth1"), rig.Publish(8080, 80))
			wantText(t, web.Sh("ip route get %s", s.client.IPv4), "dev "+link)
			s.wantPublished(web, 8080)
			s.host.MustGangway("repair")
			s.wantPublished(web, 8080)

			web.MustDel(second, rig.IfName("eth1"))
			s.wantPublished(web, 8080)
		})
	}
}
