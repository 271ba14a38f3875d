package test

import (
	"net/netip"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func nftChain(table, hook, body string) string {
	return "nft 'table inet " + table + " { chain c { " + hook + "; " + body + "; }; }'"
}

// Each script kills the port. doctor names the cause, or says that it cannot judge it.
func TestDoctorVouchesForNoDeadPort(t *testing.T) {
	const raw = "type filter hook prerouting priority raw"
	for name, tc := range map[string]struct{ script, severity, check string }{
		"a nat chain that drops":       {nftChain("host", "type nat hook prerouting priority -150", "tcp dport 8080 drop"), "fault", "nftables-drop"},
		"a table named like gangway's": {nftChain("gangway_local", "type filter hook forward priority 0", "policy drop"), "fault", "nftables-drop"},
		"untracked replies":            {nftChain("host", raw, `iifname "gw-mynet" notrack`), "fault", "untracked"},
		"NETMAP":                       {"iptables -t nat -A PREROUTING -d 192.0.2.0/24 -j NETMAP --to 10.99.0.0/24", "fault", "shadowed-port"},
		"a bridge with no ARP":         {"ip link set gw-mynet arp off", "fault", "neighbours"},
		"a disabled bridge port":       {"bridge link set dev " + attachmentName("web") + " state 0", "fault", "bridge"},
		"a rewritten port":             {nftChain("host", raw, "tcp dport 8080 tcp dport set 81"), "note", "nftables-drop"},
		"a conntrack zone":             {nftChain("host", raw, `iifname "eth0" ct zone set 3`), "note", "nftables-drop"},
		"the ingress hook":             {nftChain("host", `type filter hook ingress device "eth0" priority 0`, "tcp dport 8080 drop"), "note", "unread"},
		"a tc filter": {`tc qdisc add dev eth0 ingress
			tc filter add dev eth0 ingress protocol ip u32 match ip dport 8080 0xffff action mirred egress redirect dev lo`, "note", "link-programs"},
		"an IPsec policy": {"ip xfrm policy add src 172.22.0.0/24 dst 0.0.0.0/0 dir out action block", "note", "ipsec"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.attach("web", mynet, rig.Publish(8080, 80))
			port := rig.TCP(s.host.IPv4, 8080)
			s.client.Reaches(port, "web")
			s.sh(tc.script)
			s.client.Blocked(port)
			for _, args := range [][]string{nil, {"--port", "8080"}} {
				if f := s.host.Diagnose(args...).Want(tc.severity, tc.check); f.Unjudged != (tc.severity == "note") {
					t.Errorf("doctor %q: %+v", args, f)
				}
			}
			wantNoText(t, s.host.Gangway("doctor", "--from", s.client.IPv4.String(), "--to", port.String()).Stdout, "no faults")
		})
	}
}

func TestDoctorFindsADropOfNeighbourDiscovery(t *testing.T) {
	for name, script := range map[string]string{
		"nftables": nftChain("host", "type filter hook input priority 0", `policy drop; ct state established,new accept; iifname "eth0" accept`),
		"iptables": "ip6tables -P INPUT DROP; ip6tables -A INPUT -m conntrack --ctstate NEW,ESTABLISHED -j ACCEPT; ip6tables -A INPUT -i eth0 -j ACCEPT",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.sh(script)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
			s.client.Blocked(rig.TCP(s.host.IPv6, 8080))
			s.host.Diagnose("--port", "8080").Want("fault", "neighbours")
			s.host.Diagnose("--from", "web", "--to", rig.TCP(s.internet.IPv6, 443).String()).Want("fault", "neighbours")
			s.host.Mend(s.host.Diagnose().Want("fault", "neighbours", "gw-mynet"))
			s.wantWorking(web, 8080)
			s.host.Diagnose().WantNone()
		})
	}
}

func TestDoctorJudgesAnAddressOnLoopback(t *testing.T) {
	floating := netip.MustParseAddr("203.0.113.7")
	for name, hostIP := range map[string]string{"the port's own": floating.String(), "the host's only one": ""} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.host.Sh("ip addr add %s/32 dev lo", floating)
			s.client.Sh("ip route add %s dev eth0", floating)
			if hostIP == "" {
				s.host.Sh("ip -4 addr flush dev eth0; ip route replace default dev eth0 src %s", floating)
			}
			s.attach("web", mynetWith(ipamV4), tcpOn(hostIP, 8080))
			s.client.Reaches(rig.TCP(floating, 8080), "web")
			s.host.Diagnose().WantNone()
			s.host.Diagnose("--port", "8080").WantNone()

			s.sh(nftForward("ct status dnat drop"))
			s.client.Blocked(rig.TCP(floating, 8080))
			s.host.Diagnose().Want("fault", "nftables-drop", "8080/tcp")

			s.host.Sh("ip addr del %s/32 dev lo", floating)
			if hostIP == "" {
				s.host.Diagnose().Want("note", "no-client", "8080/tcp")
			} else {
				s.host.Diagnose().Want("fault", "host-address", "8080/tcp", hostIP)
			}
		})
	}
}

func TestDoctorNotesAPortThatItsContainerDoesNotAnswer(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.attach("idle", mynet, rig.Publish(9090, 90))
	s.wantPublished(web, 8080)
	s.client.Blocked(s.host.Port(9090)...)
	if f := s.host.Diagnose().Want("note", "unanswered", "idle", "9090"); len(f.Details) > 0 {
		t.Errorf("another port is blamed too: %+v", f)
	}
	web.Sh("%s", nftChain("own", "type filter hook input priority 0", "th dport 80 drop"))
	s.client.Blocked(s.host.Port(8080)...)
	s.host.Diagnose().Want("note", "unanswered", "web", "8080")
}

// The ADD waits for the firewalls' lock, so its network has no accepts and no forwarding yet.
func TestDoctorSaysThatAFirstAddIsStillRunning(t *testing.T) {
	s := newSite(t)
	s.sh("mkdir -p /run/gangway; touch /run/gangway/firewall.lock")
	unlock := s.holdLock("/run/gangway/firewall.lock")
	web := s.host.Container("web")
	add := s.host.StartCall(web.Call("ADD", mynet, rig.Publish(8080, 80)))
	s.awaitFile(gangwayRecords+attachmentName("web")+".json", "web")
	var found []rig.Diagnosis
	for _, args := range [][]string{nil, {"--port", "8080"}, {"--from", s.client.IPv4.String(), "--to", rig.TCP(s.host.IPv4, 8080).String()}, {"--from", "web", "--to", "web:80"}} {
		found = append(found, s.host.Diagnose(args...))
	}
	unlock()
	if out := add.Wait(); out.ExitCode != 0 {
		t.Fatalf("ADD: %v", out)
	}
	for _, d := range found {
		if d.Want("note", "running", "container web"); hasFault(d) {
			t.Errorf("doctor found a fault: %+v", d.Findings)
		}
	}
}
