package test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/gangway-cni/gangway/test/rig"
)

// scatteredCIDRs returns a JSON list of count ranges that do not merge, half of
// each family, with addrs at its end.
func scatteredCIDRs(count int, addrs ...netip.Addr) string {
	var list []string
	for i := range (count - len(addrs)) / 2 {
		list = append(list, fmt.Sprintf("10.%d.%d.0/25", i/256, i%256), fmt.Sprintf("2001:db8:f:%x::/65", i))
	}
	for _, addr := range addrs {
		list = append(list, netip.PrefixFrom(addr, addr.BitLen()).String())
	}
	text, _ := json.Marshal(list)
	return string(text)
}

func TestLongListThroughIptables(t *testing.T) {
	t.Parallel()
	for _, f := range []flavour{viaNft, viaLegacy} {
		t.Run(string(f), func(t *testing.T) {
			s := newOpenSite(t)
			f.run(s.host, "-P FORWARD DROP")
			other := s.lan.Client("other")
			// With the policy open, only iptables keeps anyone out.
			listing := func(count int, n *rig.Node) string {
				return mynetWith(ipamDual, `"ingressPolicy": "open", "ingressCIDRs": `+scatteredCIDRs(count, n.Addrs()...))
			}
			web := s.attach("web", listing(10000, s.client))
			routeVia(s.client, s.host.Node, web.Addrs()...)
			routeVia(other, s.host.Node, web.Addrs()...)
			wantOnly := func(admitted, refused *rig.Node) {
				t.Helper()
				admitted.ReachesAll(web.Port(80), "web")
				refused.Blocked(web.Port(80)...)
			}
			wantOnly(s.client, other)
			if rules := s.host.Run(f.programs()[0], "-S", "GANGWAY-FORWARD"); strings.Count(rules, "\n") > 10 {
				t.Errorf("every packet meets %d rules", strings.Count(rules, "\n"))
			}
			s.host.Diagnose().WantNone()

			next := listing(80, other)
			s.attach("next", next)
			wantOnly(other, s.client)
			s.host.Sh(`for p in %s; do $p -F "$($p -S | sed -n 's/^-N \(GANGWAY-LIST\)/\1/p' | head -1)"; done`, strings.Join(f.programs(), " "))
			s.host.Diagnose().Want("fault", "firewall-rules", "list of addresses")
			s.host.MustGangway("repair")
			s.host.Sh("for p in %s; do $p-save >/run/saved; $p-restore </run/saved; done", strings.Join(f.programs(), " "))
			s.host.Diagnose().WantNone()
			wantOnly(other, s.client)

			s.attach("last", mynet)
			wantNoText(t, s.host.Run(f.programs()[0], "-S")+s.host.Run(f.programs()[1], "-S"), "GANGWAY-LIST")
		})
	}
}

func TestNoIptablesInReachWhileForwardDrops(t *testing.T) {
	t.Parallel()
	for _, f := range []flavour{viaNft, viaLegacy} {
		t.Run(string(f), func(t *testing.T) {
			s := newOpenSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			s.wantThrough(web, 8080)
			f.run(s.host, "-F", "-X", "-P FORWARD DROP")
			s.removeFirewallPrograms()
			s.wantCutOff(web, 8080)

			cause := "iptables-" + string(f) + " is not in reach"
			wantText(t, s.host.Gangway("repair").String(), "exit 1", cause, "install it")
			s.host.Diagnose().Want("fault", "firewall-rules", cause)
			_, err := s.host.Container("next").Add(mynet)
			wantCNIError(t, err, cause, `"backend": "none"`)
			if code := rig.Code(err); code != types.ErrPluginNotAvailable {
				t.Errorf("the code is %d", code)
			}
			web.MustDel(mynet)
		})
	}
}

// Some Kubernetes distributions bring an iptables-legacy of their own, and keep it off the PATH.
func TestLegacyTableThatOnlyAnotherProgramCanRead(t *testing.T) {
	s := newOpenSite(t)
	viaLegacy.run(s.host, "-A FORWARD -p sctp -j DROP")
	s.host.Sh("mkdir /run/own; cp $(command -v xtables-legacy-multi) /run/own/iptables")
	s.removeFirewallPrograms()
	s.wantThrough(s.attach("web", mynet, rig.Publish(8080, 80)), 8080)

	s.host.Sh("/run/own/iptables -N CNI-ADMIN; /run/own/iptables -A CNI-ADMIN -j DROP")
	_, err := s.host.Container("next").Add(mynet)
	wantCNIError(t, err, "the admin chain CNI-ADMIN may have rules", "iptables-legacy is not in reach")
}

func TestNftablesHostThatOpensItsOwnForward(t *testing.T) {
	s := newOpenSite(t)
	s.host.Sh(`for ip in ip ip6; do nft "table $ip filter { chain FORWARD {
		type filter hook forward priority 0; policy drop; iifname gw-mynet accept; oifname gw-mynet accept; }; }"; done`)
	s.removeFirewallPrograms()
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.wantThrough(web, 8080)
	web.MustCheck(mynet)
}

func TestOneNetworksAdminChainFailsAlone(t *testing.T) {
	t.Parallel()
	for _, f := range []flavour{viaNft, viaLegacy} {
		t.Run(string(f), func(t *testing.T) {
			s := newOpenSite(t)
			f.run(s.host, "-P FORWARD DROP")
			db := s.attach("db", strings.Replace(othernet, `"ipam"`, `"iptablesAdminChainName": "LOOPS", "ipam"`, 1), rig.Publish(9090, 80))
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			f.run(s.host, "-F GANGWAY-ADMIN", "-F GANGWAY-FORWARD", "-A LOOPS -j GANGWAY-ADMIN", "-A GANGWAY-FORWARD -j DROP")

			wantText(t, s.host.Gangway("repair").String(), "exit 1", "othernet")
			s.wantThrough(web, 8080)
			s.wantCutOff(db, 9090)
			web.MustCheck(mynet)

			f.run(s.host, "-F LOOPS")
			s.host.MustGangway("repair")
			s.wantThrough(db, 9090)
		})
	}
}

// NetBird marks its rules with plain text, where nft puts a type and a length.
func TestRuleWithPlainTextForUserData(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.MustDo(func() error {
		var conn nftables.Conn
		for chain, table := range map[string]*nftables.Table{
			"forward": {Family: nftables.TableFamilyINet, Name: "gangway"}, "FORWARD": {Family: nftables.TableFamilyIPv4, Name: "filter"},
		} {
			conn.InsertRule(&nftables.Rule{Table: table, Chain: &nftables.Chain{Name: chain}, UserData: []byte("frwacceptiif"), Exprs: []expr.Any{
				&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("wt0\x00")}, &expr.Verdict{Kind: expr.VerdictAccept},
			}})
		}
		return conn.Flush()
	})
	s.host.Diagnose().Want("note", "firewall-rules", "GANGWAY-ADMIN is not first")
	s.wantThrough(s.attach("db", mynet, rig.Publish(9090, 80)), 9090)
	s.host.MustGangway("repair")
	web.MustCheck(mynet)
	web.MustDel(mynet)
}
