//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/miekg/dns"
)

// The client has iptables-legacy, a range of its own, and an IPv6 resolver ahead of the one that its jobs can reach.
func TestNamesWithSeveralResolvers(t *testing.T) {
	t.Parallel()
	s := newNamesSite(t)
	h := s.Host("n1")
	h.UseLegacyIptables()
	n := s.client(h, s.Internet.IPv6, s.Internet.IPv4)
	n.Sh("iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -i eth0 -j ACCEPT; iptables -P INPUT DROP")
	n.WritePolicy("egress.json", fmt.Sprintf(`{"policies": [
		{"name": "closed", "select": {"namespace": "team-a"}, "egress": []},
		{"name": "second", "select": {"namespace": "team-a", "job": "second"}, "egress": [{"to": [{"cidr": "%s/32"}], "ports": ["53"]}]}]}`, s.Internet.IPv4))
	n.RunAgent("--cidrs", "100.64.0.0/20")
	closed, second := n.Allocation("closed", "team-a", "closed"), n.Allocation("second", "team-a", "second")
	s.await(closed, "example.test", dns.TypeA, "NXDOMAIN")
	s.await(second, "example.test", dns.TypeA, publicAnswer)

	t.Log("behind systemd-resolved, each of its servers counts")
	n.WriteFile("/run/systemd/resolve/resolv.conf", n.ReadFile("/etc/resolv.conf"))
	n.ServeDNS("127.0.0.53:53", netip.MustParseAddr(localAnswer))
	n.WriteFile("/etc/resolv.conf", "nameserver 127.0.0.53\n")
	s.await(second, "example.test", dns.TypeA, localAnswer)
	mustBeWhole(t, n.Host)

	t.Log("with no agent, lookups go to the resolver of their own family")
	n.StopAgent()
	endLease(n)
	s.await(second, "example.test", dns.TypeA, publicAnswer)
	s.unanswered(closed.Node)
}
