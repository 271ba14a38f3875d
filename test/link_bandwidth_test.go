package test

import (
	"errors"
	"io"
	"math"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	// limitedRate is in bits a second. transferSize then takes 0.6 s, less a burst of 0.1 s.
	limitedRate  = 4_000_000
	transferSize = 300_000
	leastTime    = 450 * time.Millisecond
)

var limited = strings.Replace(mynet, `"mac": true`, `"mac": true, "bandwidth": true`, 1)

// limits is what containerd sends for a pod's annotations.
func limits(ingress, egress int) rig.Option {
	return rig.Capability("bandwidth", map[string]any{
		"IngressRate": ingress, "IngressBurst": uint32(math.MaxUint32), "EgressRate": egress, "EgressBurst": uint32(math.MaxUint32),
	})
}

// transfer returns how long transferSize bytes take from one node to an address of another.
func transfer(t *testing.T, from, to *rig.Node, addr netip.Addr) time.Duration {
	t.Helper()
	var listener *net.TCPListener
	var conn net.Conn
	to.MustDo(func() (err error) {
		listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
		return err
	})
	defer listener.Close()
	from.MustDo(func() (err error) {
		conn, err = net.DialTimeout("tcp", listener.Addr().String(), kernelPatience)
		return err
	})
	began := time.Now()
	go func() {
		_, _ = conn.Write(make([]byte, transferSize)) // the reader notices a failure
		conn.Close()
	}()
	accepted, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer accepted.Close()
	err = accepted.SetDeadline(time.Now().Add(kernelPatience))
	if size, readErr := io.Copy(io.Discard, accepted); size != transferSize {
		t.Fatalf("%d bytes arrived: %v", size, errors.Join(err, readErr))
	}
	return time.Since(began)
}

// wantLimited checks which of c's directions are slowed. A busy machine can only
// make a transfer slower, so one with no limit gets several tries.
func (s *site) wantLimited(c *rig.Container, ingress, egress bool) {
	s.t.Helper()
	want := func(direction string, slow bool, from, to *rig.Node, addr netip.Addr) {
		s.t.Helper()
		if slow {
			took := transfer(s.t, from, to, addr)
			if s.t.Logf("%s of %s took %s", direction, c.Name, took); took < leastTime {
				s.t.Errorf("%s of %s has no limit", direction, c.Name)
			}
			return
		}
		rig.Eventually(s.t, kernelPatience, func() error {
			if transfer(s.t, from, to, addr) >= leastTime {
				return errors.New(direction + " is slow")
			}
			return nil
		})
	}
	want("ingress", ingress, s.host.Node, c.Node, c.IPv4)
	want("egress", egress, c.Node, s.internet, s.internet.IPv6)
}

func TestBandwidthInEachDirection(t *testing.T) {
	s := newSite(t)
	s.wantLimited(s.attach("in", limited, limits(limitedRate, 0)), true, false)
	s.wantLimited(s.attach("out", limited, limits(0, limitedRate)), false, true)
	fast := s.attach("fast", limited, limits(1e15, 1e15))
	s.wantLimited(fast, false, false)
	fast.MustCheck(limited)

	// A burst below the size of a packet must not stop all traffic.
	tiny := s.attach("tiny", limited, rig.Capability("bandwidth", map[string]int{
		"ingressRate": limitedRate, "ingressBurst": 8, "egressRate": limitedRate, "egressBurst": 8,
	}))
	s.wantLimited(tiny, true, true)
}

func TestTheLeastBandwidthPassesAWholePacket(t *testing.T) {
	s := newSite(t)
	slow := s.attach("slow", strings.Replace(mynetWith(ipamV4), `"mac": true`, `"bandwidth": true`, 1), limits(1000, 1000))
	for _, way := range []struct{ from, to *rig.Node }{{s.host.Node, slow.Node}, {slow.Node, s.host.Node}} {
		at := net.UDPAddrFromAddrPort(netip.AddrPortFrom(way.to.IPv4, 9000))
		var server *net.UDPConn
		way.to.MustDo(func() (err error) {
			server, err = net.ListenUDP("udp4", at)
			return err
		})
		defer server.Close()
		datagram := make([]byte, 1400)
		_, err := way.from.Dial(rig.UDP(way.to.IPv4, at.Port)).Write(datagram)
		err = errors.Join(err, server.SetDeadline(time.Now().Add(kernelPatience)))
		if size, readErr := server.Read(datagram); size != len(datagram) {
			t.Errorf("%d bytes came to %s: %v", size, way.to.Name, errors.Join(err, readErr))
		}
	}
}

func TestBandwidthIsMendedAndRemoved(t *testing.T) {
	s := newSite(t)
	idle := s.idleWith(limited)
	web := s.attach("web", limited, limits(limitedRate, limitedRate), rig.Publish(8080, 80))
	s.wantWorking(web, 8080)
	s.host.Diagnose().WantNone()

	s.host.Sh("rm -rf /run/gangway; " + wipeState)
	s.host.MustGangway("repair")
	veth := attachmentName("web")
	ifb := strings.Replace(veth, "vethg", "ifbgw", 1)
	for _, damage := range []string{
		"tc qdisc del dev " + veth + " root", "tc qdisc del dev " + veth + " ingress", "ip link set " + ifb + " down", "ip link del " + ifb,
	} {
		s.host.Sh("%s", damage)
		wantCNIError(t, web.Check(limited), "limit of 4000000 bit/s")
		s.host.MustGangway("repair")
		web.MustCheck(limited)
	}
	s.wantLimited(web, true, true)
	web.MustDel(limited)
	s.host.Unchanged(idle)

	s.lose(s.attach("lost", limited, limits(0, limitedRate)))
	s.host.MustGangway("gc")
	s.host.Unchanged(idle)
}

// migrate takes the reference bandwidth plugin out of the chain, so its DEL never comes.
func TestTheReferencesLimitGoesWithItsContainer(t *testing.T) {
	s := newSite(t)
	own := s.host.CNIPath
	useReference(t, s.host)
	chain := chainOf(`{"type": "bridge", "bridge": "gw-mynet", "isGateway": true, "ipam": {"type": "host-local", "subnet": "172.22.0.0/24"}}`,
		`{"type": "bandwidth", "capabilities": {"bandwidth": true}}`)
	web, db := s.attach("web", chain, limits(limitedRate, limitedRate)), s.attach("db", chain, limits(limitedRate, limitedRate))
	s.host.CNIPath = own
	wantLinks := func(want int) {
		t.Helper()
		if links := s.host.Run("ip", "-brief", "link", "show", "type", "ifb"); strings.Count(links, "bwp") != want {
			t.Errorf("want %d of the plugin's links, got:\n%s", want, links)
		}
	}
	web.MustDel(limited, rig.IfName("eth1"))
	wantLinks(2)
	web.MustDel(limited)
	wantLinks(1)
	s.lose(db)
	db.MustDel(limited)
	wantLinks(0)
}
