package test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

// A tap sends and receives whole frames on a node's link.
type tap struct {
	t          *testing.T
	name       string
	index      int
	mac        net.HardwareAddr
	ipv4, ipv6 netip.Addr
	socket     *os.File
}

func newTap(t *testing.T, n *rig.Node, link string) tap {
	p := tap{t: t, name: n.Name, ipv4: n.IPv4, ipv6: n.IPv6}
	n.MustDo(func() error {
		device, err := net.InterfaceByName(link)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		p.index, p.mac, p.socket = device.Index, device.HardwareAddr, os.NewFile(uintptr(fd), link)
		t.Cleanup(func() { p.socket.Close() })
		everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everything, Ifindex: device.Index})
	})
	return p
}

func (p tap) linkLocal() netip.Addr {
	m := p.mac
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]})
}

const markSize = 16

// datagramFrame returns a UDP datagram whose payload is left for delivered to add.
func datagramFrame(fromMAC, toMAC net.HardwareAddr, from, to netip.Addr) []byte {
	udp := []byte{0x30, 0x39, 0, 9, 0, 8 + markSize, 0, 0}
	if from.Is6() {
		return slices.Concat(toMAC, fromMAC, []byte{0x86, 0xdd, 0x60, 0, 0, 0, 0, 8 + markSize, unix.IPPROTO_UDP, 64}, from.AsSlice(), to.AsSlice(), udp)
	}
	header := slices.Concat([]byte{0x45, 0, 0, 28 + markSize, 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0}, from.AsSlice(), to.AsSlice())
	sum := 0
	for pair := range slices.Chunk(header, 2) {
		sum += int(binary.BigEndian.Uint16(pair))
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum%0xffff))
	return slices.Concat(toMAC, fromMAC, []byte{0x08, 0}, header, udp)
}

// plainFrames returns what policy judges: unicast between the ends' own addresses.
func plainFrames(from, to tap) map[string][]byte {
	return map[string][]byte{
		"IPv4": datagramFrame(from.mac, to.mac, from.ipv4, to.ipv4),
		"IPv6": datagramFrame(from.mac, to.mac, from.ipv6, to.ipv6),
	}
}

// unjudgedFrames returns what a bridge carries, and rules about addresses would miss.
func unjudgedFrames(from, to tap) map[string][]byte {
	everyone, addr := net.HardwareAddr{255, 255, 255, 255, 255, 255}, netip.MustParseAddr
	frames := map[string][]byte{
		"link-local":       datagramFrame(from.mac, to.mac, from.linkLocal(), to.linkLocal()),
		"to link-local":    datagramFrame(from.mac, to.mac, from.ipv6, to.linkLocal()),
		"broadcast":        datagramFrame(from.mac, everyone, from.ipv4, addr("255.255.255.255")),
		"subnet broadcast": datagramFrame(from.mac, everyone, from.ipv4, addr("172.22.0.255")),
		"IPv4 multicast":   datagramFrame(from.mac, net.HardwareAddr{1, 0, 0x5e, 0, 0, 251}, from.ipv4, addr("224.0.0.251")),
		"IPv6 multicast":   datagramFrame(from.mac, net.HardwareAddr{0x33, 0x33, 0, 0, 0, 1}, from.ipv6, addr("ff02::1")),
		"another address":  datagramFrame(from.mac, to.mac, from.ipv4, addr("198.51.100.2")),
		"not IP":           slices.Concat(to.mac, from.mac, []byte{0x88, 0xb5}),
	}
	for name, frame := range plainFrames(from, to) {
		frames[name+" in VLAN 0"] = slices.Concat(frame[:12], []byte{0x81, 0, 0, 0}, frame[12:])
		frames[name+" in service VLAN 0"] = slices.Concat(frame[:12], []byte{0x88, 0xa8, 0, 0}, frame[12:])
	}
	return frames
}

// forgedFrames returns what from would send to pass as victim.
func forgedFrames(from, victim, to tap) map[string][]byte {
	frames := map[string][]byte{}
	for name, frame := range plainFrames(victim, to) {
		frames[name+" with a forged MAC and source"] = frame
		frames[name+" with a forged source"] = slices.Concat(frame[:6], from.mac, frame[12:])
	}
	return frames
}

var framesSent atomic.Int64

// delivered sends frames once each, and returns the names of those that arrive within timeout.
func (p tap) delivered(to tap, frames map[string][]byte, timeout time.Duration) []string {
	p.t.Helper()
	pending := map[string][]byte{}
	for name, frame := range frames {
		pending[name] = fmt.Appendf(nil, "frame %010d", framesSent.Add(1))
		if _, err := p.socket.Write(slices.Concat(frame, pending[name])); err != nil {
			p.t.Fatalf("%s: send %s: %v", p.name, name, err)
		}
	}
	var arrived []string
	_ = to.socket.SetReadDeadline(time.Now().Add(timeout))
	for buf := make([]byte, 2048); len(pending) > 0; {
		size, err := to.socket.Read(buf)
		if err != nil {
			break
		}
		for name, mark := range pending {
			if bytes.Contains(buf[:size], mark) {
				arrived = append(arrived, name)
				delete(pending, name)
			}
		}
	}
	slices.Sort(arrived)
	return arrived
}

func (p tap) wantAllReach(to tap, frames map[string][]byte) {
	p.t.Helper()
	if got := p.delivered(to, frames, 10*time.Second); len(got) != len(frames) {
		p.t.Errorf("from %s to %s: only %q arrived, of %q", p.name, to.name, got, slices.Sorted(maps.Keys(frames)))
	}
}

func (p tap) wantNoneReach(to tap, frames map[string][]byte) {
	p.t.Helper()
	if got := p.delivered(to, frames, 200*time.Millisecond); len(got) > 0 {
		p.t.Errorf("from %s to %s: %q arrived", p.name, to.name, got)
	}
}

// portOnBridge returns a machine that is plugged into a bridge, as the LAN is into a shared one.
func (s *tenancy) portOnBridge(bridge string) tap {
	machine := s.host.Container("machine")
	s.host.Sh(`ip link add lan0 master %s up type veth peer name eth0 netns machine`, bridge)
	machine.Sh(`ip link set eth0 up`)
	machine.IPv4, machine.IPv6 = netip.MustParseAddr("172.22.0.200"), netip.MustParseAddr("fd00:22::200")
	rig.Eventually(s.t, 10*time.Second, func() error {
		if state := s.host.ReadFile("/sys/class/net/lan0/brport/state"); state != "3\n" {
			return fmt.Errorf("lan0 is in state %s, and does not forward", state)
		}
		return nil
	})
	return newTap(s.t, machine.Node, "eth0")
}

func (s *tenancy) tapped(namespace, id string) tap {
	return newTap(s.t, s.job(namespace, id).Node, "eth0")
}

// Each policy allows all that it can, so that only the kind of frame decides.
func TestPolicyDropsFramesThatItCannotJudge(t *testing.T) {
	s := newTenancy(t)
	open, other, server, client := s.tapped("a", "open"), s.tapped("a", "other"), s.tapped("a", "server"), s.tapped("a", "client")
	machine := s.portOnBridge(mynetBridge)
	pairs := [][2]tap{{open, server}, {machine, server}, {client, open}}
	fromLinkLocal := func(from, to tap) map[string][]byte {
		return map[string][]byte{"from link-local": datagramFrame(from.mac, to.mac, from.linkLocal(), to.ipv6)}
	}
	for _, pair := range pairs {
		pair[0].wantAllReach(pair[1], unjudgedFrames(pair[0], pair[1]))
	}

	s.apply(`{"policies": [
		{"name": "server", "select": {"namespace": "a", "job": "server"}, "ingress": [{}]},
		{"name": "client", "select": {"namespace": "a", "job": "client"}, "egress": [{}]}]}`)
	for _, pair := range pairs {
		pair[0].wantAllReach(pair[1], plainFrames(pair[0], pair[1]))
		pair[0].wantNoneReach(pair[1], unjudgedFrames(pair[0], pair[1]))
	}
	open.wantNoneReach(server, fromLinkLocal(open, server))
	client.wantNoneReach(open, fromLinkLocal(client, open))
	open.wantAllReach(other, fromLinkLocal(open, other))
	machine.wantAllReach(open, unjudgedFrames(machine, open))

	// The client's LAN gets no multicast from it either.
	toLAN := unjudgedFrames(client, machine)
	delete(toLAN, "another address")
	delete(toLAN, "subnet broadcast")
	client.wantAllReach(machine, plainFrames(client, machine))
	client.wantNoneReach(machine, toLAN)
}

// The host's services also listen on its link-local addresses, and hear broadcast and multicast.
func TestPolicyClosesEveryWayToTheHost(t *testing.T) {
	s := newTenancy(t)
	build := s.job("ci", "build")
	var listener net.PacketConn
	s.host.MustDo(func() (err error) { listener, err = net.ListenPacket("udp", ":4646"); return err })
	defer listener.Close()
	bridge := newTap(t, s.host.Node, mynetBridge)
	// A zone goes by number: Go keeps one table of link names for all namespaces.
	eth0 := newTap(t, build.Node, "eth0").index
	ways := []string{
		"172.22.0.1", "172.22.0.255", "255.255.255.255", "[fd00:22::1]", "[fd00:22::]",
		fmt.Sprintf("[ff02::1%%%d]", eth0), fmt.Sprintf("[%s%%%d]", bridge.linkLocal(), eth0),
	}
	heard := func(timeout time.Duration) (arrived []string) {
		for _, way := range ways {
			build.MustDo(func() error {
				conn, err := net.Dial("udp", way+":4646")
				if err != nil {
					return err
				}
				defer conn.Close()
				_, err = conn.Write([]byte(way))
				return err
			})
		}
		_ = listener.SetReadDeadline(time.Now().Add(timeout))
		for buf := make([]byte, 64); len(arrived) < len(ways); {
			size, _, err := listener.ReadFrom(buf)
			if err != nil {
				break
			}
			arrived = append(arrived, string(buf[:size]))
		}
		return arrived
	}
	if got := heard(10 * time.Second); len(got) != len(ways) {
		t.Fatalf("with no policy, only %q arrived, of %q", got, ways)
	}
	s.apply(`{"policies": [{"name": "all but the host", "select": {}, "egress": [{"to": [{"cidr": "0.0.0.0/0"}, {"cidr": "::/0"}, {"outside": true}]}]}]}`)
	s.wantEgress(build)
	if got := heard(300 * time.Millisecond); len(got) > 0 {
		t.Errorf("%q arrived", got)
	}
}

func TestPolicyIsNotFooledByForgery(t *testing.T) {
	eachMode(t, func(s *tenancy) {
		db := s.job("team-a", "db")
		server, friend, forger, open := newTap(s.t, db.Node, "eth0"), s.tapped("team-a", "web"), s.tapped("team-b", "web"), s.tapped("default", "web")
		bridge := map[string]string{mynet: mynetBridge, namesChain: "cni0"}[s.conflist]
		machine := s.portOnBridge(bridge)
		// The LAN sends to the published port, from the friend's address.
		lan, uplink := newTap(s.t, s.client, rig.Uplink), newTap(s.t, s.host.Node, rig.Uplink)
		viaPort := forgedFrames(lan, friend, uplink)
		for name, frame := range viaPort {
			binary.BigEndian.PutUint16(frame[len(frame)-6:], uint16(s.ports[db]))
			if !bytes.Equal(frame[6:12], lan.mac) {
				delete(viaPort, name)
			}
		}
		lan.wantAllReach(server, viaPort)
		forger.wantAllReach(server, forgedFrames(forger, friend, server))
		machine.wantAllReach(server, forgedFrames(machine, friend, server))

		s.apply(policyRecipe(s.t, "tenants"))
		s.host.Run("conntrack", "-F")
		forger.wantNoneReach(server, forgedFrames(forger, friend, server))
		forger.wantNoneReach(open, forgedFrames(forger, friend, open))
		machine.wantNoneReach(server, forgedFrames(machine, friend, server))
		lan.wantNoneReach(server, viaPort)
		friend.wantAllReach(server, plainFrames(friend, server))
		forger.wantAllReach(open, plainFrames(forger, open))

		late := s.tapped("team-b", "late")
		late.wantNoneReach(open, forgedFrames(late, friend, open))
		s.apply(`{"policies": []}`)
		late.wantAllReach(open, forgedFrames(late, friend, open))
		forger.wantAllReach(open, forgedFrames(forger, friend, open))
	})
}
