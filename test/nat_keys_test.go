package test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// secondAddresses are further addresses for the host, on the LAN.
var secondAddresses = []netip.Addr{netip.MustParseAddr("192.0.2.200"), netip.MustParseAddr("2001:db8:1::200")}

// flushAndRepair checks that what holds before also holds after a repair from nothing.
func (s *site) flushAndRepair(holds func()) {
	s.t.Helper()
	holds()
	wantText(s.t, s.host.MustGangway("repair"), "nothing to mend")
	s.host.Run("nft", "delete table inet gangway")
	s.host.MustGangway("repair")
	holds()
}

func TestConditionsChooseWhoReachesAPort(t *testing.T) {
	t.Parallel()
	// The client is 192.0.2.11 and 2001:db8:1::b.
	for name, tc := range map[string]struct {
		v4, v6                    string
		client, other, host, side bool
	}{
		"sources":          {v4: `"-s", "10.0.0.0/8,192.0.2.11"`, v6: `"--source", "2001:db8:1::b"`, client: true, side: true},
		"not a source":     {v4: `"!", "-s", "192.0.2.11"`, v6: `"!", "-s", "2001:db8:1::b"`, other: true, host: true},
		"not an address":   {v4: `"!", "-d", "192.0.2.200"`, v6: `"!", "--dst", "2001:db8:1::200"`, client: true, other: true, host: true},
		"a link, and more": {v4: `"-i", "eth+", "-d", "192.0.2.200"`, v6: `"-i", "eth0", "-d", "2001:db8:1::200"`, side: true},
		"not a link":       {v4: `"!", "-i", "eth0"`, v6: `"!", "--in-interface", "e+"`, host: true},
	} {
		t.Run(name, func(t *testing.T) {
			eachName(t, fmt.Sprintf(`, "conditionsV4": [%s], "conditionsV6": [%s]`, tc.v4, tc.v6), func(s *site, conflist string) {
				other := s.lan.Client("other")
				addAddresses(s.host.Node, rig.Uplink, secondAddresses...)
				var ports []rig.Port
				for _, protocol := range []string{"tcp", "udp"} {
					ports = append(ports, rig.Port{HostPort: 8080, ContainerPort: 80, Protocol: protocol})
					for _, addr := range s.host.Addrs() {
						ports = append(ports, rig.Port{HostPort: 8081, ContainerPort: 80, Protocol: protocol, HostIP: addr.String()})
					}
				}
				web := s.attach("web", conflist, rig.Ports(ports...))
				plain := s.attach("plain", othernet, rig.Publish(9090, 80))
				s.host.Serve(8080, 8081) // it gets what the conditions leave
				who := map[bool]string{true: "web", false: "host"}
				s.flushAndRepair(func() {
					for _, port := range []int{8080, 8081} {
						s.client.ReachesAll(s.host.Port(port), who[tc.client])
						other.ReachesAll(s.host.Port(port), who[tc.other])
						s.host.ReachesAll(s.host.Port(port), who[tc.host])
					}
					for _, addr := range secondAddresses { // a UDP server on every address answers from another
						s.client.Reaches(rig.TCP(addr, 8080), who[tc.side])
					}
					s.wantPublished(plain, 9090)
					web.MustCheck(conflist, rig.Ports(ports...))
				})
				web.MustDel(conflist)
				wantNoText(s.t, s.host.Nft("ruleset"), "8080", "8081")
			})
		})
	}
}

func TestAListenerOnAnAddressThatConditionsLeaveOutIsNoConflict(t *testing.T) {
	s := newSite(t)
	resolver := rig.Targets(53, rig.Localhost4)
	s.host.ServeOn(resolver...)
	s.wantRefused(s.host.Container("early"), mynet, sending(rig.Publish(53, 80)), "in use")
	s.wantPublished(s.attach("pihole", mynetWith(ipamDual, `"conditionsV4": ["!", "-d", "127.0.0.1"]`), rig.Publish(53, 80)), 53)
	s.host.ReachesAll(resolver, "host")
}

func TestChangedConditionsReachRunningContainers(t *testing.T) {
	s := newSite(t)
	limited := mynetWith(ipamDual, `"conditionsV4": ["-s", "10.0.0.0/8"]`)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.wantPublished(web, 8080)

	s.attach("next", limited)
	s.client.Blocked(rig.Targets(8080, s.host.IPv4)...)
	s.client.ReachesAll(rig.Targets(8080, s.host.IPv6), "web")
	web.MustCheck(mynet)
	s.host.Diagnose("--port", "8080").Want("note", "conditions", "conditionsV4", "from 10.0.0.0/8")

	s.host.Sh(`nft flush set inet gangway "$(nft list sets inet | grep -o 'conditional_ports4[^ ]*')"`)
	s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
	wantCNIError(t, web.Check(limited), "conditional_ports4")
	s.host.MustGangway("repair")
	s.client.Blocked(rig.TCP(s.host.IPv4, 8080))

	s.attach("last", mynet)
	s.wantPublished(web, 8080)
	wantNoText(t, s.host.Nft("ruleset"), "condition")
}

func TestNonMasqueradeCIDRsSeeContainersAddresses(t *testing.T) {
	s := newOpenSite(t)
	conflist := mynetWith(ipamDual, `"nonMasqueradeCIDRs": `+longList(10000, s.client.Addrs()...))
	web := s.attach("web", conflist)
	s.client.Serve(80)
	routeVia(s.client, s.host.Node, web.Addrs()...)
	s.flushAndRepair(func() {
		for _, target := range s.client.Port(80) {
			wantSeenAs(t, web.Reaches(target, "client"), web.Node)
		}
		s.wantEgress(web)
		wantReach(s.client, web, false)
		web.MustCheck(conflist)
	})
}

func TestIPv6WithoutNAT(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(ipamDual, `"nonMasqueradeCIDRs": ["::/0"]`))
	routeVia(s.lan.Router, s.host.Node, web.IPv6)
	wantSeenAs(t, web.Reaches(rig.TCP(s.internet.IPv4, 443), "internet"), s.host.Node)
	wantSeenAs(t, web.Reaches(rig.TCP(s.internet.IPv6, 443), "internet"), web.Node)
}

func TestSNATAddressesAreTheSourceOfEgress(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(ipamDual, fmt.Sprintf(`"snatAddresses": ["%s", "%s"]`, secondAddresses[0], secondAddresses[1]))
	s.wantRefused(s.host.Container("early"), conflist, nil, "snatAddresses", "192.0.2.200")

	addAddresses(s.host.Node, rig.Uplink, secondAddresses...)
	web, other := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("other", othernet)
	s.flushAndRepair(func() {
		for _, target := range s.internet.Port(443) {
			wantSeenAs(t, web.Reaches(target, "internet"), &rig.Node{IPv4: secondAddresses[0], IPv6: secondAddresses[1]})
		}
		s.wantPublished(web, 8080)
		s.wantEgress(other)
		web.MustCheck(conflist)
	})
	s.host.Diagnose().WantNone()
	s.host.Run("ip", "addr", "del", "192.0.2.200/32", "dev", rig.Uplink)
	s.host.Diagnose().Want("fault", "snat-address", "192.0.2.200")
	web.MustDel(conflist)
}
