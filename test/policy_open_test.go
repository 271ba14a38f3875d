package test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// openConn is a TCP connection or a UDP flow of which the test holds both ends.
type openConn struct {
	name string
	// speaker sends the next packet, and hearer answers it.
	speaker, hearer net.Conn
	udp             bool
}

// openConns opens a connection of each protocol and family to port at addrs, for
// each end that may speak next. server takes them at its own port.
func openConns(t *testing.T, client, server *rig.Node, addrs []netip.Addr, port, own int) (conns []openConn) {
	t.Helper()
	for _, target := range rig.Targets(port, addrs...) {
		for _, speaker := range []string{"client", "server"} {
			c := openConn{name: fmt.Sprintf("%s to %s at %v, where the %s speaks", client.Name, server.Name, target, speaker), udp: target.Protocol == "udp"}
			c.speaker, c.hearer = connectEnds(t, client, server, target, own)
			if err := c.exchange(kernelPatience); err != nil {
				t.Fatalf("%s: %v", c.name, err)
			}
			if speaker == "server" {
				c.speaker, c.hearer = c.hearer, c.speaker
			}
			conns = append(conns, c)
		}
	}
	return conns
}

func connectEnds(t *testing.T, client, server *rig.Node, target rig.Target, own int) (near, far net.Conn) {
	t.Helper()
	// The flows to one port each have a socket of their own.
	listening := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) })
	}}
	address := netip.AddrPortFrom(server.IPv4, uint16(own))
	if target.Addr().Is6() {
		address = netip.AddrPortFrom(server.IPv6, uint16(own))
	}
	if target.Protocol == "udp" {
		near = client.Dial(target)
		source := near.LocalAddr().String()
		dialer := net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(address), Control: listening.Control}
		server.MustDo(func() (err error) { far, err = dialer.Dial("udp", source); return err })
	} else {
		var listener net.Listener
		// A process that another test is just starting holds a copy of the last listener.
		rig.Eventually(t, kernelPatience, func() error {
			return server.Do(func() (err error) { listener, err = listening.Listen(t.Context(), "tcp", address.String()); return err })
		})
		defer listener.Close()
		near = client.Dial(target)
		server.MustDo(func() (err error) { far, err = listener.Accept(); return err })
		_ = far.(*net.TCPConn).SetLinger(0)
	}
	t.Cleanup(func() { far.Close() })
	return near, far
}

func sendByte(from, to net.Conn, timeout time.Duration) error {
	_, err := from.Write([]byte{0})
	if err = errors.Join(err, to.SetReadDeadline(time.Now().Add(timeout))); err == nil {
		_, err = to.Read(make([]byte, 1))
	}
	return err
}

func (c openConn) exchange(timeout time.Duration) error {
	return errors.Join(sendByte(c.speaker, c.hearer, timeout), sendByte(c.hearer, c.speaker, timeout))
}

// wantOpenAndCut checks that each of open carries data both ways, and that none of cut delivers its next packet.
func wantOpenAndCut(t *testing.T, open, cut []openConn) {
	t.Helper()
	var probes sync.WaitGroup
	for _, c := range open {
		probes.Go(func() {
			if err := c.exchange(10 * time.Second); err != nil {
				t.Errorf("%s was cut: %v", c.name, err)
			}
		})
	}
	for _, c := range cut {
		probes.Go(func() {
			if err := sendByte(c.speaker, c.hearer, 300*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, os.ErrPermission) {
				t.Errorf("%s goes on (%v)", c.name, err)
			}
		})
	}
	probes.Wait()
}

// onlyPort81 limits db's ingress and ci's egress to port 81. Nothing stops either
// from being at the other end of a connection, so one that came back reversed would pass.
const onlyPort81 = `{"policies": [
	{"name": "db", "select": {"namespace": "db"}, "ingress": [{"from": [{"namespace": "web"}, {"outside": true}], "ports": ["81"]}]},
	{"name": "ci", "select": {"namespace": "ci"}, "egress": [{"to": [{"host": true}, {"namespace": "web"}], "ports": ["81/tcp", "81/udp"]}]}]}`

// portsSite has the jobs of onlyPort81. db publishes each port at 8000 more.
type portsSite struct {
	*site
	web, db, ci *rig.Container
}

func newPortsSite(t *testing.T, policies string) portsSite {
	s := portsSite{site: newSite(t)}
	s.host.WritePolicy("site.json", policies)
	add := func(name string, options ...rig.Option) *rig.Container {
		c := s.host.Container(name)
		c.MustAdd(mynet, append(options, rig.Job(name, name))...)
		return c
	}
	var ports []rig.Port
	for _, protocol := range []string{"tcp", "udp"} {
		ports = append(ports, rig.Port{HostPort: 8081, ContainerPort: 81, Protocol: protocol}, rig.Port{HostPort: 8082, ContainerPort: 82, Protocol: protocol})
	}
	s.web, s.db, s.ci = add("web"), add("db", rig.Ports(ports...)), add("ci")
	return s
}

// direct opens the connections to port that need no NAT.
func (s portsSite) direct(port int) (conns []openConn) {
	for _, ends := range [][2]*rig.Node{{s.web.Node, s.db.Node}, {s.ci.Node, s.web.Node}, {s.ci.Node, s.host.Node}} {
		conns = append(conns, openConns(s.t, ends[0], ends[1], ends[1].Addrs(), port, port)...)
	}
	return conns
}

func (s portsSite) every(port int) []openConn {
	return append(s.direct(port), openConns(s.t, s.client, s.db.Node, s.host.Addrs(), 8000+port, port)...)
}

func TestPolicyEndsTheConnectionsThatItForbids(t *testing.T) {
	const everything = `{"policies": [{"name": "all", "select": {}, "ingress": [{}], "egress": [{}]}]}`
	for name, c := range map[string]struct{ before, meanwhile string }{
		"the first policy":        {`{"policies": []}`, ""},
		"a narrower policy":       {everything, ""},
		"a policy during a flush": {everything, "nft flush ruleset"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newPortsSite(t, c.before)
			allowed, forbidden := s.every(81), s.every(82)
			s.host.Sh("%s", c.meanwhile)
			s.host.WritePolicy("site.json", onlyPort81)
			s.host.MustGangway("repair")
			wantOpenAndCut(t, allowed, forbidden)
			s.db.MustCheck(mynet)
		})
	}
}

func TestPolicyEndsTheConnectionsOfAFlushsGap(t *testing.T) {
	for name, rule := range map[string]string{
		"seen by conntrack": "add table inet other; add chain inet other input; add rule inet other input ct state new",
		"unseen":            "",
	} {
		t.Run(name, func(t *testing.T) {
			s := newPortsSite(t, onlyPort81)
			s.host.Sh("nft 'flush ruleset; %s'", rule)
			allowed, forbidden := s.direct(81), s.direct(82)
			if rule == "" { // nothing tells a datagram that goes on from one that begins
				allowed, forbidden = overTCP(allowed), overTCP(forbidden)
			}
			s.host.MustGangway("repair")
			wantOpenAndCut(t, allowed, forbidden)
		})
	}
}

// Loading br_netfilter shows conntrack the connections within a bridge, long after they began.
func TestPolicyEndsAConnectionThatConntrackTookForReversed(t *testing.T) {
	s := newPortsSite(t, `{"policies": []}`)
	const filter = "sysctl net.bridge.bridge-nf-call-iptables=%[1]d net.bridge.bridge-nf-call-ip6tables=%[1]d"
	s.host.Sh(filter, 0)
	open := func(port int) []openConn {
		return overTCP(openConns(t, s.web.Node, s.db.Node, s.db.Addrs(), port, port))
	}
	allowed, forbidden := open(81), open(82)
	s.host.Sh(filter, 1)
	wantOpenAndCut(t, slices.Concat(allowed, forbidden), nil)
	s.host.WritePolicy("site.json", onlyPort81)
	s.host.MustGangway("repair")
	wantOpenAndCut(t, allowed, forbidden)
}

func overTCP(conns []openConn) []openConn {
	return slices.DeleteFunc(conns, func(c openConn) bool { return c.udp })
}
