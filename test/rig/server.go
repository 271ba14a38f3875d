package rig

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A Server answers each line or datagram with that text, the client's address
// as it saw it, and its node's name. It stops with its node at the latest.
type Server struct {
	node *Node
	// bound has the inodes of the listening sockets.
	bound map[uint32]bool

	mu      sync.Mutex
	sockets map[io.Closer]bool // nil once closed
}

// Serve answers on ports over TCP and UDP, at every address of both families.
func (n *Node) Serve(ports ...int) *Server {
	n.t.Helper()
	var targets []Target
	for _, port := range ports {
		targets = append(targets, Targets(port, netip.IPv4Unspecified(), netip.IPv6Unspecified())...)
	}
	return n.ServeOn(targets...)
}

// ServeOn answers at exactly the given targets. "::" takes IPv6 only.
func (n *Node) ServeOn(targets ...Target) *Server {
	n.t.Helper()
	s := &Server{node: n, bound: map[uint32]bool{}, sockets: map[io.Closer]bool{}}
	n.own(closerFunc(s.stop))
	n.MustDo(func() error {
		for _, target := range targets {
			if err := s.listen(target); err != nil {
				return err
			}
		}
		return nil
	})
	return s
}

// Close stops the server, resets its connections, and waits until its ports are
// free: a process that any test is just starting holds a copy of every socket.
func (s *Server) Close() {
	s.node.t.Helper()
	s.stop()
	Eventually(s.node.t, patience, func() error { return s.node.Do(s.unbound) })
}

func (s *Server) unbound() error {
	for _, list := range []func(uint8) ([]*netlink.Socket, error){netlink.SocketDiagTCP, netlink.SocketDiagUDP} {
		for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
			sockets, err := list(family)
			if err != nil {
				return err
			}
			for _, socket := range sockets {
				if s.bound[socket.INode] {
					return fmt.Errorf("%s: port %d is still bound", s.node.Name, socket.ID.SourcePort)
				}
			}
		}
	}
	return nil
}

func (s *Server) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for socket := range s.sockets {
		socket.Close()
	}
	s.sockets = nil
}

func (s *Server) track(socket io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sockets == nil {
		socket.Close()
		return
	}
	s.sockets[socket] = true
}

func (s *Server) drop(socket io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	socket.Close()
	delete(s.sockets, socket)
}

// prepare notes a socket's inode, and has a UDP socket tell at which address it was asked.
func (s *Server) prepare(fd int, target Target) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	s.bound[uint32(stat.Ino)] = true
	switch {
	case target.Protocol == "tcp":
		return nil
	case target.Addr().Is6():
		return unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
	default:
		return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
	}
}

func (s *Server) listen(target Target) error {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		if failed := raw.Control(func(fd uintptr) { err = s.prepare(int(fd), target) }); failed != nil {
			return failed
		}
		return err
	}}
	if target.Protocol == "tcp" {
		// A Multipath TCP socket is listed differently, and outlives its close.
		config.SetMultipathTCP(false)
		listener, err := config.Listen(context.Background(), target.network(), target.AddrPort.String())
		if err != nil {
			return err
		}
		s.track(listener)
		go s.accept(listener)
		return nil
	}
	conn, err := config.ListenPacket(context.Background(), target.network(), target.AddrPort.String())
	if err != nil {
		return err
	}
	s.track(conn)
	go s.answerDatagrams(conn.(*net.UDPConn))
	return nil
}

func (s *Server) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		closeAbruptly(conn)
		s.track(conn)
		go func() {
			defer s.drop(conn)
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				_, _ = conn.Write(s.answer(lines.Text(), conn.RemoteAddr().(*net.TCPAddr).AddrPort()))
			}
		}()
	}
}

func (s *Server) answerDatagrams(conn *net.UDPConn) {
	buf, info := make([]byte, 2048), make([]byte, 128)
	for {
		size, infoSize, _, client, err := conn.ReadMsgUDPAddrPort(buf, info)
		if err != nil {
			return
		}
		_, _, _ = conn.WriteMsgUDPAddrPort(s.answer(string(buf[:size]), client), replyFrom(info[:infoSize]), client)
	}
}

// replyFrom turns a datagram's packet info into the control message that sends
// the answer from the address that was asked, by whichever route fits.
func replyFrom(info []byte) []byte {
	header, data, _, err := unix.ParseOneSocketControlMessage(info)
	switch {
	case err != nil:
		return nil
	case header.Level == unix.IPPROTO_IP:
		return unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: [4]byte(data[4:8])})
	default:
		return unix.PktInfo6(&unix.Inet6Pktinfo{Addr: [16]byte(data[:16])})
	}
}

func (s *Server) answer(question string, client netip.AddrPort) []byte {
	return fmt.Appendf(nil, "%s %s %s\n", strings.TrimSpace(question), client.Addr().Unmap().WithZone(""), s.node.Name)
}

// closeAbruptly makes Close reset a TCP connection. One that is still saying
// goodbye would keep its namespace alive.
func closeAbruptly(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
}
