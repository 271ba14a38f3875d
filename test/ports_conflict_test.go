package test

import (
	"fmt"
	"net/netip"
	"os/exec"
	"sync"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestTakenPortNamesItsHolder(t *testing.T) {
	s := newSite(t)
	job := s.attach("3f9a1c2e-0000-4000-8000-000000000000", mynet, rig.Publish(8080, 80),
		rig.Arg("NOMAD_NAMESPACE", "default"), rig.Arg("NOMAD_JOB_ID", "web"))
	s.attach("pod", othernet, rig.Publish(8081, 80), rig.Arg("K8S_POD_NAMESPACE", "kube-system"), rig.Arg("K8S_POD_NAME", "dns"))

	late := s.host.Container("late")
	late.Serve(80)
	for _, conflist := range []string{mynet, othernet} {
		s.wantRefused(late, conflist, sending(tcpOn("", 7000), tcpOn("", 8080)), "8080/tcp", "job default/web", "3f9a1c2e", "mynet")
		s.wantRefused(late, conflist, sending(rig.Ports(rig.Port{HostPort: 8081, ContainerPort: 80, Protocol: "udp"})),
			"8081/udp", "pod kube-system/dns", "othernet")
	}
	s.wantPublished(job, 8080)

	job.MustDel(mynet)
	late.MustAdd(othernet, rig.Publish(8080, 80))
	s.wantPublished(late, 8080)
}

// Each case has a port to itself. The empty address is both families' wildcard.
var addressPairs = []struct {
	held, wanted string
	conflict     bool
}{
	{"0.0.0.0", "", true},
	{"::", "", true},
	{"0.0.0.0", "0.0.0.0", true},
	{"0.0.0.0", "192.0.2.10", true},
	{"0.0.0.0", "127.0.0.1", true},
	{"::", "2001:db8:1::a", true},
	{"192.0.2.10", "", true},
	{"192.0.2.10", "0.0.0.0", true},
	{"192.0.2.10", "192.0.2.10", true},
	{"2001:db8:1::a", "", true},
	{"2001:db8:1::a", "::", true},
	{"127.0.0.1", "", true},
	{"127.0.0.1", "127.0.0.1", true},
	{"192.0.2.10", "127.0.0.1", false},
	{"127.0.0.1", "192.0.2.10", false},
	{"192.0.2.10", "2001:db8:1::a", false},
	{"0.0.0.0", "::", false},
	{"0.0.0.0", "2001:db8:1::a", false},
	{"::", "192.0.2.10", false},
}

func TestContainersConflictAsBindDoes(t *testing.T) {
	s := newSite(t)
	var held []rig.Option
	for i, pair := range addressPairs {
		held = append(held, tcpOn(pair.held, 8000+i))
	}
	s.attach("holder", othernet, held...)
	for i, pair := range addressPairs {
		_, err := s.host.Container(fmt.Sprint("c", i)).Add(mynet, tcpOn(pair.wanted, 8000+i))
		if (err != nil) != pair.conflict {
			t.Errorf("%+v: %v", pair, err)
		} else if pair.conflict {
			wantCNIError(t, err, fmt.Sprint(8000+i), "holder")
		}
	}
}

func TestHostListenersConflictAsBindDoes(t *testing.T) {
	for _, protocol := range []string{"tcp", "udp"} {
		t.Run(protocol, func(t *testing.T) {
			s := newSite(t)
			for i, pair := range addressPairs {
				port := 8000 + i
				s.host.ServeOn(rig.Target{Protocol: protocol, AddrPort: netip.AddrPortFrom(netip.MustParseAddr(pair.held), uint16(port))})
				_, err := s.host.Container(fmt.Sprint("c", i)).Add(mynet,
					rig.Ports(rig.Port{HostPort: port, ContainerPort: 80, Protocol: protocol, HostIP: pair.wanted}))
				if (err != nil) != pair.conflict {
					t.Errorf("%+v: %v", pair, err)
				} else if pair.conflict {
					wantCNIError(t, err, fmt.Sprintf("%d/%s", port, protocol))
				}
			}
		})
	}
}

func TestHostProcessIsNamed(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	web.MustDel(mynet)
	// One IPv6 socket that takes IPv4 too, as most daemons have.
	s.host.Start(exec.Command("socat", "TCP6-LISTEN:8080,fork,ipv6only=0", "SYSTEM:read q; echo $q 0.0.0.0 daemon"))
	s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "daemon")

	s.wantRefused(web, mynet, sending(tcpOn("192.0.2.10", 8080)), "8080/tcp", "socat", "takeOverHostPorts")
	s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "daemon")

	takeOver := mynetWith(`"takeOverHostPorts": true`, ipamDual)
	web.MustAdd(takeOver, rig.Publish(8080, 80))
	s.wantPublished(web, 8080)
	s.wantRefused(s.host.Container("late"), takeOver, sending(tcpOn("", 8080)), "web")
	web.MustDel(takeOver)
	s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "daemon")
}

func TestWhatDoesNotHoldAPort(t *testing.T) {
	s := newSite(t)
	s.host.ServeOn(rig.UDP(netip.IPv4Unspecified(), 8080))
	s.host.DialFrom(netip.AddrPortFrom(s.host.IPv4, 8081), rig.TCP(s.internet.IPv4, 443))
	s.attach("neighbour", mynet).Serve(8082)

	s.attach("web", mynet, tcpOn("", 8080), tcpOn("", 8081), tcpOn("", 8082))
	for port := 8080; port <= 8082; port++ {
		s.client.Reaches(rig.TCP(s.host.IPv4, port), "web")
	}
	s.client.Reaches(rig.UDP(s.host.IPv4, 8080), "host")
}

func TestStubResolverKeepsItsAddresses(t *testing.T) {
	s := newSite(t)
	stub := rig.Targets(53, netip.MustParseAddr("127.0.0.53"), netip.MustParseAddr("127.0.0.54"))
	s.host.ServeOn(stub...)
	pihole := s.attach("pihole", mynet, rig.Publish(53, 80))
	s.wantPublished(pihole, 53)
	s.host.ReachesAll(rig.Targets(53, rig.Localhost4, netip.MustParseAddr("127.0.1.1")), "pihole")
	s.host.ReachesAll(stub, "host")

	pihole.MustDel(mynet)
	s.wantRefused(pihole, mynet, sending(tcpOn("127.0.0.53", 53)), "127.0.0.53")
}

func TestContainerOnTwoNetworksSharesItsPorts(t *testing.T) {
	networks := []struct{ conflist, ifName string }{{mynet, "eth0"}, {othernet, "eth1"}}
	for first := range networks {
		t.Run(networks[first].ifName+" goes first", func(t *testing.T) {
			s := newSite(t)
			web := s.host.Container("web")
			web.Serve(80)
			var adds sync.WaitGroup
			for _, n := range networks {
				adds.Go(func() {
					if _, err := web.Add(n.conflist, rig.IfName(n.ifName), rig.Publish(8080, 80)); err != nil {
						t.Error(err)
					}
				})
			}
			adds.Wait()
			s.wantPublished(web, 8080)
			for _, n := range networks {
				web.MustCheck(n.conflist, rig.IfName(n.ifName))
			}

			// The default route may go with the first interface, so ask from the host.
			gone, left := networks[first], networks[1-first]
			web.MustDel(gone.conflist, rig.IfName(gone.ifName))
			s.host.ReachesAll(rig.Targets(8080, rig.Localhost4), "web")
			web.MustCheck(left.conflist, rig.IfName(left.ifName))
			s.wantRefused(s.host.Container("late"), mynet, sending(tcpOn("", 8080)), "web")

			web.MustDel(left.conflist, rig.IfName(left.ifName))
			wantNoText(t, s.host.Snapshot().String(), "8080", "vethg")
		})
	}
}
