package reference

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

var web = kernel.Key{ContainerID: "web", IfName: "eth0"}

// found returns what is found for a part in a listing, in which MASQ and PORTS stand for web's chains.
func found(part config.Parts, listing string) []Group {
	names := strings.NewReplacer("MASQ", chainName(masqueradePrefix, "mynet", web), "PORTS", chainName(portsPrefix, "mynet", web))
	at := slices.IndexFunc(entries(), func(e entry) bool { return e.part == part })
	return entries()[at].find(nil, iptables.Parse(names.Replace(listing)).Chains)
}

func summary(all []Group) string {
	var lines []string
	for _, g := range all {
		lines = append(lines, fmt.Sprintf("%s/%s %v %v, web's: %t, %d commands", g.Network, g.ContainerID, g.Addr, g.Ports, g.Of("mynet", web), len(g.removal.commands)))
	}
	return strings.Join(lines, "; ")
}

func TestRulesInIptables(t *testing.T) {
	for name, c := range map[string]struct {
		part          config.Parts
		listing, want string
	}{
		"masquerade": {config.PartLink, `-A POSTROUTING -s 10.1.0.2/32 -m comment --comment "name: \"mynet\" id: \"web\"" -j MASQ`,
			"mynet/web 10.1.0.2 [], web's: true, 3 commands"},
		"a comment that was cut short": {config.PartLink, `-A POSTROUTING -s 10.1.0.2/32 -m comment --comment "name: \"myn" -j MASQ`,
			"/ 10.1.0.2 [], web's: true, 3 commands"},
		"another container": {config.PartLink, `-A POSTROUTING -s fd00::3/128 -m comment --comment "name: \"mynet\" id: \"db\"" -j CNI-0123`,
			"mynet/db fd00::3 [], web's: false, 3 commands"},
		"the shared chain and an operator's rule": {config.PartLink, `-A POSTROUTING -m comment --comment "CNI portfwd requiring masquerade" -j CNI-HOST
-A POSTROUTING -s 10.1.0.2/32 -j SNAT --to-source 192.0.2.1`, ""},
		"ports": {config.PartPorts, `-A CNI-HOSTPORT-DNAT -p tcp -m comment --comment "dnat name: \"mynet\" id: \"web\"" -m multiport --dports 8080 -j PORTS
-A CNI-HOSTPORT-DNAT -p udp -m comment --comment "dnat name: \"mynet\" id: \"web\"" -m multiport --dports 53 -j PORTS
-A PORTS -s 10.1.0.0/24 -p tcp -m tcp --dport 8080 -j CNI-MARK
-A PORTS -p tcp -m tcp --dport 8080 -j DNAT --to-destination 10.1.0.2:80
-A PORTS -d 192.0.2.10/32 -p udp -m udp --dport 53 -j DNAT --to-destination 10.1.0.2:53`,
			"mynet/web 10.1.0.2 [8080/tcp 192.0.2.10:53/udp], web's: true, 4 commands"},
		"accepts": {config.PartFirewall, `-A CNI-FORWARD -m comment --comment "CNI firewall plugin admin overrides" -j CNI-ADMIN
-A CNI-FORWARD -d 10.1.0.2/32 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A CNI-FORWARD -s 10.1.0.2/32 -j ACCEPT
-A CNI-FORWARD -s 10.1.0.9/32 -m comment --comment mine -j ACCEPT`,
			"/ 10.1.0.2 [], web's: false, 1 commands; / 10.1.0.2 [], web's: false, 1 commands"},
		"an accept of all but one address": {config.PartFirewall, `-A CNI-FORWARD ! -s 10.1.0.2/32 -j ACCEPT`, "/ invalid IP [], web's: false, 1 commands"},
	} {
		if got := summary(found(c.part, c.listing)); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, c.want)
		}
	}
}

// portRule is "ip daddr 192.0.2.10 udp dport 53 dnat to 10.1.0.2:5353".
func portRule(t testing.TB) (list nlquery.Attrs) {
	t.Helper()
	for _, e := range []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 16, Len: 4}, &expr.Cmp{Register: 1, Data: []byte{192, 0, 2, 10}},
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, &expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_UDP}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, &expr.Cmp{Register: 1, Data: []byte{0, 53}},
		&expr.Immediate{Register: 1, Data: []byte{10, 1, 0, 2}}, &expr.Immediate{Register: 2, Data: []byte{0x14, 0xe9}},
	} {
		raw, err := expr.Marshal(unix.NFPROTO_IPV4, e)
		if err != nil {
			t.Fatal(err)
		}
		list = list.Nest(unix.NFTA_LIST_ELEM, raw)
	}
	return list
}

func TestRulesInNftables(t *testing.T) {
	for want, got := range map[string]Group{
		"/web 10.1.0.2 [192.0.2.10:53/udp], web's: false": describePort(ruleset.Rule{Comment: "web", Exprs: portRule(t)}),
		"mynet/ invalid IP [], web's: true":               describeMasquerade(ruleset.Rule{Comment: masqueradeLabel("mynet", web) + ", net: mynet, if: eth0, id: web"}),
		"/ invalid IP [], web's: true":                    describeSpoofCheck(ruleset.Rule{Comment: "macspoofchk-web-eth0", Jumps: true, Target: "cni-br-iface-web-eth0"}),
		"/ invalid IP [], web's: false":                   describeSpoofCheck(ruleset.Rule{Comment: "macspoofchk-web-eth1", Jumps: true, Target: "cni-br-iface-web-eth1"}),
	} {
		if got := summary([]Group{got}); got != want+", 0 commands" {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

// A rule with no label of the reference's is never taken for an attachment's.
func FuzzNativeRule(f *testing.F) {
	f.Add("frwacceptiif", []byte(portRule(f)))
	f.Fuzz(func(t *testing.T, comment string, exprs []byte) {
		r := ruleset.Rule{Comment: "other " + comment, Exprs: exprs, Jumps: true}
		for _, g := range []Group{describePort(r), describeHairpin(r), describeMasquerade(r), describeSpoofCheck(r)} {
			if g.Of("mynet", web) {
				t.Errorf("%+v is taken for web's", r)
			}
		}
	})
}
