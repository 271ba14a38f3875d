package test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/test/rig"
)

// A flavour is iptables-nft or iptables-legacy.
type flavour string

const (
	viaNft    flavour = "nft"
	viaLegacy flavour = "legacy"
)

func (f flavour) programs() []string {
	return []string{"iptables-" + string(f), "ip6tables-" + string(f)}
}

// run runs each line of arguments in both families.
func (f flavour) run(host *rig.Host, lines ...string) {
	for _, program := range f.programs() {
		host.Sh("%s %s", program, strings.Join(lines, "\n"+program+" "))
	}
}

// onPath returns a PATH on which the plain iptables commands are of this flavour.
func (f flavour) onPath(host *rig.Host) string {
	host.Sh(`mkdir -p /run/%[1]s
		for name in iptables ip6tables; do ln -sf "$(command -v $name-%[1]s)" /run/%[1]s/$name; done`, f)
	return "/run/" + string(f)
}

// wantForward checks the targets of FORWARD's rules, in both families.
func (s *site) wantForward(f flavour, want ...string) {
	s.t.Helper()
	for _, program := range f.programs() {
		var got []string
		for line := range strings.Lines(s.host.Run(program, "-S", "FORWARD")) {
			if _, target, ok := strings.Cut(line, " -j "); ok {
				got = append(got, strings.Fields(target)[0])
			}
		}
		if !slices.Equal(got, want) {
			s.t.Errorf("%s: FORWARD goes to %v, want %v", program, got, want)
		}
	}
}

// newOpenSite is newSite with no firewall at all, so that whatever is blocked,
// gangway blocks.
func newOpenSite(t *testing.T) *site {
	t.Helper()
	t.Parallel()
	lan := rig.NewLAN(t)
	s := &site{t: t, lan: lan, host: lan.Host("host"), client: lan.Client("client"), internet: lan.Internet}
	s.internet.Serve(443)
	return s
}

// attachWithPath is attach by a runtime with the given PATH.
func (s *site) attachWithPath(path, name, conflist string, options ...rig.Option) *rig.Container {
	s.t.Helper()
	c := s.host.Container(name)
	c.Serve(80)
	call := c.Call("ADD", conflist, options...)
	call.Env = []string{"PATH=" + path}
	out, err := s.host.Invoke(call)
	var result current.Result
	if err != nil || json.Unmarshal([]byte(out), &result) != nil || len(result.IPs) != 2 {
		s.t.Fatalf("ADD %s: %v\n%s", name, err, out)
	}
	c.IPv4, c.IPv6 = netip.MustParseAddr(result.IPs[0].Address.IP.String()), netip.MustParseAddr(result.IPs[1].Address.IP.String())
	return c
}

func (s *site) wantThrough(c *rig.Container, port int) {
	s.t.Helper()
	s.wantEgress(c)
	s.wantPublished(c, port)
}

func (s *site) wantCutOff(c *rig.Container, port int) {
	s.t.Helper()
	c.Blocked(s.internet.Port(443)...)
	s.client.Blocked(s.host.Port(port)...)
}

// eachCure runs a test with each of the two things that put the rules right.
func eachCure(t *testing.T, test func(s *site, cure func())) {
	t.Parallel()
	t.Run("ADD", func(t *testing.T) {
		s, count := newOpenSite(t), 0
		test(s, func() { count++; s.attach(fmt.Sprint("next", count), mynet) })
	})
	t.Run("repair", func(t *testing.T) {
		s := newOpenSite(t)
		test(s, func() { s.host.MustGangway("repair") })
	})
}

func TestGetsThroughIptables(t *testing.T) {
	t.Parallel()
	for wall, rule := range map[string]string{"policy": "-P FORWARD DROP", "reject": "-A FORWARD -j REJECT"} {
		for _, in := range [][]flavour{{viaNft}, {viaLegacy}, {viaNft, viaLegacy}} {
			for _, onPath := range []flavour{viaNft, viaLegacy} {
				t.Run(fmt.Sprintf("%s in %v with %s on PATH", wall, in, onPath), func(t *testing.T) {
					s := newOpenSite(t)
					for _, f := range in {
						f.run(s.host, rule)
					}
					web := s.attachWithPath(onPath.onPath(s.host), "web", mynet, rig.Publish(8080, 80))
					s.wantThrough(web, 8080)

					in[0].run(s.host, "-D FORWARD -j GANGWAY-FORWARD")
					s.wantCutOff(web, 8080)
				})
			}
		}
	}
}

func TestGetsThroughAClosingGoto(t *testing.T) {
	t.Parallel()
	for _, f := range []flavour{viaNft, viaLegacy} {
		t.Run(string(f), func(t *testing.T) {
			s := newOpenSite(t)
			f.run(s.host, "-P FORWARD DROP", "-N MINE", "-A MINE -i wg0 -j ACCEPT", "-A FORWARD -g MINE")
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			s.wantThrough(web, 8080)

			f.run(s.host, "-A MINE -o gw-mynet -j DROP")
			s.host.MustGangway("repair")
			s.wantCutOff(web, 8080)
		})
	}
}

func TestGetsThroughADropThatComesLater(t *testing.T) {
	t.Parallel()
	for _, f := range []flavour{viaNft, viaLegacy} {
		t.Run(string(f), func(t *testing.T) {
			s := newOpenSite(t)
			web := s.attachWithPath(f.onPath(s.host), "web", mynet, rig.Publish(8080, 80))
			// As Docker starts.
			f.run(s.host, "-N DOCKER-USER", "-A DOCKER-USER -j RETURN", "-I FORWARD -j DOCKER-USER", "-P FORWARD DROP")
			s.wantThrough(web, 8080)
			f.run(s.host, "-A FORWARD -j REJECT")
			s.wantThrough(web, 8080)
		})
	}
}

func TestLegacyTablesAreCoveredOnlyOnceLoaded(t *testing.T) {
	eachCure(t, func(s *site, cure func()) {
		web := s.attachWithPath(viaNft.onPath(s.host), "web", mynet, rig.Publish(8080, 80))
		cure()
		if loaded := s.host.Sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names 2>/dev/null || true"); loaded != "" {
			s.t.Fatalf("gangway loaded the legacy tables %q", loaded)
		}
		viaLegacy.run(s.host, "-P FORWARD DROP")
		s.wantCutOff(web, 8080)
		cure()
		s.wantThrough(web, 8080)

		cure()
		viaLegacy.run(s.host, "-F GANGWAY-FORWARD")
		s.wantCutOff(web, 8080)
		cure()
		s.wantThrough(web, 8080)
	})
}

func TestUsualAddOnALegacyHostStartsNoProcess(t *testing.T) {
	s := newOpenSite(t)
	viaLegacy.run(s.host, "-P FORWARD DROP", "-A INPUT -m limit --limit 100/s -j ACCEPT", "-A FORWARD -p sctp -j DROP")
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.attach("second", mynet)
	s.wantThrough(web, 8080) // which moves the counters
	trace := func(name string) string {
		call := s.host.Container(name).Call("ADD", mynet)
		call.Wrapper = []string{"strace", "--follow-forks", "--trace=execve", "--output=/run/trace"}
		if _, err := s.host.Invoke(call); err != nil {
			t.Fatal(err)
		}
		return s.host.ReadFile("/run/trace")
	}
	wantNoText(t, trace("usual"), "tables")

	// A change that keeps the table's size is noticed too.
	viaLegacy.run(s.host, "-D FORWARD -j GANGWAY-ADMIN", "-A FORWARD -j GANGWAY-ADMIN")
	wantText(t, trace("mending"), "tables")
	s.wantForward(viaLegacy, "GANGWAY-ADMIN", "DROP", "GANGWAY-FORWARD")
}

// Some distributions, and Kubernetes' images, make iptables a script.
func TestIptablesThatIsAWrapper(t *testing.T) {
	t.Parallel()
	for _, f := range []flavour{viaNft, viaLegacy} {
		t.Run(string(f), func(t *testing.T) {
			s := newOpenSite(t)
			s.host.Sh(`mkdir /run/wrappers; cd /run/wrappers
				for name in iptables ip6tables; do printf '#!/bin/sh\nexec %%s "$@"\n' "$(command -v $name-%s)" >$name; chmod +x $name; done`, f)
			web := s.attachWithPath("/run/wrappers", "web", mynet, rig.Publish(8080, 80))
			f.run(s.host, "-P FORWARD DROP")
			s.wantThrough(web, 8080)
			s.wantForward(f, "GANGWAY-ADMIN", "GANGWAY-FORWARD")
		})
	}
}

func TestIptablesIsFoundWithAnEmptyPath(t *testing.T) {
	s := newSite(t)
	viaLegacy.run(s.host, "-P FORWARD DROP")
	s.wantThrough(s.attachWithPath("", "web", mynet, rig.Publish(8080, 80)), 8080)
}

// removeFirewallPrograms leaves the host with no iptables and no nft that it can run.
func (s *site) removeFirewallPrograms() {
	s.t.Helper()
	for _, program := range []string{"iptables-nft", "iptables-legacy", "nft"} {
		path, err := exec.LookPath(program)
		if err != nil {
			s.t.Fatal(err)
		}
		s.host.Run("mount", "--bind", "/dev/null", path)
	}
	if out := s.host.Try("sh", "-c", "iptables -V || ip6tables -V || nft -v"); out.ExitCode == 0 {
		s.t.Fatalf("a firewall program still runs: %v", out)
	}
}

func TestNoFirewallProgramsAtAll(t *testing.T) {
	s := newOpenSite(t)
	s.removeFirewallPrograms()
	for _, key := range []string{`"backend": "iptables"`, `"iptablesAdminChainName": "MY-ADMIN"`} {
		_, err := s.host.Container(fmt.Sprint("refused", len(key))).Add(mynetWith(ipamDual, key))
		wantCNIError(t, err, "iptables is not installed")
	}

	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.wantThrough(web, 8080)
	routeVia(s.client, s.host.Node, web.Addrs()...)
	s.client.Blocked(web.Port(80)...)
	web.MustCheck(mynet)
	web.MustDel(mynet)
}

func TestBackendChoosesTheFirewall(t *testing.T) {
	t.Parallel()
	for backend, opens := range map[string]bool{"iptables": true, "nftables": true, "none": false} {
		t.Run(backend, func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynetWith(ipamDual, fmt.Sprintf(`"backend": %q`, backend)), rig.Publish(8080, 80))
			if !opens {
				wantNoText(t, s.host.Nft("ruleset"), "GANGWAY", "chain CNI-ADMIN")
				s.wantCutOff(web, 8080)
				viaNft.run(s.host, "-P FORWARD ACCEPT")
			}
			s.wantThrough(web, 8080)
		})
	}
	t.Run("firewalld", func(t *testing.T) {
		s := newSite(t)
		s.wantRefused(s.host.Container("web"), mynetWith(ipamDual, `"backend": "firewalld"`), nil, "firewalld is not running")
	})
	t.Run("firewalldZone without firewalld", func(t *testing.T) {
		s := newSite(t)
		s.wantThrough(s.attach("web", mynetWith(ipamDual, `"firewalldZone": "internal"`), rig.Publish(8080, 80)), 8080)
	})
}

func TestNativeRulesInTheSharedTables(t *testing.T) {
	s := newSite(t)
	native := func(commands string) { s.host.Sh(`for ip in ip ip6; do nft "%s"; done`, commands) }
	native(`add chain $ip filter CNI-ADMIN; add rule $ip filter CNI-ADMIN ct mark 7 numgen inc mod 2 0 drop
		add rule $ip filter FORWARD ct state invalid drop; add rule $ip filter FORWARD tcp dport { 23, 25 } drop
		add rule $ip filter FORWARD reject`)
	if out := s.host.Try("iptables", "-S"); !strings.Contains(out.String(), "incompatible") {
		t.Fatalf("iptables still reads the table, so this proves nothing: %v", out)
	}
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.wantThrough(web, 8080)
	web.MustCheck(mynet)

	// Both jumps must now move, and a network's rules must come and go.
	native(`insert rule $ip filter FORWARD ct state new udp dport 443 accept; add rule $ip filter CNI-ADMIN udp dport 443 drop`)
	web.Reaches(rig.UDP(s.internet.IPv4, 443), "internet")
	s.attach("db", strings.Replace(othernet, `"ipam"`, `"ingressCIDRs": ["203.0.113.0/24"], "ipam"`, 1))
	s.attach("db2", othernet)
	web.Blocked(rig.UDP(s.internet.IPv4, 443), rig.UDP(s.internet.IPv6, 443))
	s.wantPublished(web, 8080)
	wantNoText(t, s.host.Nft("ruleset"), "203.0.113.0", "moving")
	wantText(t, s.host.Nft("ruleset"), "ct state invalid drop", "numgen inc mod 2")
}

func TestRulesStayReadableAndLoadAgain(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(ipamDual, `"macspoofchk": true, "ingressPolicy": "same-bridge", "clusterCIDRs": ["172.16.0.0/12", "fd00::/8"]`)
	web := s.attach("web", conflist, rig.Publish(8080, 80), tcpOn("127.0.0.1", 8081), tcpOn(s.host.IPv6.String(), 8082))
	db := s.attach("db", othernet, rig.Publish(9090, 80))
	s.wantThrough(web, 8080)

	for _, program := range []string{"iptables", "ip6tables"} {
		out := s.host.Try(program + "-save")
		wantText(t, out.String(), "exit 0", "-A GANGWAY-FORWARD")
		wantNoText(t, out.String(), "incompatible", "Error", "Warning")
		s.host.Sh("%[1]s-save >/run/saved; %[1]s-restore </run/saved", program)
	}
	before := s.host.Nft("ruleset")
	s.host.Sh(`{ nft list table inet gangway; nft list table bridge gangway; } >/run/saved
		nft 'delete table inet gangway; delete table bridge gangway'`)
	s.client.Blocked(s.host.Port(8080)...)
	s.host.Run("nft", "-f", "/run/saved")
	if after := s.host.Nft("ruleset"); !slices.Equal(slices.Sorted(strings.Lines(before)), slices.Sorted(strings.Lines(after))) {
		t.Errorf("the ruleset was\n%s\nand loads as\n%s", before, after)
	}
	s.wantThrough(web, 8080)
	s.wantThrough(db, 9090)
	s.host.Reaches(rig.TCP(rig.Localhost4, 8081), "web")
	s.client.Reaches(rig.TCP(s.host.IPv6, 8082), "web")
	web.MustCheck(conflist)
}

// A host that saves with nft gets gangway's iptables rules back as native ones.
func TestWholeRulesetSavedAndLoadedByNft(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
	s.wantThrough(web, 8080)
	s.wantThrough(s.attach("db", othernet, rig.Publish(9090, 80)), 9090)
	s.wantThrough(web, 8080)
	web.MustCheck(mynet)
}

func TestWhatAFlushOpensIsClosedAgain(t *testing.T) {
	eachCure(t, func(s *site, cure func()) {
		s.host.DropForward()
		web, db := s.attach("web", mynet, rig.Publish(8080, 80)), s.attach("db", mynet)
		service := rig.Targets(2379, rig.Localhost4)
		s.host.ServeOn(service...)
		routeVia(s.client, s.host.Node, web.Addrs()...)
		loopbackVia(db.Node, gatewayOf(db))

		s.host.Run("nft", "flush", "ruleset")
		s.wantCutOff(web, 8080)
		wantReach(s.client, web, true)
		db.ReachesAll(service, "host")
		cure()
		s.wantThrough(web, 8080)
		wantReach(s.client, web, false)
		db.Blocked(service...)
	})
}

func TestOtherNftablesTablesAreLeftAlone(t *testing.T) {
	s := newOpenSite(t)
	s.host.Run("nft", "add table inet filter; add chain inet filter forward { type filter hook forward priority 0; policy drop; }")
	before := s.host.Nft("table", "inet", "filter")
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.MustGangway("repair")
	if after := s.host.Nft("table", "inet", "filter"); after != before {
		t.Errorf("the table is now:\n%s", after)
	}
	s.wantCutOff(web, 8080)

	// The recipe in docs/firewall.md.
	s.host.Run("nft", `add rule inet filter forward iifname "gw-*" accept; add rule inet filter forward oifname "gw-*" accept`)
	s.wantThrough(web, 8080)
	routeVia(s.client, s.host.Node, web.Addrs()...)
	s.client.Blocked(web.Port(80)...)
}

// routeVia gives from a route to each of addrs through router.
func routeVia(from, router *rig.Node, addrs ...netip.Addr) {
	for _, addr := range addrs {
		via := router.IPv4
		if addr.Is6() {
			via = router.IPv6
		}
		from.Run("ip", "route", "replace", addr.String(), "via", via.String())
	}
}
