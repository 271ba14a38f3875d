package test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// Random firewalls are judged by doctor, and then by the kernel. No match here
// tells one client from another, so a port is either open or a fault.
func TestDoctorAgreesWithTheKernel(t *testing.T) {
	nftMatches := []string{
		`iifname "eth0"`, `iifname != "gw-*"`, `oifname { "gw-mynet", "lo" }`, "iif eth0", "oif != eth0", "ip daddr 172.22.0.0/25", "ip daddr != 172.22.0.2",
		"ip saddr 172.22.0.1-172.22.0.9", "ip daddr { 10.0.0.0/8, 172.22.0.3-172.22.0.9 }", "meta nfproto ipv6", "tcp dport 80", "tcp dport != { 22, 79-81 }", "tcp sport < 81",
		"udp dport 80", "meta l4proto tcp ct original proto-dst 8080", "ct state new", "ct state { established, related }", "ct status dnat", "ct direction reply",
		"meta mark set 2", "meta mark & 2 == 2", "fib daddr type local", "ip daddr . tcp dport { 172.22.0.2 . 80 }", "counter", "limit rate 1000/second",
	}
	iptablesMatches := []string{
		"-i eth0", "! -i gw-+", "-o gw-mynet", "! -o eth0", "-d 172.22.0.0/25", "! -d 172.22.0.2", "-s 172.22.0.0/16", "-p tcp --dport 80", "-p tcp ! --dport 79:81", "! -p udp",
		"-p tcp -m multiport --sports 22,80", "-m conntrack --ctstate NEW", "-m conntrack ! --ctstate DNAT", "-m state --state ESTABLISHED", "-m conntrack --ctdir REPLY",
		"-m conntrack --ctorigdst 192.0.2.0/24 --ctorigdstport 8080", "-m mark --mark 2/2", "-m addrtype ! --dst-type LOCAL", "-m limit --limit 1000/s",
	}
	pick := func(r *rand.Rand, from ...string) string { return from[r.IntN(len(from))] }
	iptables := func(program string) func(*rand.Rand) string {
		return func(r *rand.Rand) string {
			script := fmt.Sprintf("%s-restore <<END\n*mangle\n:FORWARD %s\n:inner -\n", program, pick(r, "ACCEPT", "DROP"))
			for range 3 {
				script += fmt.Sprintf("-A FORWARD %s %s\n-A inner %s %s\n", pick(r, iptablesMatches...), pick(r, "-j ACCEPT", "-j DROP", "-j inner", "-g inner", "-j MARK --set-mark 2"),
					pick(r, iptablesMatches...), pick(r, "-j ACCEPT", "-j ACCEPT", "-j DROP", "-j RETURN"))
			}
			return script + "COMMIT\nEND"
		}
	}
	for name, firewall := range map[string]func(*rand.Rand) string{
		"iptables-nft":    iptables("iptables-nft"),
		"iptables-legacy": iptables("iptables-legacy"),
		"nftables": func(r *rand.Rand) string {
			var outer, inner []string
			for range 3 {
				outer = append(outer, pick(r, nftMatches...)+" "+pick(r, "accept", "drop", "jump other", "goto other", "counter"))
				inner = append(inner, pick(r, nftMatches...)+" "+pick(r, "accept", "accept", "drop", "return"))
			}
			return fmt.Sprintf("nft 'table inet host {}; delete table inet host; table inet host { chain other { %s; }; }'\n", strings.Join(inner, "; ")) +
				nftForward("policy "+pick(r, "accept", "drop")+"; "+strings.Join(outer, "; "))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.attach("web", mynetWith(ipamV4), tcpOn("", 8080))
			port, random, verdicts := rig.TCP(s.host.IPv4, 8080), rand.New(rand.NewPCG(1, 2)), map[bool]int{}
			var latest string
			t.Cleanup(func() { t.Log("the last firewall:", latest) })
			for i := 0; i < 16 && !t.Failed(); i++ {
				script := firewall(random)
				latest = script
				s.sh(script)
				diagnosis := s.host.Diagnose("--port", "8080")
				closed := slices.ContainsFunc(diagnosis.Findings, func(f rig.Finding) bool { return f.Severity == "fault" })
				if verdicts[closed]++; closed {
					s.client.Blocked(port)
				} else {
					diagnosis.WantNone()
					s.client.Reaches(port, "web")
				}
			}
			if len(verdicts) < 2 {
				t.Errorf("every firewall had the same verdict: %v", verdicts)
			}
		})
	}
}
