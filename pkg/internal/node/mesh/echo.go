package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// Probes are ICMP echoes, which a peer's kernel answers whether or not its agent runs.

// echoID is the same for every probe, so that a peer costs one conntrack entry.
const echoID = 0x6777

// socket is a raw ICMP socket that never blocks.
type socket struct {
	fd   int
	ipv6 bool
}

// listen returns a socket that hears every ICMP message of a family.
func listen(ipv6 bool) (*socket, error) {
	family, protocol := unix.AF_INET, unix.IPPROTO_ICMP
	if ipv6 {
		family, protocol = unix.AF_INET6, unix.IPPROTO_ICMPV6
	}
	fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, os.NewSyscallError("open an ICMP socket", err)
	}
	return &socket{fd, ipv6}, nil
}

// dial returns a socket for one pair of addresses. With one socket for all, the
// packets that wait for dead neighbours would fill its buffer.
func dial(from, to netip.Addr) (*socket, error) {
	s, err := listen(to.Is6())
	if err != nil {
		return nil, err
	}
	if err := unix.Bind(s.fd, sockaddr(from)); err != nil {
		s.close()
		return nil, fmt.Errorf("probe from %s: %w", from, err)
	}
	_ = unix.Connect(s.fd, sockaddr(to)) // with no route, sending fails too
	return s, nil
}

func sockaddr(addr netip.Addr) unix.Sockaddr {
	if addr.Is6() {
		return &unix.SockaddrInet6{Addr: addr.As16()}
	}
	return &unix.SockaddrInet4{Addr: addr.As4()}
}

func (s *socket) close() { _ = unix.Close(s.fd) }

// headers is the size of an echo with no payload.
func (s *socket) headers() int {
	if s.ipv6 {
		return ipv6.HeaderLen + 8
	}
	return ipv4.HeaderLen + 8
}

// send sends an echo request. The kernel treats it as it does a workload's packet:
// it forbids routers to fragment it, and heeds one that says that it is too big.
func (s *socket) send(payload []byte) {
	message := icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: echoID, Data: payload}}
	if s.ipv6 {
		message.Type = ipv6.ICMPTypeEchoRequest
	}
	packet, _ := message.Marshal(nil) // which fails only for an unknown type
	_, _ = unix.Write(s.fd, packet)   // what cannot be sent gets no reply
}

// echo is a request or a reply that has arrived. Its payload lasts until the next.
type echo struct {
	from    netip.Addr
	reply   bool
	payload []byte
}

// receive passes each of the echoes that wait on s to f.
func (s *socket) receive(buffer []byte, f func(echo)) {
	const most = 1000 // so that a flood cannot hold up the probes
	for range most {
		n, from, err := unix.Recvfrom(s.fd, buffer, 0)
		if errors.Is(err, unix.EAGAIN) {
			return
		} else if err != nil {
			continue // an ICMP error, which the kernel reports once
		}
		packet, protocol, e := buffer[:n], unix.IPPROTO_ICMPV6, echo{}
		switch from := from.(type) {
		case *unix.SockaddrInet4:
			e.from, protocol, packet = netip.AddrFrom4(from.Addr), unix.IPPROTO_ICMP, packet[4*(packet[0]&0x0f):]
		case *unix.SockaddrInet6:
			e.from = netip.AddrFrom16(from.Addr)
		}
		message, err := icmp.ParseMessage(protocol, packet)
		if err != nil {
			continue
		}
		if body, ok := message.Body.(*icmp.Echo); ok && body.ID == echoID {
			e.reply, e.payload = message.Type == ipv4.ICMPTypeEchoReply || message.Type == ipv6.ICMPTypeEchoReply, body.Data
			f(e)
		}
	}
}

// finish closes s, and returns the size of the largest reply on it. That is 0 for none, or for no socket.
func (s *socket) finish(buffer []byte) (largest int) {
	if s == nil {
		return 0
	}
	defer s.close()
	s.receive(buffer, func(e echo) {
		if e.reply {
			largest = max(largest, s.headers()+len(e.payload))
		}
	})
	return largest
}
