//go:build e2e

package e2e

import (
	"net"
	"net/netip"
	"testing"

	"github.com/miekg/dns"
)

// The client has ufw, IPv4 alone, and a stand-in for systemd-resolved whose only server is on loopback.
func TestNamesBehindResolved(t *testing.T) {
	t.Parallel()
	s := newNamesSite(t)
	n := s.client(s.Host("n1"), "127.0.0.53")
	installUfw(n.Host)
	n.Sh("ufw --force enable")
	n.WriteFile("/run/systemd/resolve/resolv.conf", "nameserver 127.0.0.1\n")
	n.ServeDNS("127.0.0.1:53", netip.MustParseAddr(localAnswer))
	stub := &dns.Server{Handler: dns.HandlerFunc(func(w dns.ResponseWriter, q *dns.Msg) {
		_ = w.WriteMsg(new(dns.Msg).SetRcode(q, dns.RcodeRefused)) // as systemd-resolved does for a name with no dot
	})}
	n.MustDo(func() (err error) { stub.PacketConn, err = net.ListenPacket("udp", "127.0.0.53:53"); return err })
	defer stub.PacketConn.Close()
	go func() { _ = stub.ActivateAndServe() }()
	n.RunAgent("--cidrs", "10.46.0.0/16")
	db := n.Allocation("db", "team-a", "db")
	s.nomad.Register("team-a", "db", registration(db, db.IPv4, 80))
	s.await(db, dbName, dns.TypeA, db.IPv4)

	t.Log("a short name that is no service does not exist, and other refusals are passed on")
	for _, c := range []struct {
		name string
		kind uint16
		want string
	}{{"cache", dns.TypeA, "NXDOMAIN"}, {"cache", dns.TypeAAAA, "NXDOMAIN"}, {"com", dns.TypeDS, "REFUSED"}, {"example.test", dns.TypeA, "REFUSED"}} {
		if got := said(s.lookup(db.Node, "udp", c.name, c.kind, lookupWait)); got != c.want {
			t.Errorf("%s of %s is %s, want %s", dns.Type(c.kind), c.name, got, c.want)
		}
	}

	t.Log("with no agent, lookups go to systemd-resolved's server, unless it has one that is not on loopback")
	n.StopAgent()
	endLease(n)
	s.await(db, "example.test", dns.TypeA, localAnswer)
	n.WriteFile("/run/systemd/resolve/resolv.conf", "nameserver 127.0.0.1\nnameserver "+s.Internet.IPv4.String())
	n.RunAgent("--cidrs", "10.46.0.0/16")
	s.await(db, dbName, dns.TypeA, db.IPv4)
	n.StopAgent()
	endLease(n)
	s.await(db, "example.test", dns.TypeA, publicAnswer)
}
