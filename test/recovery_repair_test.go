package test

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// hostDamage is a script that cuts off the container web on mynet, whose veth is $veth.
type hostDamage struct {
	name, script string
	// said is part of what a repair then says.
	said string
	// byAdd says that an ADD on another network mends it too.
	byAdd bool
}

var hostDamages = []hostDamage{
	{"nft flush ruleset", "nft flush ruleset; iptables -P FORWARD DROP; ip6tables -P FORWARD DROP", "inet gangway is missing", true},
	{"nft flush table", "nft flush table inet gangway", "lacks the rule", true},
	{"iptables -F", "iptables -F; ip6tables -F", "FORWARD lacks the jump", true},
	{"iptables -F -X", "iptables -F; iptables -X", "GANGWAY-FORWARD lacks the rule", true},
	{"legacy arrives", "iptables-legacy -P FORWARD DROP", "iptables-legacy: firewall chain FORWARD lacks", true},
	{"legacy -F", "iptables-legacy -P FORWARD DROP; $gangway repair; iptables-legacy -F", "iptables-legacy: firewall chain FORWARD lacks", true},
	{"forwarding", forwardingOff, "net.ipv4.ip_forward is 0", true},
	{"IPv6 forwarding", "echo 0 >/proc/sys/net/ipv6/conf/all/forwarding", "net.ipv6.conf.all.forwarding is 0", true},
	{"port", "nft delete element inet gangway ports4 '{ tcp . 8080 }'", "host port 8080/tcp", false},
	{"gateway", "ip addr del 172.22.0.1/24 dev gw-mynet", "lacks its gateway address 172.22.0.1/24", false},
	{"IPv6 gateway", "ip addr del fd00:22::1/64 dev gw-mynet", "lacks its gateway address fd00:22::1/64", false},
	{"route", "ip route del 172.22.0.0/24", "lacks its route to 172.22.0.0/24", false},
	{"veth detached", "ip link set $veth nomaster", "is not on bridge gw-mynet", false},
	{"veth down", "ip link set $veth down", "is down", false},
	{"bridge down", "ip link set gw-mynet down", "gw-mynet is down", false},
	{"bridge deleted", "ip link del gw-mynet", "gw-mynet is missing", false},
}

func (s *site) inflict(d hostDamage, web *rig.Container) {
	s.t.Helper()
	s.host.Sh("veth=%s gangway='%s'; %s", attachmentName(web.ID), rig.Gangway(s.t), d.script)
}

func (s *site) wantPortBroken(port int) {
	s.t.Helper()
	if !slices.ContainsFunc(s.host.Port(port), func(target rig.Target) bool {
		_, err := s.client.Ask(target, 200*time.Millisecond)
		return err != nil
	}) {
		s.t.Fatalf("port %d still answers everywhere", port)
	}
}

func TestRepairMends(t *testing.T) {
	t.Parallel()
	conflist := mynetWith(ipamDual, `"repairOnCheck": true`)
	for _, d := range hostDamages {
		t.Run(d.name, func(t *testing.T) {
			s := newSite(t)
			web, far := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("far", othernet, rig.Publish(9090, 80))
			cures := []func(){
				func() { wantText(t, s.repaired(), d.said) },
				func() {
					wantCNIError(t, web.Check(mynet))
					web.MustCheck(conflist)
				},
			}
			if d.name == "legacy arrives" {
				cures = cures[:1] // it can only arrive once
			} else if d.byAdd {
				cures = append(cures, func() { s.attach("next", othernet) })
			}
			for _, cure := range cures {
				s.inflict(d, web)
				s.wantPortBroken(8080)
				cure()
				s.wantWorking(web, 8080)
				s.wantWorking(far, 9090)
				s.host.Reaches(rig.TCP(rig.Localhost4, 8080), "web")
				before := s.host.Snapshot()
				wantText(t, s.host.MustGangway("repair"), "nothing to mend")
				s.host.Unchanged(before)
			}
		})
	}
}

func TestRepairOnCheckLeavesTheContainersSideAlone(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(ipamV4, `"repairOnCheck": true`)
	web := s.attach("web", conflist)
	web.Sh("ip route del default")
	wantCNIError(t, web.Check(conflist), "lacks its route", "restart the container")
}

func TestRepairReportsInJSON(t *testing.T) {
	s := newSite(t)
	wantJSON(t, s.host.MustGangway("repair", "--json"), `{"mended": [], "error": ""}`)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.SetSysctl("ipv4/conf/gw-mynet/route_localnet", "0")
	var report struct {
		Mended []struct{ Check, Network, Message string }
	}
	if err := json.Unmarshal([]byte(s.host.MustGangway("repair", "--json")), &report); err != nil {
		t.Fatal(err)
	}
	wantText(t, fmt.Sprint(report), "{[{sysctls mynet sysctl net.ipv4.conf.gw-mynet.route_localnet is 0, not 1}]}")
	s.host.Reaches(rig.TCP(rig.Localhost4, 8080), web.Name)

	s.host.Sh("ip link del gw-mynet; ip link add gw-mynet type veth")
	out := s.host.Gangway("repair", "--json")
	wantText(t, out.Stdout, `"error": "`, "rename or delete that link")
	wantText(t, out.String(), "exit 1")
}

func TestSavedRulesetIsDroppedAfterAReboot(t *testing.T) {
	t.Parallel()
	for name, cure := range map[string]func(*site){
		"repair": func(s *site) {
			wantText(t, s.repaired(), "has no owner")
			wantNoText(t, s.host.Snapshot().Without("file ").String(), "gangway", "GANGWAY")
		},
		"ADD": func(s *site) {
			// The newcomer has the address that the saved port leads to.
			s.host.Sh(wipeState)
			s.wantWorking(s.attach("newcomer", mynet, rig.Publish(9090, 80)), 9090)
			s.client.Blocked(s.host.Port(8080)...)
			wantNoText(t, s.host.Snapshot().String(), "8080", "othernet")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.attach("web", mynet, rig.Publish(8080, 80))
			s.attach("far", othernet)
			saved := map[string]string{
				"nft -f": s.host.Run("nft", "list", "table", "inet", "gangway"), "iptables-restore": s.host.Run("iptables-save"),
			}
			s.host.Reboot()
			for loader, rules := range saved {
				s.host.WriteFile("/run/saved", rules)
				s.host.Sh("%s /run/saved", loader)
			}
			cure(s)
		})
	}
}

func TestStaleRulesetReloadedUnderRunningContainers(t *testing.T) {
	s := newSite(t)
	old := s.attach("old", mynet, rig.Publish(8080, 80), rig.Publish(7070, 80))
	s.host.WriteFile("/run/saved", "delete table inet gangway\n"+s.host.Run("nft", "list", "table", "inet", "gangway"))
	old.MustDel(mynet)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Sh("nft -f /run/saved")
	s.wantPortBroken(8080)
	s.attach("next", mynet)
	s.wantWorking(web, 8080)
	s.wantNoTraceOf(old)
}

func TestSyslogHearsOfFailuresReclaimsAndRepairs(t *testing.T) {
	s := newSite(t)
	heard := s.host.Syslog()
	old := s.attach("old", mynet, rig.Publish(8080, 80))
	s.attach("passer", mynet).MustDel(mynet)
	next := s.reborn("next", "next")
	s.wantRefused(next, mynet, sending(rig.Publish(8080, 80)), "8080")
	s.lose(old)
	next.MustAdd(mynet, rig.Publish(8080, 80))
	s.host.Sh("iptables -F")
	s.host.MustGangway("repair")

	want := []string{"ADD next eth0 failed: host port 8080/tcp", "reclaimed container old", "repaired: iptables"}
	rig.Eventually(t, kernelPatience, func() error {
		if lines := heard(); !slices.EqualFunc(lines, want, func(line, text string) bool {
			return strings.Contains(line, ">gangway[") && strings.Contains(line, text) && strings.Count(line, "\n") == 1
		}) {
			return fmt.Errorf("heard %q, want %q", lines, want)
		}
		return nil
	})
}

func TestStalledSyslogBlocksNothing(t *testing.T) {
	s := newSite(t)
	s.host.MustDo(func() error {
		deaf, err := net.ListenPacket("unixgram", "/dev/log")
		if err != nil {
			return err
		}
		t.Cleanup(func() { deaf.Close() })
		filler, err := net.Dial("unixgram", "/dev/log")
		if err != nil {
			return err
		}
		t.Cleanup(func() { filler.Close() })
		for err = filler.SetDeadline(time.Now().Add(300 * time.Millisecond)); err == nil; {
			_, err = filler.Write([]byte("x"))
		}
		return nil
	})
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.wantRefused(s.host.Container("late"), mynet, sending(rig.Publish(8080, 80)), "8080")
	s.host.Sh("nft flush ruleset")
	s.attach("next", mynet)
	s.wantWorking(web, 8080)
}
