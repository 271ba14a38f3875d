package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	closedToAll = `{"policies": [{"name": "shut", "select": {"namespace": "shut"}, "ingress": [], "egress": []}]}`
	withTypo    = "{\"policies\": [\n{\"name\": \"tenants\", \"select\": {}, \"ingres\": []}]}"
)

// tenants is two namespaces under the manual's policy for them.
type tenants struct {
	*tenancy
	db, web, other *rig.Container
}

func (s *tenancy) startTenants() tenants {
	s.host.WritePolicy("jobs.json", policyRecipe(s.t, "tenants"))
	return tenants{s, s.job("team-a", "db"), s.job("team-a", "web"), s.job("team-b", "web")}
}

func (s tenants) wantApart() {
	s.t.Helper()
	s.web.ReachesAll(s.db.Port(80), s.db.Name)
	s.other.Blocked(s.everyWayTo(s.db)...)
}

func TestPolicySurvivesDamage(t *testing.T) {
	t.Parallel()
	const flush, loseState = "nft flush ruleset; ", "rm -rf /var/lib/cni/gangway /run/gangway; "
	for name, damage := range map[string]string{
		"a flush":                flush,
		"lost state":             loseState,
		"a flush and lost state": flush + loseState,
		"an emptied map":         "nft flush map inet gangway_policy ingress4",
		"an accept in front":     "nft insert rule inet gangway_policy forward_ingress ip protocol tcp accept",
		"a workload's chain":     "nft insert rule inet gangway_policy ingress_of_" + attachmentName("team-a-db") + " accept",
		"the sysctls at 0": `sysctl net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0
			ip link set gw-mynet type bridge nf_call_iptables 0 nf_call_ip6tables 0`,
	} {
		for _, mender := range []string{"repair", "ADD"} {
			t.Run(name+", then "+mender, func(t *testing.T) {
				s := newTenancy(t).startTenants()
				s.host.Sh("nft add table inet other")
				s.job("team-a", "early") // its ADD takes the checksum that later ones go by
				s.host.Sh("%s", damage)
				if mender == "repair" {
					s.host.MustGangway("repair")
				} else {
					s.job("team-a", "late").ReachesAll(s.db.Port(80), s.db.Name)
				}
				s.wantApart()
			})
		}
	}
}

func TestPolicyAfterAReboot(t *testing.T) {
	s := newTenancy(t).startTenants()
	s.host.Reboot()
	s.host.MustGangway("repair")
	clear(s.ports)
	s.db, s.web, s.other = s.job("team-a", "db"), s.job("team-a", "web"), s.job("team-b", "web")
	s.wantApart()
}

func TestPolicyClosesAContainerWhoseJobIsLost(t *testing.T) {
	s := newTenancy(t).startTenants()
	// This is all that 0.1.0 wrote on a veth.
	veth := attachmentName(s.other.ID)
	s.host.Sh(`ip link set %s alias "gangway eth0 %s/24,%s/64 %s mynet"; nft flush ruleset; rm -rf /var/lib/cni/gangway /run/gangway`,
		veth, s.other.IPv4, s.other.IPv6, s.other.ID)
	s.host.Gangway("repair")
	s.wantApart()
	s.web.Blocked(s.other.Port(80)...)
	s.wantEgress(s.other) // which no policy limits
	s.host.ReachesAll(s.other.Port(80), s.other.Name)
	s.host.Diagnose().Want("fault", "policy", "cannot tell its job")
}

func TestPolicyWithATypo(t *testing.T) {
	eachMode(t, func(site *tenancy) {
		s := site.startTenants()
		leaving := s.job("team-a", "leaving")
		s.host.WritePolicy("jobs.json", withTypo)
		const place = rig.PolicyDir + "/jobs.json:2:35: "
		s.wantRefused(s.host.Container("new"), s.conflist, sending(rig.Job("team-a", "new")), place, `did you mean "ingress"?`)
		s.db.MustCheck(s.conflist, rig.Job("team-a", "db"), rig.Publish(s.ports[s.db], 80))
		leaving.MustDel(s.conflist)
		wantNoText(s.t, s.host.Nft("ruleset"), attachmentName(leaving.ID))
		s.host.Diagnose().Want("fault", "policy", place)

		for _, damage := range []string{"true", "nft flush ruleset", "rm -rf /run/gangway"} {
			s.host.Sh("%s", damage)
			if out := s.host.Gangway("repair"); out.ExitCode != 1 || !strings.Contains(out.Stdout+out.Stderr, place) {
				s.t.Errorf("repair after %q: %v", damage, out)
			}
			s.wantApart()
		}
		s.host.WritePolicy("jobs.json", policyRecipe(s.t, "tenants"))
		s.job("team-a", "new2").ReachesAll(s.db.Port(80), s.db.Name)
	})
}

func TestPolicyChangesInOneTransaction(t *testing.T) {
	s := newTenancy(t).startTenants()
	conn := s.web.Dial(rig.TCP(s.db.IPv4, 80))
	s.host.WritePolicy("jobs.json", `{"policies": [{"name": "new", "select": {"namespace": "*", "job": "db"}, "ingress": [{"from": [{"namespace": "team-b"}]}]}]}`)
	s.db.MustCheck(mynet, rig.Job("team-a", "db"), rig.Publish(s.ports[s.db], 80))
	// The second transaction only lets allowed connections pass unjudged again.
	if second := s.host.StartPaused(s.repairCommand(), rig.NftTransaction, 2); second.Stopped {
		second.Kill()
	}
	s.web, s.other = s.other, s.web
	s.wantApart()
	if _, err := conn.Ask(300 * time.Millisecond); err == nil {
		t.Error("a connection that is now forbidden goes on")
	}
	s.host.MustGangway("repair")
	wantText(t, s.host.Run("nft", "list chain inet gangway_policy allowed_ingress"), "accept")

	s.host.Run("rm", rig.PolicyDir+"/jobs.json")
	s.job("team-a", "next")
	s.other.ReachesAll(s.everyWayTo(s.db), s.db.Name)
	wantNoText(t, s.host.Nft("ruleset"), "gangway_policy")
	wantNoText(t, s.host.Nft("set", "bridge", "gangway", "ip_checked"), "vethg")
}

func (s *tenancy) repairCommand() *exec.Cmd { return exec.Command(rig.Gangway(s.t), "repair") }

// ADD is stopped before each of its requests to the kernel in turn.
func TestPolicyHoldsThroughoutAdd(t *testing.T) {
	s := newTenancy(t)
	s.conflist = mynetWith(`"ipam": {"subnet": "172.22.0.0/24"}`)
	s.host.WritePolicy("jobs.json", closedToAll)
	open := s.job("default", "open")
	linked := 0
	for n := 1; ; n++ {
		c := s.host.Container(fmt.Sprint("c", n))
		c.Serve(80)
		add := s.host.StartPaused(s.host.Command(c.Call("ADD", s.conflist, rig.Job("shut", "web"))), rig.NetlinkRequest, n)
		if addr, _ := addressesInside(c); addr.IsValid() {
			linked++
			_, in := open.Ask(rig.UDP(addr, 80), 50*time.Millisecond)
			_, out := c.Ask(rig.UDP(open.IPv4, 80), 50*time.Millisecond)
			if in == nil || out == nil {
				t.Fatalf("before request %d, the container is open: in %v, out %v", n, in, out)
			}
		}
		if err := add.Finish().CNIError(); err != nil {
			t.Fatal(err)
		}
		if !add.Stopped {
			addr, _ := addressesInside(c)
			s.host.Reaches(rig.UDP(addr, 80), c.Name)
			break
		}
	}
	if linked < 2 {
		t.Errorf("the container had its address at only %d moments", linked)
	}
}

func TestPolicyEndsTheFlowsOfAnAddressThatChangesHands(t *testing.T) {
	t.Parallel()
	for name, leave := range map[string]func(*tenancy, *rig.Container){
		"by DEL":      func(s *tenancy, c *rig.Container) { c.MustDel(s.conflist) },
		"with no DEL": func(s *tenancy, c *rig.Container) { s.lose(c) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newTenancy(t)
			s.host.WritePolicy("jobs.json", policyRecipe(t, "tenants"))
			db := s.job("team-a", "db")
			fixed := rig.Capability("ips", []string{"172.22.0.9", "fd00:22::9"})
			old := s.job("team-a", "old", fixed)
			var inbound []*rig.Conn
			for i, addr := range old.Addrs() {
				inbound = append(inbound, db.Dial(rig.UDP(addr, 80)))
				outbound := old.DialFrom(netip.AddrPortFrom(addr, 5000), rig.UDP(db.Addrs()[i], 80))
				_, errIn := inbound[i].Ask(10 * time.Second)
				_, errOut := outbound.Ask(10 * time.Second)
				if err := errors.Join(errIn, errOut); err != nil {
					t.Fatal(err)
				}
			}
			leave(s, old)

			heir := s.job("team-b", "heir", fixed)
			s.host.ReachesAll(heir.Port(80), heir.Name)
			for i, addr := range heir.Addrs() {
				_, errIn := inbound[i].Ask(300 * time.Millisecond)
				_, errOut := heir.DialFrom(netip.AddrPortFrom(addr, 5000), rig.UDP(db.Addrs()[i], 80)).Ask(300 * time.Millisecond)
				if errIn == nil || errOut == nil {
					t.Errorf("%v is served by its last owner's flows: in %v, out %v", addr, errIn, errOut)
				}
			}
			heir.Blocked(db.Port(80)...)
		})
	}
}

// A flow to an address that nobody has yet would make its first owner's packets replies.
func TestPolicyEndsFlowsLaidInWait(t *testing.T) {
	t.Parallel()
	for name, policy := range map[string]string{
		"the newcomer may not send":    `"select": {"namespace": "new"}, "egress": []`,
		"neither takes connections":    `"select": {}, "ingress": []`,
		"no policy names the newcomer": `"select": {"namespace": "old"}, "ingress": [], "egress": [{"to": [{"outside": true}]}]`,
	} {
		t.Run(name, func(t *testing.T) {
			s := newTenancy(t)
			s.host.WritePolicy("jobs.json", `{"policies": [{"name": "p", `+policy+`}]}`)
			old := s.job("old", "web")
			lay := func() {
				for _, addr := range old.Addrs() {
					s.host.Sh(`conntrack -I -t 100 -p udp -s %s -d %s --sport 80 --dport 5000`, addr, addr.Next())
				}
			}
			lay()
			newcomer := s.job("new", "web")
			wantAddrs(t, newcomer, old.IPv4.Next().String(), old.IPv6.Next().String())
			var replies []*rig.Conn
			for i, addr := range newcomer.Addrs() {
				replies = append(replies, newcomer.DialFrom(netip.AddrPortFrom(addr, 5000), rig.UDP(old.Addrs()[i], 80)))
				if _, err := replies[i].Ask(300 * time.Millisecond); err == nil {
					t.Fatalf("%v got through as a reply", addr)
				}
			}
			// One that is laid now is judged by its first reply, and only the first policy allows it.
			lay()
			allowed, timeout := name == "the newcomer may not send", 300*time.Millisecond
			if allowed {
				timeout = 10 * time.Second
			}
			for _, conn := range replies {
				if _, err := conn.Ask(timeout); (err == nil) != allowed {
					t.Errorf("a reply on a flow that is left in place: %v", err)
				}
			}
		})
	}
}

func TestPolicyCoversASecondInterface(t *testing.T) {
	s := newTenancy(t).startTenants()
	second := func(c *rig.Container, namespace, id string) []rig.Target {
		ipv4, ipv6 := c.IPv4, c.IPv6
		c.MustAdd(othernet, rig.IfName("eth1"), rig.Job(namespace, id))
		targets := c.Port(80)
		c.IPv4, c.IPv6 = ipv4, ipv6
		return targets
	}
	db := second(s.db, "team-a", "db")
	second(s.web, "team-a", "web")
	second(s.other, "team-b", "web")
	s.web.ReachesAll(db, s.db.Name)
	s.other.Blocked(slices.Concat(db, s.db.Port(80))...)

	// Linux answers for any of its addresses on any link.
	s.apply(`{"policies": []}`)
	visitor := s.job("team-b", "visitor")
	visitor.Sh(`ip route add %s via %s; ip route add %s via %s`, db[0].Addr(), s.db.IPv4, db[2].Addr(), s.db.IPv6)
	visitor.ReachesAll(onlyTCP(slices.Clone(db)), s.db.Name)
	s.apply(`{"policies": [{"name": "one", "select": {"network": "othernet"}, "ingress": []}]}`)
	visitor.ReachesAll(s.db.Port(80), s.db.Name)
	visitor.Blocked(db...)
}

func TestPolicyWithTheSysctlsAtZero(t *testing.T) {
	eachMode(t, func(s *tenancy) {
		s.host.Run("sysctl", "net.bridge.bridge-nf-call-iptables=0", "net.bridge.bridge-nf-call-ip6tables=0")
		tenants := s.startTenants()
		tenants.wantApart()
		tenants.web.ReachesAll(s.published(tenants.db), tenants.db.Name)
		if got := s.host.Sysctl("bridge/bridge-nf-call-iptables"); got != "0" {
			s.t.Errorf("the host's own setting became %s", got)
		}
	})
}

func TestPolicyWithoutBridgeNetfilter(t *testing.T) {
	s := newTenancy(t)
	db, other, open := s.job("team-a", "db"), s.job("team-b", "web"), s.job("default", "open")
	// This is how a kernel without the module looks, and acts.
	s.host.Sh(`sysctl net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0; mount -t tmpfs none /proc/sys/net/bridge`)
	s.host.WritePolicy("jobs.json", policyRecipe(t, "tenants"))
	if out := s.host.Gangway("repair"); out.ExitCode != 1 || !strings.Contains(out.Stdout+out.Stderr, "modprobe br_netfilter") {
		t.Errorf("repair: %v", out)
	}
	s.wantRefused(s.host.Container("new"), mynet, sending(rig.Job("team-a", "new")), "modprobe br_netfilter")
	s.job("default", "late").ReachesAll(open.Port(80), open.Name)
	open.Blocked(s.everyWayTo(db)...)
	s.wantEgress(db)

	s.host.Run("umount", "/proc/sys/net/bridge")
	s.job("team-a", "web").ReachesAll(db.Port(80), db.Name)
	other.Blocked(s.everyWayTo(db)...)
}

func TestPolicyRefusesWhatItCannotCover(t *testing.T) {
	s := newTenancy(t)
	useNames(t, s.host, "firewall", "portmap")
	s.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
	s.host.WritePolicy("jobs.json", `{"policies": [{"name": "tenants", "select": {"namespace": "team-a"}, "ingress": [{"from": [{"outside": true}, {"namespace": "default"}]}]}]}`)
	s.conflist = othernet
	db := s.job("team-a", "db")
	s.conflist = chainOf(ptpEntry, firewallEntry, portmapEntry)
	_, err := s.host.Container("selected").Add(s.conflist, rig.Job("team-a", "web"))
	wantCNIError(t, err, `policy "tenants"`, "another plugin")

	open := s.job("default", "open")
	s.wantEgress(open)
	s.client.ReachesAll(s.published(db), db.Name)
	open.Blocked(s.published(db)...)
}

func TestDoctorNamesWhatPolicyLeavesOpen(t *testing.T) {
	s := newTenancy(t)
	s.conflist = namesChain
	s.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
	useReference(t, s.host)
	early := s.job("team-a", "early")
	useNames(t, s.host)
	s.apply(policyRecipe(t, "tenants"))
	db, unnamed := s.job("team-a", "db"), s.host.Container("unnamed")
	unnamed.Serve(80)
	unnamed.MustAdd(s.conflist)

	db.ReachesAll(early.Port(80), early.Name)
	db.ReachesAll(unnamed.Port(80), unnamed.Name)
	early.Blocked(db.Port(80)...)
	report := s.host.Diagnose()
	report.Want("note", "policy", early.ID, "is open whatever the policies say")
	report.Want("note", "policy", unnamed.ID, "has no namespace")
	s.apply(`{"policies": [{"name": "elsewhere", "select": {"network": "othernet"}, "ingress": []}]}`)
	wantNoText(t, s.host.MustGangway("doctor"), "is open whatever", "has no namespace")
}

func TestPolicyIsNotShownBeforeItHolds(t *testing.T) {
	s := newTenancy(t)
	db := s.job("team-a", "db")
	s.host.WritePolicy("jobs.json", policyRecipe(t, "tenants"))
	s.client.ReachesAll(s.published(db), db.Name)
	wantNoText(t, s.host.MustGangway("ls"), "tenants")
	wantNoText(t, s.host.Gangway("doctor", "--port", fmt.Sprint(s.ports[db])).Stdout, "tenants")

	s.host.MustGangway("repair")
	s.host.Run("rm", "-r", "/run/gangway")
	wantText(t, s.host.MustGangway("ls"), "tenants")
}

func TestPolicyIsShown(t *testing.T) {
	s := newTenancy(t).startTenants()
	s.other.Blocked(rig.UDP(s.db.IPv4, 80), rig.UDP(s.db.IPv6, 80))
	open := s.job("default", "open")
	var listed struct {
		Attachments []struct {
			Policies []string
			Drops    struct{ Ingress, Egress int }
		}
	}
	if err := json.Unmarshal([]byte(s.host.MustGangway("ls", "--json")), &listed); err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(listed.Attachments); got != "[{[tenants] {2 0}} {[tenants] {0 0}} {[tenants] {0 0}} {[] {0 0}}]" {
		t.Errorf("ls lists %s", got)
	}
	wantText(t, s.host.MustGangway("ls"), "POLICIES", "tenants", "2/0")

	port := func(c *rig.Container) string { return fmt.Sprint(s.ports[c], "/tcp") }
	s.host.Diagnose("--port", port(open)).WantNone()
	s.host.Diagnose("--port", port(s.db)).Want("note", "policy", `"tenants"`, "jobs.json", "its own namespace")
	s.apply(`{"policies": [{"name": "dns only", "select": {}, "ingress": [{"ports": ["53"]}]},
		{"name": "public", "select": {"namespace": "default"}, "ingress": [{"ports": ["80/tcp"]}]}]}`)
	s.host.Diagnose("--port", port(open)).WantNone()
	s.host.Diagnose("--port", port(s.db)).Want("fault", "policy", `"dns only"`, "80/tcp")
}

func TestWatcherAppliesPolicy(t *testing.T) {
	s := newTenancy(t)
	s.host.OwnEtc()
	db, other := s.job("team-a", "db"), s.job("team-b", "web")
	startWatcher(t, s.host)
	await := func(open bool) {
		t.Helper()
		rig.Eventually(t, 10*time.Second, func() error {
			if _, err := other.Ask(rig.UDP(db.IPv4, 80), 300*time.Millisecond); (err == nil) != open {
				return fmt.Errorf("want open: %t, got %w", open, err)
			}
			return nil
		})
	}
	await(true)
	s.host.WritePolicy("jobs.json", policyRecipe(t, "tenants")) // this makes the folder too
	await(false)
	for _, table := range []string{"inet", "bridge"} {
		s.host.Run("nft", "delete", "table", table, "gangway_policy")
		rig.Eventually(t, 10*time.Second, func() error {
			return s.host.Try("nft", "list", "table", table, "gangway_policy").CNIError()
		})
	}
	await(false)
	s.host.WriteFile(rig.PolicyDir+"/jobs.json", closedToAll)
	await(true)

	s.host.WriteFile("/run/elsewhere.json", policyRecipe(t, "tenants"))
	s.host.Run("ln", "-s", "/run/elsewhere.json", rig.PolicyDir+"/linked.json")
	await(false)
	s.host.WriteFile("/run/elsewhere.json", `{"policies": []}`)
	await(true)
}

// The switch would put the bridge's other users under FORWARD, so it is the operator's to set.
func TestPolicyOnABridgeToTheLAN(t *testing.T) {
	s := newTenancy(t)
	s.host.Sh(`sysctl net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0
		ip link add br0 up type bridge; ip link add wire master br0 up type vxlan id 1 dstport 4789`)
	s.conflist = mynetWith(`"bridge": "br0", "isGateway": true, "ipMasq": false, "ingressPolicy": "open"`, ipamDual)
	s.host.WritePolicy("jobs.json", policyRecipe(t, "tenants"))
	open := s.job("default", "open")
	const command = "ip link set br0 type bridge nf_call_iptables 1 nf_call_ip6tables 1"
	_, err := s.host.Container("refused").Add(s.conflist, rig.Job("team-a", "db"))
	wantCNIError(t, err, command)

	s.host.Sh(command)
	db := s.job("team-a", "db")
	s.job("team-a", "web").ReachesAll(db.Port(80), db.Name)
	open.Blocked(db.Port(80)...)
}

func TestPolicyBearsAContainerThatEndsWithNoDel(t *testing.T) {
	s := newTenancy(t).startTenants()
	ended := s.job("team-a", "ended")
	s.lose(ended)
	s.db.MustCheck(mynet, rig.Job("team-a", "db"), rig.Publish(s.ports[s.db], 80))
	s.host.MustGangway("gc")
	wantNoText(t, s.host.Nft("ruleset"), attachmentName(ended.ID))
	s.wantApart()
}
