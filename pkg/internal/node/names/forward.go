package names

import (
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
)

const (
	// Each container may have so many lookups at the client's resolvers, and so many TCP connections.
	mostForwards, mostConnections = 256, 64
	// A resolver has nextAfter to answer, and the last one lastAfter.
	nextAfter, lastAfter = 2 * time.Second, 5 * time.Second
)

// forward asks the client's resolvers in turn.
func (s *Server) forward(q query) (*dns.Msg, result) {
	q.notice()
	if !s.check((*nat.Tables).MayForward, q.from) { // musl would sit out its timeout after a REFUSED
		return q.refuse(dns.RcodeNameError, dns.ExtendedErrorCodeProhibited, "the job's egress policy does not allow port 53"), denied
	}
	if !s.forwards.take(q.from) {
		return q.refuse(dns.RcodeServerFailure, dns.ExtendedErrorCodeOther, "the job has too many lookups under way"), failed
	}
	defer s.forwards.give(q.from)

	request, upstreams := q.Copy(), *s.upstreams.Load()
	request.Id = dns.Id()
	last, outcome := q.refuse(dns.RcodeServerFailure, dns.ExtendedErrorCodeNoReachableAuthority, "none of the client's resolvers answers"), failed
	for i, upstream := range upstreams {
		client := dns.Client{Net: q.network, Timeout: nextAfter}
		if i == len(upstreams)-1 {
			client.Timeout = lastAfter
		}
		reply, _, err := client.Exchange(request, upstream.String())
		if err != nil {
			continue
		}
		if reply.Id, last = q.Id, reply; reply.Rcode != dns.RcodeServerFailure && reply.Rcode != dns.RcodeRefused {
			return reply, forwarded
		}
		if isShortName(q.Question[0]) {
			last, outcome = q.reply(dns.RcodeNameError), forwarded
		}
	}
	return last, outcome
}

// isShortName reports whether a question is for the address of a name with no dot, which the search
// list has not found. systemd-resolved refuses those, and musl would then sit out its timeout.
func isShortName(q dns.Question) bool {
	return dns.CountLabel(q.Name) == 1 && (q.Qtype == dns.TypeA || q.Qtype == dns.TypeAAAA)
}

// A quota bounds what each container holds of something.
type quota struct {
	most int
	mu   sync.Mutex
	held map[netip.Addr]int
}

func (q *quota) take(addr netip.Addr) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.held[addr] == q.most {
		return false
	}
	if q.held == nil {
		q.held = map[netip.Addr]int{}
	}
	q.held[addr]++
	return true
}

func (q *quota) give(addr netip.Addr) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.held[addr]--; q.held[addr] == 0 {
		delete(q.held, addr)
	}
}

// fairListener closes the connections that are beyond their container's quota.
type fairListener struct {
	net.Listener
	quota *quota
}

func (l fairListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if from := addrOf(conn.RemoteAddr()); l.quota.take(from) {
			return &countedConn{conn, sync.OnceFunc(func() { l.quota.give(from) })}, nil
		}
		conn.Close()
	}
}

type countedConn struct {
	net.Conn
	release func()
}

func (c *countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}
