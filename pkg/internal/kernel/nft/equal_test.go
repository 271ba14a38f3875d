package nft

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

func TestEqualSeesEditsAndNotRewordings(t *testing.T) {
	tcp, subnet := Protocol(unix.IPPROTO_TCP), netip.MustParsePrefix("10.1.0.0/16")
	cases := []struct {
		rule Rule
		// The first is the same rule, and each of the others an edit.
		written []string
	}{
		{NewRule("", From(Is, "br0"), IP4.Only(), IP4.Saddr(Is, subnet), Drop()), []string{
			`ip saddr 10.1.0.0/16 iifname br0 drop`,
			`iifname br0 ip saddr 10.1.0.0/16 accept`, `iifname br0 ip saddr 10.1.0.0/16`, `iifname br0 ip saddr 10.2.0.0/16 drop`,
			`iifname br0 ip saddr 10.1.0.0/17 drop`, `iifname br0 ip daddr 10.1.0.0/16 drop`, `iifname br0 ip saddr != 10.1.0.0/16 drop`,
			`iifname br1 ip saddr 10.1.0.0/16 drop`, `iifname "br0*" ip saddr 10.1.0.0/16 drop`, `oifname br0 ip saddr 10.1.0.0/16 drop`,
			`ip saddr 10.1.0.0/16 drop`, `iifname br0 ip saddr 10.1.0.0/16 meta l4proto udp drop`,
			`iifname br0 ip saddr 10.1.0.0/16 limit rate 1/hour drop`, `iifname br0 ip saddr 10.1.0.0/16 meta mark set 1 drop`,
		}},
		{NewRule("", IP4.Only(), IP4.Daddr(IsNot, subnet), Jump("inner")), []string{
			`ip daddr != 10.1.0.0/16 jump inner`, `ip daddr != 10.1.0.0/24 jump inner`, `ip daddr != 10.1.0.0/16 goto inner`, `ip daddr != 10.1.0.0/16 jump other`,
		}},
		{NewRule("", tcp, Sport.Compare(Is, Port(1)...), Dport.Compare(Is, Port(2)...), Accept()), []string{
			`tcp sport 1 tcp dport 2 accept`, `tcp sport 2 tcp dport 1 accept`, `udp sport 1 udp dport 2 accept`, `meta nfproto ipv4 tcp sport 1 tcp dport 2 accept`,
		}},
		{NewRule("", tcp, Dport.Between(Port(80), Port(90)), Counter(), Accept()), []string{
			`tcp dport 80-90 counter packets 5 bytes 5 accept`,
			`tcp dport 80-91 counter accept`, `tcp dport != 80-90 counter accept`, `counter tcp dport 80-90 accept`, `tcp dport 80-90 accept`,
		}},
		{NewRule("", IP4.Only(), tcp, In("pairs", IP4.Dst(), Dport), Accept()), []string{
			`ip daddr . tcp dport @pairs accept`, `ip saddr . tcp dport @pairs accept`, `ip daddr . tcp dport != @pairs accept`,
		}},
		{NewRule("", tcp, In("live", Dport), Drop()), []string{`tcp dport @live drop`, `tcp dport @spare drop`, `tcp dport { 1, 2 } drop`}},
		{NewRule("", IP4.Only(), Vmap("by_address", IP4.Dst())), []string{`ip daddr vmap @by_address`, `ip daddr @by_address`}},
		{NewRule("", Known(), Accept()), []string{`ct state established,related accept`, `ct state established,related,new accept`}},
		{NewRule("", IP6.Only(), MarkWithHash(IP6.Src(), 1)), []string{
			`meta mark set jhash ip6 saddr mod 4294967295 seed 1`, `meta mark set jhash ip6 saddr mod 4294967295 seed 2`, `meta mark set jhash ip6 daddr mod 4294967295 seed 1`,
		}},
		{NewRule("", IP4.Only(), SNAT(subnet.Addr())), []string{
			`meta nfproto ipv4 snat ip to 10.1.0.0`, `meta nfproto ipv4 snat ip to 10.1.0.1`, `meta nfproto ipv4 dnat ip to 10.1.0.0`,
			`meta nfproto ipv4 snat ip to 10.1.0.0-10.1.0.9`, `meta nfproto ipv4 snat ip to 10.1.0.0 random`,
		}},
		{NewRule("", Payload(expr.PayloadBaseLLHeader, 12, 2).Compare(Is, Port(unix.ETH_P_8021Q)...), Drop()), []string{`@ll,96,16 0x8100 drop`, `meta protocol 0x8100 drop`}},
	}
	k := newKernel(t, testTable(nil))
	k.Run("nft", "add chain inet test other; add chain inet test written; add set inet test spare { type inet_service; }")
	for _, c := range cases {
		for _, word := range slices.Concat(c.rule.Words, SetCtLabel(9), CtLabel(9), NotIn("set", Mark), Goto(strings.Repeat("c", 200))) {
			if want, _ := expr.Marshal(unix.NFPROTO_INET, word); !bytes.Equal(encode(nil, word), want) {
				t.Errorf("%+v is not encoded as the library does", word)
			}
		}
		k.Run("nft", "flush chain inet test written; add rule inet test written "+strings.Join(c.written, "; add rule inet test written "))
		rules, err := k.conn.reader.Rules(testID, "written")
		if err != nil || len(rules) != len(c.written) {
			t.Fatalf("read %d rules of %q: %v", len(rules), c.written, err)
		}
		for i, have := range rules {
			if got := c.rule.Equal(have); got != (i == 0) {
				t.Errorf("%q equals %q: %v", c.written[0], c.written[i], got)
			}
		}
	}
}
