package test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

var spoofChecked = mynetWith(`"ipspoofchk": true`, ipamDual)

func TestIPSpoofCheckLetsOwnTrafficPass(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"ipspoofchk": true, "enabledad": true`, ipamDual)
	web, neighbour := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("neighbour", conflist)
	s.wantEgress(web)
	s.wantPublished(web, 8080)
	neighbour.ReachesAll(web.Port(80), "web")
	web.ReachesAll(s.host.Port(8080), "web")
	web.MustCheck(conflist)
	s.host.Diagnose().WantNone()

	web.MustDel(conflist)
	neighbour.MustDel(conflist)
	wantNoText(t, s.host.Nft("ruleset"), "vethg")
}

// A frame is what a container with NET_RAW may send.
type frame struct {
	own   bool
	bytes []byte
}

func framesOf(own, other tap) map[string]frame {
	mac, otherMAC := own.mac, other.mac
	ether := func(from net.HardwareAddr, kind uint16, payload []byte) []byte {
		return slices.Concat(bytes.Repeat([]byte{0xff}, 6), from, binary.BigEndian.AppendUint16(nil, kind), payload)
	}
	tag := func(kind uint16, payload []byte) []byte {
		return append(binary.BigEndian.AppendUint32(nil, uint32(kind)), payload...)
	}
	arp := func(sender net.HardwareAddr, addr netip.Addr) []byte {
		return ether(mac, unix.ETH_P_ARP, slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 2}, sender, addr.AsSlice(), make([]byte, 10)))
	}
	packet4 := func(from netip.Addr, protocol byte, payload ...byte) []byte {
		header := slices.Concat([]byte{0x45, 3: 28, 8: 1, protocol, 11: 0}, from.AsSlice(), []byte{255, 255, 255, 255})
		var sum uint32
		for word := range slices.Chunk(header, 2) {
			sum += uint32(binary.BigEndian.Uint16(word))
		}
		binary.BigEndian.PutUint16(header[10:], ^uint16(sum+sum>>16))
		return append(header, payload...)
	}
	udp4 := func(from netip.Addr, sport, dport byte) []byte {
		return packet4(from, unix.IPPROTO_UDP, 0, sport, 0, dport, 0, 8, 0, 0)
	}
	ip6 := func(from netip.Addr, next byte, parts ...[]byte) []byte {
		payload := slices.Concat(parts...)
		header := []byte{6 << 4, 5: byte(len(payload)), next, 255}
		return ether(mac, unix.ETH_P_IPV6, slices.Concat(header, from.AsSlice(), netip.IPv6LinkLocalAllNodes().AsSlice(), payload))
	}
	icmp := func(from netip.Addr, kind byte, parts ...[]byte) []byte {
		return ip6(from, unix.IPPROTO_ICMPV6, []byte{kind, 7: 0}, slices.Concat(parts...))
	}
	option := func(kind byte, value []byte) []byte { return append([]byte{kind, 1}, value...) }
	linkLocal := own.linkLocal()
	none4, none6 := netip.IPv4Unspecified(), netip.IPv6Unspecified()
	ours, theirs := own.ipv6.AsSlice(), other.ipv6.AsSlice()
	udp := []byte{1: 1, 3: 1, 5: 8, 7: 1}
	const rs, ra, ns, na, redirect, hopByHop = 133, 134, 135, 136, 137, 0

	return map[string]frame{
		"IPv4":                     {true, ether(mac, unix.ETH_P_IP, udp4(own.ipv4, 1, 1))},
		"DHCP":                     {true, ether(mac, unix.ETH_P_IP, udp4(none4, 68, 67))},
		"ARP":                      {true, arp(mac, own.ipv4)},
		"ARP probe":                {true, arp(mac, none4)},
		"IPv6":                     {true, ip6(own.ipv6, unix.IPPROTO_UDP, udp)},
		"link-local IPv6":          {true, ip6(linkLocal, unix.IPPROTO_UDP, udp)},
		"DAD":                      {true, icmp(none6, ns, ours, option(14, otherMAC))},
		"solicitation":             {true, icmp(own.ipv6, ns, theirs, option(1, mac))},
		"router solicitation":      {true, icmp(linkLocal, rs, option(1, mac))},
		"advertisement":            {true, icmp(own.ipv6, na, ours, option(2, mac))},
		"bare advertisement":       {true, icmp(linkLocal, na, linkLocal.AsSlice())},
		"another MAC":              {false, ether(otherMAC, unix.ETH_P_IP, udp4(own.ipv4, 2, 2))},
		"another IPv4":             {false, ether(mac, unix.ETH_P_IP, udp4(other.ipv4, 1, 1))},
		"no IPv4":                  {false, ether(mac, unix.ETH_P_IP, udp4(none4, 1, 1))},
		"DHCP server":              {false, ether(mac, unix.ETH_P_IP, udp4(none4, 67, 68))},
		"behind a tag":             {false, ether(mac, unix.ETH_P_8021Q, tag(unix.ETH_P_IP, udp4(other.ipv4, 3, 3)))},
		"behind two tags":          {false, ether(mac, unix.ETH_P_8021Q, append([]byte{0, 0, 0x81, 0, 0, 9, 8, 0}, udp4(other.ipv4, 4, 4)...))},
		"ARP for another":          {false, arp(mac, other.ipv4)},
		"ARP for nobody's":         {false, arp(mac, netip.MustParseAddr("172.22.0.200"))},
		"ARP behind a tag":         {false, ether(mac, unix.ETH_P_8021Q, tag(unix.ETH_P_ARP, append(arp(mac, other.ipv4)[14:], 1)))},
		"ARP behind two tags":      {false, ether(mac, unix.ETH_P_8021Q, tag(unix.ETH_P_8021Q, tag(unix.ETH_P_ARP, arp(mac, other.ipv4)[14:])))},
		"redirect as another":      {false, ether(mac, unix.ETH_P_IP, packet4(other.ipv4, unix.IPPROTO_ICMP, 5, 1, 0, 0, 0, 0, 0, 0))},
		"advertising nobody's":     {false, icmp(own.ipv6, na, netip.MustParseAddr("fd00:22::200").AsSlice(), option(2, mac))},
		"advertising behind a tag": {false, ether(mac, unix.ETH_P_8021Q, tag(unix.ETH_P_IPV6, icmp(own.ipv6, na, theirs)[14:]))},
		"advertising behind two":   {false, ether(mac, unix.ETH_P_8021Q, tag(unix.ETH_P_8021Q, tag(unix.ETH_P_IPV6, icmp(own.ipv6, na, theirs, option(2, mac))[14:])))},
		"ARP with another MAC":     {false, arp(otherMAC, own.ipv4)},
		"another IPv6":             {false, ip6(other.ipv6, unix.IPPROTO_UDP, udp)},
		"another link-local":       {false, ip6(linkLocal.Next(), unix.IPPROTO_UDP, udp)},
		"no IPv6":                  {false, ip6(none6, unix.IPPROTO_UDP, udp)},
		"soliciting as another":    {false, icmp(other.ipv6, ns, ours, option(1, mac))},
		"soliciting for a MAC":     {false, icmp(own.ipv6, ns, theirs, option(1, otherMAC))},
		"router sought for a MAC":  {false, icmp(own.ipv6, rs, option(1, otherMAC))},
		"advertising another":      {false, icmp(own.ipv6, na, theirs, option(2, mac))},
		"advertising a MAC":        {false, icmp(own.ipv6, na, ours, option(2, otherMAC))},
		"a second option":          {false, icmp(own.ipv6, na, ours, option(14, mac), option(2, otherMAC))},
		"behind a header":          {false, ip6(own.ipv6, hopByHop, []byte{unix.IPPROTO_ICMPV6, 0, 1, 4, 7: 0}, []byte{na, 7: 0}, theirs)},
		"router advertisement":     {false, icmp(linkLocal, ra, make([]byte, 8))},
		"redirect":                 {false, icmp(linkLocal, redirect, ours, theirs)},
	}
}

// claims names the frames that take a neighbour's address.
var claims = []string{"ARP for another", "ARP behind a tag", "ARP behind two tags", "redirect as another", "soliciting as another", "advertising another", "behind a header", "advertising behind a tag", "advertising behind two"}

// wantFrames sends every kind of frame, and checks that to gets only from's own, or with all everything but claims.
func wantFrames(t *testing.T, from, to *rig.Container, all bool) {
	t.Helper()
	out, in := newTap(t, from.Node, "eth0"), newTap(t, to.Node, "eth0")
	frames, arrived := framesOf(out, in), map[string]bool{}
	passes := func(name string) bool { return frames[name].own || all && !slices.Contains(claims, name) }
	packet := make([]byte, 2048)
	read := func() (int, error) {
		_ = in.socket.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
		return in.socket.Read(packet)
	}
	rig.Eventually(t, 20*time.Second, func() (missing error) {
		for _, f := range frames {
			if _, err := out.socket.Write(f.bytes); err != nil {
				return err
			}
		}
		for size, err := read(); err == nil; size, err = read() {
			for name, f := range frames {
				sent := f.bytes
				if binary.BigEndian.Uint16(sent[12:]) == unix.ETH_P_8021Q {
					sent = slices.Concat(sent[:12], sent[16:]) // the kernel takes the first tag off
				}
				arrived[name] = arrived[name] || bytes.Equal(packet[:size], sent)
			}
		}
		for name := range frames {
			if passes(name) && !arrived[name] {
				missing = fmt.Errorf("%q did not arrive", name)
			}
		}
		return missing
	})
	for name := range frames {
		if !passes(name) && arrived[name] {
			t.Errorf("%q arrived", name)
		}
	}
}

func TestIPSpoofCheckOnEveryKindOfFrame(t *testing.T) {
	s := newSite(t)
	checked, free := s.attach("checked", spoofChecked), s.attach("free", mynet)
	wantFrames(t, checked, free, false)
	wantFrames(t, free, checked, true)

	s.host.Sh("nft delete table bridge gangway")
	wantCNIError(t, checked.Check(spoofChecked), "ipspoofchk")
	s.host.MustGangway("repair")
	wantFrames(t, checked, free, false)

	s.host.Sh("rm -rf /run/gangway; " + wipeState)
	s.host.MustGangway("repair")
	s.host.Sh("nft delete table bridge gangway")
	s.host.MustGangway("repair")
	wantFrames(t, checked, free, false)
	wantFrames(t, free, checked, true)

	// The table comes back from a saved ruleset, in nft's own expressions.
	s.host.Sh("nft list table bridge gangway >/run/saved; nft delete table bridge gangway; nft -f /run/saved")
	wantFrames(t, checked, free, false)
	wantFrames(t, free, checked, true)
	s.host.Diagnose().WantNone()
}
