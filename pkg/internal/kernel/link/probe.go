package link

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A neighbour answers in about a millisecond.
const (
	probes    = 3
	probeWait = 50 * time.Millisecond
)

// From RFC 826 and RFC 4861.
const (
	arpSenderAt           = 14
	arpTargetAt           = 24
	ipv6SourceAt          = 8
	ipv6Header            = 40
	neighborSolicitation  = 135
	neighborAdvertisement = 136
	ndTargetAt            = ipv6Header + 8
)

// WhoHas asks a link's neighbours for several addresses at once. It returns the MAC
// that answers for each, or "". Nobody answers on a link that is down.
func (h *Host) WhoHas(name string, addrs []netip.Addr) (map[netip.Addr]string, error) {
	l, err := h.Link(name)
	if err != nil {
		return nil, err
	}
	macs, errs := make([]net.HardwareAddr, len(addrs)), make([]error, len(addrs))
	var asking sync.WaitGroup
	for i, addr := range addrs {
		if l != nil && isUp(l) {
			asking.Go(func() { macs[i], errs[i] = whoHas(l, addr) })
		}
	}
	asking.Wait()
	answers := map[netip.Addr]string{}
	for i, addr := range addrs {
		if errs[i] != nil {
			return nil, fmt.Errorf("ask %s whether %s is in use: %w", name, addr, errs[i])
		}
		answers[addr] = macs[i].String()
	}
	return answers, nil
}

// whoHas asks a link's neighbours for addr, and returns the MAC that answers, or
// nil. It asks from no address, as duplicate detection does, so no neighbour
// caches anything and no ARP proxy answers. Of two machines that ask at once, the one
// with the higher MAC counts as having the address.
func whoHas(l netlink.Link, addr netip.Addr) (net.HardwareAddr, error) {
	kind, to, question := arpProbe(l.Attrs().HardwareAddr, addr)
	if addr.Is6() {
		kind, to, question = ndProbe(addr)
	}
	protocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, kind))
	at := &unix.SockaddrLinklayer{Protocol: protocol, Ifindex: l.Attrs().Index, Halen: uint8(len(to))}
	copy(at.Addr[:], to)

	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket: %w", err)
	}
	defer unix.Close(fd)
	err = errors.Join(unix.Bind(fd, at), unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, new(unix.NsecToTimeval(int64(probeWait)))))
	packet := make([]byte, 128)
	for i := 0; i < probes && err == nil; i++ {
		err = unix.Sendto(fd, question, 0, at)
		for deadline := time.Now().Add(probeWait); err == nil && time.Now().Before(deadline); {
			size, from, _ := unix.Recvfrom(fd, packet, 0)
			sender, ok := from.(*unix.SockaddrLinklayer)
			if !ok || sender.Pkttype == unix.PACKET_OTHERHOST {
				continue
			}
			outranks := bytes.Compare(sender.Addr[:6], l.Attrs().HardwareAddr) > 0
			if answersFor(packet[:size], addr) || outranks && probesFor(packet[:size], addr) {
				return sender.Addr[:6], nil
			}
		}
	}
	return nil, err
}

func arpProbe(own net.HardwareAddr, addr netip.Addr) (kind uint16, to net.HardwareAddr, packet []byte) {
	request := []byte{0, 1, 8, 0, 6, 4, 0, 1} // Ethernet, IPv4, their sizes, and "who has"
	return unix.ETH_P_ARP, bytes.Repeat([]byte{0xff}, 6), slices.Concat(request, own, make([]byte, 4+6), addr.AsSlice())
}

func ndProbe(addr netip.Addr) (kind uint16, to net.HardwareAddr, packet []byte) {
	target := addr.AsSlice()
	group := append([]byte{0xff, 2, 11: 1, 12: 0xff}, target[13:]...) // its solicited-node group
	message := append([]byte{neighborSolicitation, 7: 0}, target...)

	sum := uint32(len(message) + unix.IPPROTO_ICMPV6)
	for word := range slices.Chunk(slices.Concat(group, message), 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	sum = sum>>16 + sum&0xffff
	binary.BigEndian.PutUint16(message[2:], ^uint16(sum+sum>>16))

	header := []byte{6 << 4, 5: byte(len(message)), unix.IPPROTO_ICMPV6, 255}
	return unix.ETH_P_IPV6, append([]byte{0x33, 0x33}, group[12:]...), slices.Concat(header, make([]byte, 16), group, message)
}

func holdsAt(packet []byte, at int, addr netip.Addr) bool {
	return len(packet) > at && bytes.HasPrefix(packet[at:], addr.AsSlice())
}

func isDiscovery(packet []byte, kind byte, target netip.Addr) bool {
	return holdsAt(packet, ndTargetAt, target) && packet[6] == unix.IPPROTO_ICMPV6 && packet[ipv6Header] == kind
}

func answersFor(packet []byte, addr netip.Addr) bool {
	if addr.Is4() {
		return holdsAt(packet, arpSenderAt, addr)
	}
	return isDiscovery(packet, neighborAdvertisement, addr)
}

func probesFor(packet []byte, addr netip.Addr) bool {
	if addr.Is4() {
		return holdsAt(packet, arpSenderAt, netip.IPv4Unspecified()) && holdsAt(packet, arpTargetAt, addr)
	}
	return holdsAt(packet, ipv6SourceAt, netip.IPv6Unspecified()) && isDiscovery(packet, neighborSolicitation, addr)
}
