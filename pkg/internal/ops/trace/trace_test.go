package trace

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// toPort is the first packet of a client to host port 8080, after its DNAT.
func toPort() Packet {
	return Packet{
		Protocol: config.TCP, Src: netip.MustParseAddrPort("192.0.2.11:49152"), Dst: netip.MustParseAddrPort("172.22.0.2:80"),
		In: Link{"eth0", 2}, Out: Link{"gw-mynet", 3}, Published: netip.MustParseAddrPort("192.0.2.10:8080"),
	}
}

// tracerOf takes the lines of iptables -S, with semicolons between them.
func tracerOf(table, lines string) *Tracer {
	id := Table{ruleset.Table{Family: unix.NFPROTO_IPV4, Name: table}, "iptables", true, false}
	return &Tracer{bases: newListing(id, iptables.Parse(strings.ReplaceAll(lines, "; ", "\n"))).bases()}
}

func outcome(verdicts []Verdict) string {
	if len(verdicts) == 0 {
		return "passes"
	}
	v := verdicts[0]
	text := fmt.Sprintf("%s %d", v.Place().Chain, v.Place().Number)
	if v.Unsure {
		text += " unsure"
	}
	if v.Untracks {
		text += " untracks"
	}
	return text
}

func TestIptablesMatches(t *testing.T) {
	for match, want := range map[string]truth{
		"-i eth0": yes, "-i eth": no, "-i eth+": yes, "! -o gw-+": no,
		"-s 192.0.2.0/24 -d 172.22.0.2/32": yes, "-d 192.0.2.10/32": no,
		"-p tcp -m tcp --dport 80": yes, "-p udp": no, "-p 6 -m multiport --dports 22,70:90": yes, "-p tcp -m tcp --dport 8080": no,
		"-m conntrack --ctstate DNAT --ctorigdstport 8080 --ctdir ORIGINAL": yes, "-m state --state RELATED,ESTABLISHED": no,
		"-m addrtype --dst-type LOCAL": no, "-m mark ! --mark 0x4000/0x4000": yes, "-m physdev --physdev-is-bridged": no,
		`-m comment --comment "-i lo"`: yes, "-m set --match-set banned src": unsure, "-m set ! --match-set banned src -i lo": no,
	} {
		if got, _ := compile(Place{}, iptables.Parse("-A C " + match + " -j DROP").Chains["C"][0], false).run(new(toPort())); got != want {
			t.Errorf("%s: got %d, want %d (0 is no, 2 is yes)", match, got, want)
		}
	}
}

func TestWalk(t *testing.T) {
	const unknown = "-m set --match-set s src"
	for rules, want := range map[string]string{
		"":                     "FORWARD 0",
		"-A FORWARD -j ACCEPT": "passes",
		"-A FORWARD -j LOG; -A FORWARD -j REJECT":                                                                                    "FORWARD 2",
		"-A FORWARD -j A; -A A -j DROP":                                                                                              "A 1",
		"-A FORWARD -j A; -A FORWARD -j ACCEPT; -A A -j RETURN; -A A -j DROP":                                                        "passes",
		"-A FORWARD -g A; -A FORWARD -j ACCEPT":                                                                                      "FORWARD 0",
		"-A FORWARD " + unknown + " -j ACCEPT":                                                                                       "FORWARD 0 unsure",
		"-A FORWARD " + unknown + " -j DROP; -A FORWARD -j ACCEPT":                                                                   "FORWARD 1 unsure",
		"-A FORWARD -j A; -A A " + unknown + " -j RETURN; -A A -j DROP":                                                              "FORWARD 0",
		"-A FORWARD -j A; -A A " + unknown + " -j RETURN; -A A -j DROP; -A FORWARD -j ACCEPT":                                        "A 2 unsure",
		"-A FORWARD -j A; -A A -j A":                                                                                                 "FORWARD 0 unsure",
		"-A FORWARD -j MARK --set-xmark 0x4/0x4; -A FORWARD -m mark --mark 0x4/0x4 -j ACCEPT":                                        "passes",
		"-A FORWARD -j CONNMARK --restore-mark; -A FORWARD -m mark --mark 0x4 -j ACCEPT":                                             "FORWARD 0",
		"-A FORWARD -j CONNMARK --set-xmark 0x4/0xf; -A FORWARD -j CONNMARK --restore-mark; -A FORWARD -m mark --mark 0x4 -j ACCEPT": "passes",
		"-A FORWARD " + unknown + " -j MARK --set-xmark 0x4/0x4; -A FORWARD -m mark --mark 0x4 -j ACCEPT":                            "FORWARD 0 unsure",
		"-A FORWARD " + unknown + " -j RETURN; -A FORWARD -j ACCEPT":                                                                 "FORWARD 0 unsure",
		"-A FORWARD -j TARPIT":                "FORWARD 1 unsure",
		"-A FORWARD -j NFQUEUE --queue-num 1": "FORWARD 1 unsure",
	} {
		if got := outcome(tracerOf("filter", "-P FORWARD DROP; -N A; "+rules).Drops(Forward, new(toPort()))); got != want {
			t.Errorf("%s: got %q, want %q", rules, got, want)
		}
	}
}

func TestEarlyChainsSeeThePacketBeforeItsDNAT(t *testing.T) {
	for rule, want := range map[string]string{
		"--dport 8080 -j DROP": "PREROUTING 1", "--dport 80 -j DROP": "passes", "--dport 8080 -j CT --notrack": "PREROUTING 1 untracks",
	} {
		if got := outcome(tracerOf("raw", "-P PREROUTING ACCEPT; -A PREROUTING -p tcp "+rule).Drops(Prerouting, new(toPort()))); got != want {
			t.Errorf("%s: got %q, want %q", rule, got, want)
		}
	}
}

func TestDNATUpToAPriority(t *testing.T) {
	tracer := tracerOf("nat", "-P PREROUTING ACCEPT; -A PREROUTING -p tcp --dport 80 -j DNAT --to-destination 10.0.0.1:81")
	if v := tracer.DNAT(Prerouting, toPort(), -99); v == nil || v.To != "10.0.0.1:81" {
		t.Errorf("got %+v", v)
	}
	if v := tracer.DNAT(Prerouting, toPort(), -101); v != nil {
		t.Errorf("a later chain redirects: %+v", v)
	}
}

func encode(t testing.TB, exprs ...expr.Any) (list nlquery.Attrs) {
	t.Helper()
	for _, e := range exprs {
		raw, err := expr.Marshal(unix.NFPROTO_IPV4, e)
		if err != nil {
			t.Fatal(err)
		}
		list = list.Nest(unix.NFTA_LIST_ELEM, raw)
	}
	return list
}

// runNative runs a rule in a table whose sets cannot be read.
func runNative(t testing.TB, exprs nlquery.Attrs) (truth, action) {
	t.Helper()
	// A routing socket refuses every question about nftables.
	refusing, err := nlquery.Dial(unix.NETLINK_ROUTE)
	if err != nil {
		t.Fatal(err)
	}
	defer refusing.Close()
	return newNative(&Tracer{}, ruleset.Reader{Conn: refusing}, ruleset.Table{Family: unix.NFPROTO_IPV4}).run(exprs, new(toPort()))
}

func equals(data ...byte) *expr.Cmp { return &expr.Cmp{Register: 1, Data: data} }

var (
	loadDport  = &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}
	loadSource = &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 12, Len: 4}

	nativeMatches = map[string]struct {
		exprs []expr.Any
		want  truth
	}{
		"iifname eth*":      {[]expr.Any{&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, equals('e', 't', 'h')}, yes},
		"oifname eth*":      {[]expr.Any{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, equals('e', 't', 'h')}, no},
		"th dport 80":       {[]expr.Any{loadDport, equals(0, 80)}, yes},
		"th dport 81-90":    {[]expr.Any{loadDport, &expr.Range{Register: 1, FromData: []byte{0, 81}, ToData: []byte{0, 90}}}, no},
		"ip saddr 192/8":    {[]expr.Any{loadSource, &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: []byte{255, 0, 0, 0}, Xor: make([]byte, 4)}, equals(192, 0, 0, 0)}, yes},
		"ct state new":      {[]expr.Any{&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, equals(word(expr.CtStateBitNEW)...)}, yes},
		"meta skuid 0":      {[]expr.Any{&expr.Meta{Key: expr.MetaKeySKUID, Register: 1}, equals(word(0)...)}, unsure},
		"ip saddr @unknown": {[]expr.Any{loadSource, &expr.Lookup{SourceRegister: 1, SetName: "unknown"}}, unsure},
		"xt conntrack":      {[]expr.Any{&expr.Match{Name: "conntrack", Rev: 3, Info: &xt.Unknown{1, 2, 3}}}, unsure},
	}
)

func TestNativeMatches(t *testing.T) {
	for name, c := range nativeMatches {
		got, act := runNative(t, encode(t, append(c.exprs, &expr.Verdict{Kind: expr.VerdictDrop})...))
		if got != c.want || got != no && act.verb != drop {
			t.Errorf("%s: got %d and %+v, want %d", name, got, act, c.want)
		}
	}
}

// Whatever expressions come first, a rule that ends in a verdict has one unless it is missed.
func FuzzNativeRule(f *testing.F) {
	for _, c := range nativeMatches {
		f.Add([]byte(encode(f, c.exprs...)))
	}
	// Numbers that are negative, or overflow, as an int.
	huge := []byte{255, 255, 255, 255, 255, 255, 255, 255}
	for _, name := range []string{"payload", "bitwise", "byteorder", "cmp", "meta", "lookup", "nat"} {
		for kind := range uint16(6) {
			data := nlquery.Attrs{}.Put(kind, huge...).Put(1, 1).Put(2, 1).Put(3, 2).Put(4, 2)
			f.Add([]byte(nlquery.Attrs{}.Nest(unix.NFTA_LIST_ELEM, nlquery.Attrs{}.PutText(unix.NFTA_EXPR_NAME, name).Nest(unix.NFTA_EXPR_DATA, data))))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var exprs nlquery.Attrs
		for _, e := range nlquery.Attrs(data).All() {
			exprs = exprs.Nest(unix.NFTA_LIST_ELEM, e)
		}
		if matched, act := runNative(t, append(exprs, encode(t, &expr.Verdict{Kind: expr.VerdictDrop})...)); matched != no && act.verb == carryOn {
			t.Errorf("%x swallows the verdict", data)
		}
	})
}
