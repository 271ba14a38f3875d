package test

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/gangway-cni/gangway/test/rig"
)

// eachName runs a test with gangway's own entry, and with a chain under the
// reference's names. portKeys go to gangway or to portmap.
func eachName(t *testing.T, portKeys string, test func(s *site, conflist string)) {
	t.Parallel()
	t.Run("gangway", func(t *testing.T) { test(newSite(t), mynetWith(ipamDual+portKeys)) })
	t.Run("names", func(t *testing.T) {
		bridge := strings.Replace(bridgeEntry, `"bridge",`, `"bridge", "bridge": "`+mynetBridge+`", "hairpinMode": true,`, 1)
		test(newNamesSite(t), chainOf(bridge, firewallEntry, strings.TrimSuffix(portmapEntry, "}")+portKeys+"}"))
	})
}

func TestMarksAreLeftAsTheyCame(t *testing.T) {
	t.Parallel()
	// The first is Mullvad's, and has bit 13, which the reference portmap takes for its own.
	for _, mark := range []string{"0x6d6f6c65", "0"} {
		t.Run(mark, func(t *testing.T) {
			eachName(t, `, "masqAll": true`, func(s *site, conflist string) {
				s.setBridgeNetfilter("0")
				web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist)
				s.host.Serve(22)
				s.host.Run("nft", strings.ReplaceAll(`table inet vpn {
					chain in { type filter hook prerouting priority -250; meta mark set MARK; }
					chain out { type route hook output priority -250; meta mark set MARK; }
					chain local { type filter hook input priority 300; meta mark != MARK drop; }
					chain leaving { type filter hook postrouting priority 300; meta mark != MARK drop; }
				}`, "MARK", mark))
				for _, n := range []*rig.Node{s.client, db.Node, s.host.Node} {
					n.ReachesAll(s.host.Port(22), "host")
					n.ReachesAll(s.host.Port(8080), "web")
				}
				s.wantEgress(web)
			})
		})
	}
}

func TestAnotherProgramsMarkChangesNothing(t *testing.T) {
	eachName(t, "", func(s *site, conflist string) {
		s.setBridgeNetfilter("1")
		web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist)
		// Like kube-proxy, this sends a Service's port to a pod, and another's out of the cluster.
		s.host.Run("nft", fmt.Sprintf(`table inet theirs {
			chain marks { type filter hook prerouting priority -250; meta mark set 0xffffffff; }
			chain services { type nat hook prerouting priority -100;
				meta l4proto { tcp, udp } th dport 81 dnat ip to %s:80; meta l4proto { tcp, udp } th dport 81 dnat ip6 to [%s]:80;
				meta l4proto { tcp, udp } th dport 82 dnat ip to %s:443; meta l4proto { tcp, udp } th dport 82 dnat ip6 to [%s]:443; }
		}`, web.IPv4, web.IPv6, s.internet.IPv4, s.internet.IPv6))
		for _, target := range append(web.Port(80), s.host.Port(81)...) {
			wantSeenAs(s.t, db.Reaches(target, "web"), db.Node)
		}
		for _, target := range s.host.Port(82) {
			wantSeenAs(s.t, db.Reaches(target, "internet"), s.host.Node)
		}
		for _, target := range s.host.Port(8080) {
			wantSeenAs(s.t, db.Reaches(target, "web"), gatewayOf(db))
		}
		s.wantPublished(web, 8080)
	})
}

func TestAUDPScanBarelyGrowsTheRuleset(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet)
	s.host.Serve(53)
	before := len(s.host.Run("nft", "list", "ruleset"))
	s.client.MustDo(func() error {
		conn, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		for port := 1024; port < 5120 && err == nil; port++ {
			_, err = conn.WriteToUDP(nil, &net.UDPAddr{IP: s.host.IPv4.AsSlice(), Port: port})
		}
		return err
	})
	s.client.Reaches(rig.UDP(s.host.IPv4, 53), "host")
	if grown := len(s.host.Run("nft", "list", "ruleset")) - before; grown < 5000 || grown > 12000 {
		t.Errorf("the listing grew by %d bytes, want 1,024 ports and a few blocks", grown)
	}

	// The first port is noted by itself, the second in a block of the scan's, and the third in one of its own.
	for _, port := range []int{1100, 4000, 9000} {
		senders := s.udpSenders(port)
		wantNoAnswers(t, senders)
		late := s.attach(fmt.Sprint("late", port), mynet, rig.Publish(port, 80))
		wantAnswers(t, senders, late.Name)
	}
	s.host.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved") // a full set still loads
}

// insertNetBirdsRule puts an accept for link at the head of gangway's forward
// chain, with user data that is not in nft's format.
func (s *site) insertNetBirdsRule(link string) {
	s.host.MustDo(func() error {
		conn, table := &nftables.Conn{}, &nftables.Table{Family: nftables.TableFamilyINet, Name: "gangway"}
		conn.InsertRule(&nftables.Rule{Table: table, Chain: &nftables.Chain{Name: "forward"}, UserData: []byte("frwacceptiif"), Exprs: []expr.Any{
			&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1},
			&expr.Cmp{Register: 1, Data: append([]byte(link), make([]byte, 16-len(link))...)},
			&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictAccept},
		}})
		return conn.Flush()
	})
}

func TestAVPNsAcceptStaysBehindGangwaysRules(t *testing.T) {
	s := newOpenSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	routeVia(s.client, s.host.Node, web.Addrs()...)
	s.insertNetBirdsRule(rig.Uplink)
	wantReach(s.client, web, true)
	web.MustCheck(mynet)
	wantText(t, s.host.Gangway("doctor").String(), "another program's accept ahead")

	s.attach("other", othernet).MustDel(othernet)
	wantReach(s.client, web, false)
	s.wantThrough(web, 8080)
	// NetBird looks for its rule, and so has no cause to put it back.
	wantText(t, s.host.Nft("chain", "inet", "gangway", "forward"), `iifname "eth0" counter`)
	wantText(t, s.host.MustGangway("repair"), "nothing to mend")
}

func TestTheWatcherDoesNotFightForEver(t *testing.T) {
	t.Parallel()
	for said, rule := range map[string]string{"accept ahead": "iifname wt0 accept", "did not write": "iifname wt0 counter"} {
		t.Run(said, func(t *testing.T) {
			s := newOpenSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			w := startWatcher(t, s.host)
			// A program that wants its rule first, whatever it takes.
			s.host.Start(exec.Command("sh", "-c", `while sleep 0.05; do
				nft list chain inet gangway forward | sed -n 4p | grep -q wt0 || nft insert rule inet gangway forward $0
			done`, rule))
			w.awaitText("keeps undoing the mend")
			w.awaitSleep()

			// A loss does not wait for the truce to end.
			s.host.Sh("nft flush map inet gangway ports4")
			w.awaitText("8080")
			s.wantThrough(web, 8080)
		})
	}
}

func TestTheWatcherMendsOnceWhatWouldLetPacketsIn(t *testing.T) {
	s := newOpenSite(t)
	web := s.attach("web", mynetWith(ipamDual, `"ingressCIDRs": ["10.0.0.0/8"], "conditionsV4": ["-s", "10.0.0.0/8"]`), rig.Publish(8080, 80))
	routeVia(s.client, s.host.Node, web.Addrs()...)
	w := startWatcher(t, s.host)
	const set = `inet gangway "$(nft list sets inet | grep -o '%s[^ ]*' | head -1)"`
	for said, damage := range map[string]func(){
		"accept ahead":       func() { s.insertNetBirdsRule(rig.Uplink) },
		"conditional_ports4": func() { s.host.Sh("nft flush set "+set, "conditional_ports4") },
		"ingress4":           func() { s.host.Sh("nft add element "+set+" '{ 192.0.2.0/24 }'", "ingress4") },
	} {
		w.awaitSleep()
		damage()
		w.awaitText(said)
	}
	w.awaitSleep()
	wantReach(s.client, web, false)
	s.client.Blocked(rig.TCP(s.host.IPv4, 8080))
	s.client.Reaches(rig.TCP(s.host.IPv6, 8080), "web")
	wantText(t, s.host.Nft("chain", "inet", "gangway", "forward"), `iifname "eth0" counter`)
	wantNoText(t, w.said(), "mended")
}
