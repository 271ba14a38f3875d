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

	"golang.org/x/sys/unix"
)

// A Server answers each line or datagram with that text, the client's address
// as it saw it, and its node's name. It stops with its node at the latest.
type Server struct {
	name string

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
	s := &Server{name: n.Name, sockets: map[io.Closer]bool{}}
	n.own(s)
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

// Close stops the server and resets its connections.
func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for socket := range s.sockets {
		socket.Close()
	}
	s.sockets = nil
	return nil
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

func (s *Server) listen(target Target) error {
	if target.Protocol == "tcp" {
		var config net.ListenConfig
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
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		level, option := unix.IPPROTO_IP, unix.IP_PKTINFO
		if target.Addr().Is6() {
			level, option = unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO
		}
		if failed := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) }); failed != nil {
			return failed
		}
		return err
	}}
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
	return fmt.Appendf(nil, "%s %s %s\n", strings.TrimSpace(question), client.Addr().Unmap().WithZone(""), s.name)
}

// closeAbruptly makes Close reset a TCP connection. One that is still saying
// goodbye would keep its namespace alive.
func closeAbruptly(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
}
