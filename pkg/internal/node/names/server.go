// Package names is the name server of a Nomad cluster's jobs. It answers for Nomad's
// services, and passes other names to the client's own resolvers.
//
// nat.NamesTable brings it the lookups, and says who may ask for what. So the server
// keeps no list of containers or policies, and cannot lag behind an ADD.
package names

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
)

const (
	// heartbeat is short, since lookups miss the agent for that long after the table is made again.
	heartbeat = 200 * time.Millisecond
	// receiveBuffer holds the bursts of several floods beside the others' lookups.
	receiveBuffer = 8 << 20
	// mostLookups is how many a container may have under way. On a busy client, the
	// kernel lets more through than the agent can answer, and the others' would wait behind them.
	mostLookups = 1024
	// largestUDP is the size of answer that needs no fragments.
	largestUDP = 1232
)

// Server is the name server. Listen and Close are for one goroutine.
type Server struct {
	services  *services
	directory atomic.Pointer[Directory]
	upstreams atomic.Pointer[[]netip.AddrPort]
	// The quotas count each container's lookups, those of them at the client's resolvers, and its connections.
	underWay, forwards, connections quota
	lookups                         [len(results)]atomic.Int64

	// at is where it listens, until stop is called.
	at   netip.Addr
	stop func()

	mu     sync.Mutex
	reader ruleset.Reader
	tables *nat.Tables
}

// result is what became of a lookup.
type result int

const (
	answered result = iota
	forwarded
	denied
	failed
)

var results = [...]string{"answered", "forwarded", "denied", "failed"}

// New returns a server that has at most so many blocking queries open at Nomad.
func New(ctx context.Context, nomad *api.Client, blocking int) (*Server, error) {
	reader, err := ruleset.Open()
	if err != nil {
		return nil, err
	}
	s := &Server{
		services: newServices(ctx, nomad, blocking), reader: reader, tables: nat.New(reader),
		underWay: quota{most: mostLookups}, forwards: quota{most: mostForwards}, connections: quota{most: mostConnections}, stop: func() {},
	}
	s.SetDirectory(NewDirectory(nil, nil))
	s.SetUpstreams(nil)
	return s, nil
}

// SetDirectory says where the cluster's allocations are.
func (s *Server) SetDirectory(d *Directory) { s.directory.Store(d) }

// SetUpstreams says which resolvers to ask for other names, in order.
func (s *Server) SetUpstreams(all []netip.AddrPort) { s.upstreams.Store(&all) }

// Close lets the lookups that are under way end.
func (s *Server) Close() {
	s.stop()
	s.services.tidy()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reader.Close()
}

// Listen serves on the gateway's address, in place of any earlier one. No link need have it yet.
func (s *Server) Listen(ctx context.Context, gateway netip.Addr) error {
	if gateway == s.at {
		return nil
	}
	s.stop()
	s.at, s.stop = netip.Addr{}, func() {}
	config, address := net.ListenConfig{Control: prepare}, netip.AddrPortFrom(gateway, kernel.NamesPort).String()
	loopback := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), kernel.NamesPort)
	if gateway.Is6() {
		loopback = netip.AddrPortFrom(netip.IPv6Loopback(), kernel.NamesPort)
	}
	ctx, cancel := context.WithCancel(ctx)
	udp, udpErr := config.ListenPacket(ctx, "udp", address)
	tcp, tcpErr := config.Listen(ctx, "tcp", address)
	pulse, pulseErr := net.ListenPacket("udp", loopback.String())
	closeAll := func() {
		cancel()
		for _, socket := range []interface{ Close() error }{udp, tcp, pulse} {
			if socket != nil {
				socket.Close()
			}
		}
	}
	if err := errors.Join(udpErr, tcpErr, pulseErr); err != nil {
		closeAll()
		return fmt.Errorf("serve names: %w; stop the program that has port %d, or run the job gangway with dns=false", err, kernel.NamesPort)
	}
	servers := []*dns.Server{{PacketConn: udp, UDPSize: largestUDP}, {Listener: fairListener{tcp, &s.connections}}}
	for _, server := range servers {
		server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, m *dns.Msg) { s.serve(w, m, udp) })
		go func() { _ = server.ActivateAndServe() }() // which ends when its socket is closed
	}
	go s.beat(ctx, pulse, gateway)
	s.at, s.stop = gateway, func() {
		grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		for _, server := range servers {
			_ = server.ShutdownContext(grace) // a lookup that it cuts short is sent again
		}
		closeAll()
	}
	return nil
}

func prepare(_, _ string, conn syscall.RawConn) (err error) {
	return errors.Join(conn.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1)
		if unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, receiveBuffer) != nil { // as in a user namespace
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer)
		}
	}), err)
}

// beat keeps lookups coming, and takes back the flows that went elsewhere meanwhile.
func (s *Server) beat(ctx context.Context, pulse net.PacketConn, gateway netip.Addr) {
	for lapsed := true; ctx.Err() == nil; time.Sleep(heartbeat) {
		before := s.check((*nat.Tables).SteersTo, gateway)
		_, _ = pulse.WriteTo(nil, pulse.LocalAddr()) // a failure shows as a lapse
		if lapsed = lapsed || !before; lapsed && s.check((*nat.Tables).SteersTo, gateway) {
			lapsed = false
			s.mu.Lock()
			if err := s.tables.ForgetFallback(gateway); err != nil {
				slog.Error("cannot take back the lookups that went to the client's resolver", "err", err)
			}
			s.mu.Unlock()
		}
	}
}

// check asks the kernel about an address. No answer counts as no.
func (s *Server) check(question func(*nat.Tables, netip.Addr) (bool, error), addr netip.Addr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	yes, err := question(s.tables, addr)
	return yes && err == nil
}

func addrOf(remote net.Addr) netip.Addr {
	return remote.(interface{ AddrPort() netip.AddrPort }).AddrPort().Addr().Unmap()
}

// A query is one container's question.
type query struct {
	*dns.Msg
	from netip.Addr
	// network is "udp" or "tcp".
	network string
	// notice has nat.NamesTable report the lookup, if policy refuses or audits it.
	notice func()
}

// reply returns an answer with no records.
func (q query) reply(rcode int) *dns.Msg {
	m := new(dns.Msg).SetRcode(q.Msg, rcode)
	if m.RecursionAvailable = true; q.IsEdns0() != nil {
		m.SetEdns0(largestUDP, false)
	}
	return m
}

// refuse is reply with a reason, which dig shows.
func (q query) refuse(rcode int, code uint16, reason string) *dns.Msg {
	m := q.reply(rcode)
	if opt := m.IsEdns0(); opt != nil {
		opt.Option = append(opt.Option, &dns.EDNS0_EDE{InfoCode: code, ExtraText: reason})
	}
	return m
}

func (s *Server) serve(w dns.ResponseWriter, m *dns.Msg, notices net.PacketConn) {
	q := query{Msg: m, from: addrOf(w.RemoteAddr()), network: w.RemoteAddr().Network()}
	if !s.underWay.take(q.from) {
		return
	}
	defer s.underWay.give(q.from)
	q.notice = func() {
		_, _ = notices.WriteTo(nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(q.from, kernel.NamesPort))) // which is dropped, and so fails
	}
	if len(m.Question) != 1 || !s.check((*nat.Tables).MayAsk, q.from) {
		return
	}
	reply, outcome := s.resolve(q)
	if reply == nil {
		return
	}
	s.lookups[outcome].Add(1)
	size := dns.MinMsgSize
	if q.network == "tcp" {
		size = dns.MaxMsgSize
	} else if opt := m.IsEdns0(); opt != nil {
		size = int(min(opt.UDPSize(), largestUDP))
	}
	reply.Truncate(size)
	_ = w.WriteMsg(reply) // the container asks again
}

// resolve returns no message for a lookup that the container should send again, to the agent's next run.
func (s *Server) resolve(q query) (*dns.Msg, result) {
	switch question := q.Question[0]; {
	case q.Opcode != dns.OpcodeQuery, question.Qtype == dns.TypeAXFR, question.Qtype == dns.TypeIXFR:
		return q.reply(dns.RcodeRefused), denied // a resolver may trust the client with more than lookups
	case dns.IsSubDomain(zone, question.Name):
		return s.answer(q)
	default:
		return s.forward(q)
	}
}

// Collect adds the server's metrics.
func (s *Server) Collect(page *metrics.Page) {
	lookups := page.Metric("agent_dns_lookups_total", metrics.Counter, "Lookups by jobs.")
	for i, name := range results {
		lookups.Add(float64(s.lookups[i].Load()), "result", name)
	}
	page.Metric("agent_dns_requests_total", metrics.Counter, "Requests to Nomad for services.").Add(float64(s.services.requests.Load()))
}
