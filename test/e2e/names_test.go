//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/miekg/dns"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	dbName     = "db.team-a.service.nomad"
	lookupWait = 20 * time.Second
	// What the resolver on the internet and the one on the client's loopback say of every name.
	publicAnswer, localAnswer = "203.0.113.1", "203.0.113.2"
)

// A namesSite is the agents of some clients, and a stand-in for Nomad.
type namesSite struct {
	*rig.LAN
	t      *testing.T
	nomad  *rig.NomadStandIn
	server netip.AddrPort
}

func newNamesSite(t *testing.T) *namesSite {
	s := &namesSite{LAN: rig.NewLAN(t), t: t, server: netip.MustParseAddrPort("169.254.46.53:53")}
	s.nomad = s.Host("server").StartNomadStandIn()
	s.Internet.ServeDNS(":53", netip.MustParseAddr(publicAnswer))
	return s
}

func (s *namesSite) client(h *rig.Host, resolvers ...any) *rig.ClusterClient {
	n := s.nomad.Client(h)
	n.WriteFile("/etc/resolv.conf", "search corp.test\n"+fmt.Sprintf(strings.Repeat("nameserver %v\n", len(resolvers)), resolvers...))
	s.t.Cleanup(func() {
		if s.t.Failed() {
			s.t.Logf("the agent on %s logged:\n%s%s", n.Name, n.AgentLog(), n.Try("nft", "list", "set", "inet", "gangway_names", "alive").Stdout)
		}
	})
	return n
}

// said returns the data of an answer's records, sorted, or its code if that is not success.
func said(m *dns.Msg, err error) string {
	if err != nil {
		return err.Error()
	} else if m.Rcode != dns.RcodeSuccess {
		return dns.RcodeToString[m.Rcode]
	}
	var all []string
	for _, rr := range m.Answer {
		all = append(all, strings.TrimPrefix(rr.String(), rr.Header().String()))
	}
	slices.Sort(all)
	return strings.Join(all, ", ")
}

func (s *namesSite) lookup(from *rig.Node, network, name string, kind uint16, timeout time.Duration) (*dns.Msg, error) {
	conn, err := from.DialDNS(network, s.server, timeout)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return rig.Exchange(conn, name, kind, timeout)
}

// await waits until a name has an answer, over UDP and TCP.
func (s *namesSite) await(from *rig.Container, name string, kind uint16, want any) {
	s.t.Helper()
	rig.Eventually(s.t, 40*time.Second, func() error {
		for _, network := range []string{"udp", "tcp"} {
			if got := said(s.lookup(from.Node, network, name, kind, 3*time.Second)); got != fmt.Sprint(want) {
				return fmt.Errorf("over %s, %s is told %q of %s, want %q", network, from.Name, got, name, fmt.Sprint(want))
			}
		}
		return nil
	})
}

func (s *namesSite) unanswered(from *rig.Node) {
	s.t.Helper()
	for _, network := range []string{"udp", "tcp"} {
		if m, err := s.lookup(from, network, "example.test", dns.TypeA, 500*time.Millisecond); err == nil {
			s.t.Errorf("over %s, %s got an answer at %s: %v", network, from.Name, s.server, m)
		}
	}
}

// endLease stands for the time after which an agent counts as away.
func endLease(n *rig.ClusterClient) { n.Run("nft", "flush", "set", "inet", "gangway_names", "alive") }

func registration(c *rig.Container, address any, port int) api.ServiceRegistration {
	return api.ServiceRegistration{AllocID: c.ID, Address: fmt.Sprint(address), Port: port}
}

func TestNamesLeadToAllocations(t *testing.T) {
	t.Parallel()
	s := newNamesSite(t)
	n1, n2 := s.client(s.Host("n1"), "127.0.0.1", s.Internet.IPv4), s.client(s.Host("n2"), s.Internet.IPv4)
	stopLocal := n1.ServeDNS("127.0.0.1:53", netip.MustParseAddr(localAnswer))
	n1.Sh("iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -i eth0 -j ACCEPT; iptables -A INPUT -j REJECT")
	n1.RunAgent()
	n2.RunAgent()
	web, db := n1.Container("web"), n2.Container("db")
	given := web.MustAdd(n1.Conflist(), rig.Job("team-a", "web")).DNS
	if got := fmt.Sprint(given.Nameservers, given.Search); got != "[169.254.46.53] [team-a.service.nomad corp.test]" {
		t.Errorf("a job is given %s", got)
	}
	db.ID = "0a0a0a0a-0000-4000-8000-000000000001"
	db.MustAdd(n2.Conflist(), rig.Job("team-a", "db"), rig.Publish(25432, 5432))
	next := n1.Allocation("next", "team-a", "db")

	t.Log("a name leads to the allocation, whatever was registered")
	s.await(web, dbName, dns.TypeA, "NXDOMAIN")
	s.nomad.Register("team-a", "db", registration(db, n2.IPv4, 25432))
	s.await(web, dbName, dns.TypeA, db.IPv4)
	s.await(web, "DB.Team-A.service.NOMAD", dns.TypeAAAA, db.IPv6)
	s.await(web, dbName, dns.TypeSRV, "1 1 5432 "+db.ID+"."+dbName+".")
	s.await(web, "_db._tcp.team-a.service.nomad", dns.TypeSRV, "1 1 5432 "+db.ID+"."+dbName+".")
	s.await(web, db.ID+"."+dbName, dns.TypeA, db.IPv4)
	s.await(web, dbName, dns.TypeMX, "")
	s.await(web, "db.team-b.service.nomad", dns.TypeA, "NXDOMAIN")
	s.nomad.Register("team-a", "db", registration(next, next.IPv4, 80), api.ServiceRegistration{AllocID: "ended", Address: web.IPv4.String()})
	s.await(web, dbName, dns.TypeA, next.IPv4)
	s.nomad.Register("infra", "Host", api.ServiceRegistration{AllocID: "host", Address: n2.IPv4.String(), Port: 9100})
	s.await(web, "Host.infra.service.nomad", dns.TypeA, n2.IPv4)
	s.nomad.Register("infra", "portless", registration(db, n2.IPv4, 0), registration(next, n1.IPv4, 0), registration(web, publicAnswer, 0))
	s.await(web, "portless.infra.service.nomad", dns.TypeA, strings.Join(slices.Sorted(slices.Values([]string{db.IPv4.String(), next.IPv4.String(), publicAnswer})), ", "))
	s.nomad.Register("infra", "rds", registration(db, "rds.example.test", 5432))
	s.await(web, "rds.infra.service.nomad", dns.TypeA, localAnswer+", rds.example.test.")

	t.Log("an answer that is too long for UDP comes over TCP")
	var many []api.ServiceRegistration
	for i := range 200 {
		many = append(many, api.ServiceRegistration{AllocID: fmt.Sprint(i), Address: fmt.Sprint("198.18.0.", i)})
	}
	s.nomad.Register("infra", "many", many...)
	rig.Eventually(t, lookupWait, func() error {
		short, udpErr := s.lookup(web.Node, "udp", "many.infra.service.nomad", dns.TypeA, lookupWait)
		long, tcpErr := s.lookup(web.Node, "tcp", "many.infra.service.nomad", dns.TypeA, lookupWait)
		if udpErr != nil || tcpErr != nil || !short.Truncated || len(long.Answer) != len(many) {
			return fmt.Errorf("UDP: %s; TCP: %s", said(short, udpErr), said(long, tcpErr))
		}
		return nil
	})

	t.Log("lookups cost the servers nothing")
	before := s.nomad.ServiceRequests()
	for range 50 {
		s.await(web, dbName, dns.TypeA, next.IPv4)
		s.await(web, "example.com.team-a.service.nomad", dns.TypeA, "NXDOMAIN")
	}
	const followed = 7 // each of these names may still have a change to fetch, and then a query to block
	if more := s.nomad.ServiceRequests() - before; more > 2*followed {
		t.Errorf("200 lookups took %d requests", more)
	}

	t.Log("only this client's containers are answered")
	stranger := s.Client("stranger")
	stranger.Sh("ip route add 169.254.46.53 via %[1]s; ip route add 10.46.0.0/16 via %[1]s", n1.IPv4)
	s.unanswered(stranger)
	direct := *s
	direct.server = netip.AddrPortFrom(netip.PrefixFrom(web.IPv4, 24).Masked().Addr().Next(), 653)
	direct.unanswered(stranger)
	direct.unanswered(db.Node)

	t.Log("a job's flood is cut off before it reaches the agent")
	flood, err := next.DialDNS("udp", s.server, lookupWait)
	if err != nil {
		t.Fatal(err)
	}
	defer flood.Close()
	for i := range 20000 {
		_ = flood.WriteMsg(new(dns.Msg).SetQuestion(fmt.Sprintf("s%d.team-b.service.nomad.", i), dns.TypeA))
	}
	if got := said(s.lookup(web.Node, "udp", dbName, dns.TypeA, lookupWait)); got != next.IPv4.String() {
		t.Errorf("beside a flood, a lookup gives %s", got)
	}
	if guard := n1.Run("nft", "list", "chain", "inet", "gangway_names", "guard"); strings.Contains(guard, "packets 0 ") {
		t.Errorf("none of the flood was dropped: %s", guard)
	}

	t.Log("a lookup waits for the agent's next run, which knows the names with no servers")
	s.nomad.SetAway(true)
	s.await(web, dbName, dns.TypeA, next.IPv4)
	s.await(web, "new.team-a.service.nomad", dns.TypeA, "SERVFAIL")
	n1.StopAgent()
	for _, network := range []string{"udp", "tcp"} {
		if _, err := s.lookup(web.Node, network, dbName, dns.TypeA, 300*time.Millisecond); err == nil || errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("over %s, a lookup does not wait: %v", network, err)
		}
	}
	n1.StartAgent()
	s.await(web, dbName, dns.TypeA, next.IPv4)
	s.nomad.SetAway(false)

	t.Log("an agent that stays away leaves lookups to the resolver on the client's loopback, and takes them back")
	n1.Agent.Kill()
	s.await(web, dbName, dns.TypeA, localAnswer)
	kept, err := web.DialDNS("udp", s.server, lookupWait)
	if err != nil {
		t.Fatal(err)
	}
	defer kept.Close()
	if got := said(rig.Exchange(kept, dbName, dns.TypeA, lookupWait)); got != localAnswer {
		t.Errorf("with no agent, a lookup gives %s", got)
	}
	n1.RunAgent()
	rig.Eventually(t, lookupWait, func() error {
		if got := said(rig.Exchange(kept, dbName, dns.TypeA, time.Second)); got != next.IPv4.String() {
			return fmt.Errorf("a socket that was kept is told %s", got)
		}
		return nil
	})

	t.Log("other names go to the client's resolvers in turn")
	s.await(web, "example.test", dns.TypeA, localAnswer)
	stopLocal()
	s.await(web, "example.test", dns.TypeA, publicAnswer)

	t.Log("a saved table loads, and a flush is mended")
	n2.StopAgent()
	n2.WriteFile("/run/saved.nft", "delete table inet gangway_names\n"+n2.Run("nft-0.9.8", "list", "table", "inet", "gangway_names"))
	n2.Run("nft-0.9.8", "-f", "/run/saved.nft")
	mustBeWhole(t, n2.Host)
	n1.Run("nft", "flush", "ruleset")
	s.await(web, dbName, dns.TypeA, next.IPv4)
}

func TestNamesUnderEgressPolicy(t *testing.T) {
	t.Parallel()
	s := newNamesSite(t)
	n := s.client(s.Host("n1"), s.Internet.IPv4)
	n.RunAgent()
	policies := func(host string) {
		n.WritePolicy("egress.json", fmt.Sprintf(`{"policies": [
			{"name": "closed", "select": {"namespace": "team-a", "job": "closed"}, "egress": [{"ports": ["443"]}, {"to": [{"cidr": "198.18.0.0/24"}], "ports": ["53"]}]},
			{"name": "trial", "audit": true, "select": {"namespace": "team-a", "job": "db"}, "egress": [{"ports": ["443"]}]},
			{"name": "host", "select": {"namespace": "team-a", "job": "host"}, "egress": [{"to": [{"host": true}], "ports": [%q]}]},
			{"name": "resolver", "select": {"namespace": "team-a", "job": "resolver"}, "egress": [{"to": [{"cidr": "%s/32"}], "ports": ["53"]}]}]}`, host, s.Internet.IPv4))
		n.MustGangway("repair")
	}
	policies("53")
	closed, host, resolver := n.Allocation("closed", "team-a", "closed"), n.Allocation("host", "team-a", "host"), n.Allocation("resolver", "team-a", "resolver")
	db := n.Allocation("db", "team-a", "db")
	s.nomad.Register("team-a", "db", registration(db, db.IPv4, 80))
	s.nomad.Register("team-a", "leak", registration(closed, "secret.example.test", 80))
	others := map[*rig.Container]string{closed: "NXDOMAIN", host: publicAnswer, resolver: publicAnswer, db: publicAnswer}
	drops, quiet := n.Drops(), n.Allocation("quiet", "team-a", "closed")
	s.await(quiet, dbName, dns.TypeA, db.IPv4)
	for job, other := range others {
		s.await(job, dbName, dns.TypeA, db.IPv4)
		s.await(job, "example.test", dns.TypeA, other)
	}
	drops.Await(fmt.Sprintf(" refused team-a/closed (%s) -> host (169.254.46.53) port 53/udp: egress under closed", closed.IPv4))
	drops.Await(fmt.Sprintf(" would refuse team-a/db (%s) -> host (169.254.46.53) port 53/udp: egress under trial", db.IPv4))
	if lines := drops.Lines(); len(lines) != 3 {
		t.Errorf("drops shows a lookup twice, or one that is allowed:\n%s", strings.Join(lines, "\n"))
	}
	quiet.MustDel(n.Conflist())
	s.await(closed, "leak.team-a.service.nomad", dns.TypeA, "NXDOMAIN")
	s.await(db, "example.test", dns.TypeAXFR, "REFUSED")

	t.Log("the fallback is no way out either, even for a flow that is open")
	n.StopAgent()
	endLease(n)
	s.await(host, "example.test", dns.TypeA, publicAnswer)
	s.unanswered(closed.Node)
	open, err := host.DialDNS("udp", s.server, lookupWait)
	if err != nil {
		t.Fatal(err)
	}
	defer open.Close()
	if got := said(rig.Exchange(open, "example.test", dns.TypeA, lookupWait)); got != publicAnswer {
		t.Errorf("an allowed lookup gives %s", got)
	}
	policies("80")
	if m, err := rig.Exchange(open, "example.test", dns.TypeA, time.Second); err == nil {
		t.Errorf("an open flow outlasts its policy: %v", m)
	}
	s.await(resolver, "example.test", dns.TypeA, publicAnswer)

	t.Log("a job that publishes port 53 can be the client's resolver")
	pihole := n.Allocation("pihole", "infra", "pihole", rig.Publish(53, 53))
	pihole.ServeDNS(":53", netip.MustParseAddr(localAnswer))
	n.WriteFile("/etc/resolv.conf", "nameserver 127.0.0.1\n")
	n.RunAgent()
	s.await(db, dbName, dns.TypeA, db.IPv4)
	s.await(db, "example.test", dns.TypeA, localAnswer)
	s.await(resolver, "example.test", dns.TypeA, "NXDOMAIN")
	closed.MustDel(n.Conflist())
	mustBeWhole(t, n.Host)
	late := n.Allocation("late", "team-a", "closed")
	s.await(late, dbName, dns.TypeA, db.IPv4)
	if found := n.Diagnose().Findings; slices.ContainsFunc(found, func(f rig.Finding) bool { return f.Check != "policy" }) {
		t.Errorf("doctor raised an alarm: %+v", found)
	}
	n.MustGangway("doctor", "--from", "team-a/closed", "--to", s.server.String()+"/udp")
	late.MustDel(n.Conflist())

	t.Log("dns=false leaves running jobs the client's resolver, and goes with the last of them")
	n.RunAgent("--dns=false")
	s.await(db, dbName, dns.TypeA, localAnswer)
	for _, job := range []*rig.Container{host, resolver, db, pihole} {
		job.MustDel(n.Conflist())
	}
	n.WriteFile("/etc/resolv.conf", fmt.Sprintln("nameserver", s.Internet.IPv4))
	rig.Eventually(t, 2*time.Minute, func() error {
		if rules := n.Nft("ruleset"); strings.Contains(rules, "gangway_names") || strings.Contains(rules, "GANGWAY-INPUT") {
			return errors.New("the rules for names are left")
		}
		return nil
	})
	if given := n.Container("last").MustAdd(n.Conflist(), rig.Job("team-a", "late")).DNS; fmt.Sprint(given.Nameservers) != fmt.Sprint([]netip.Addr{s.Internet.IPv4}) {
		t.Errorf("with dns=false, a job is given %v", given)
	}
}

func TestNamesUnderFirewalls(t *testing.T) {
	t.Parallel()
	// ufw's cluster has IPv6 alone.
	for firewall, cidrs := range map[string]string{"ufw": "fd00:46::/48", "own firewalld": rig.ClusterCIDRs, "trixie firewalld": rig.ClusterCIDRs} {
		t.Run(firewall, func(t *testing.T) {
			t.Parallel()
			s := newNamesSite(t)
			upstream := s.Internet.IPv4
			if firewall == "ufw" {
				s.server, upstream = netip.MustParseAddrPort("[fd67:6777:46::53]:53"), s.Internet.IPv6
			}
			n := s.client(s.Host("n1"), upstream)
			if firewall == "ufw" {
				installUfw(n.Host)
				n.Sh("ufw --force enable")
			} else {
				firewallds[strings.TrimSuffix(firewall, " firewalld")](n.Host, "nftables")
			}
			n.RunAgent("--cidrs", cidrs)
			db := n.Allocation("db", "team-a", "db")
			s.nomad.Register("team-a", "db", registration(db, db.IPv6, 80))
			s.await(db, dbName, dns.TypeAAAA, db.IPv6)
			s.await(db, "example.test", dns.TypeA, publicAnswer)
			if firewall == "ufw" {
				n.Serve(4646)
				db.Blocked(rig.TCP(n.IPv6, 4646))
				n.Sh("ufw default reject incoming; ufw reload")
				s.await(db, dbName, dns.TypeAAAA, db.IPv6)
			}
			n.StopAgent()
			endLease(n)
			s.await(db, "example.test", dns.TypeA, publicAnswer)
		})
	}
}
