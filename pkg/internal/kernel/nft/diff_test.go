package nft

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

var (
	testID    = ruleset.Table{Family: unix.NFPROTO_INET, Name: "test"}
	livePorts = Set{Name: "live", Key: Type{nftables.TypeInetService}}
	livePort  = Element{Key: string(Port(8080)), Comment: "owner"}
)

// testTable has every kind of set, and the given prefixes.
func testTable(prefixes []netip.Prefix) Table {
	addr := []byte{192, 0, 2, 1}
	return Table{ID: testID, Sets: []Set{
		livePorts, IP4.PrefixSet("from4", prefixes), IP6.PrefixSet("from6", prefixes),
		{Name: "by_address", Key: Type{nftables.TypeIPAddr}, Data: Type{nftables.TypeVerdict}, Declared: true, Elements: []Element{
			{Key: string(addr), Verdict: expr.Verdict{Kind: expr.VerdictJump, Chain: "inner"}},
			{Key: "\xc0\x00\x02\x02", Verdict: expr.Verdict{Kind: expr.VerdictDrop}},
		}},
		{Name: "pairs", Key: Type{nftables.TypeIPAddr, nftables.TypeInetService}, Interval: true, Declared: true, Elements: []Element{
			{Key: Concat(addr, Port(80)), End: Concat(addr, Port(90))},
			{Key: Concat(addr, Port(99)), End: Concat(addr, Port(99))},
		}},
	}, Chains: []Chain{
		{Name: "forward", Type: "filter", Hook: unix.NF_INET_FORWARD, Priority: -10, Rules: []Rule{
			NewRule("dispatch", IP4.Only(), Vmap("by_address", IP4.Dst())),
			NewRule(`a "quoted" name`, IP6.Only(), NotIn("from6", IP6.Src()), Jump("inner")),
		}},
		{Name: "inner", Rules: []Rule{
			NewRule("sources", IP4.Only(), In("from4", IP4.Src()), Accept()),
			NewRule("pairs", IP4.Only(), Protocol(unix.IPPROTO_TCP), In("pairs", IP4.Dst(), Dport), Accept()),
			NewRule("ports", Protocol(unix.IPPROTO_TCP), In("live", Dport), Drop()),
		}},
	}}
}

// kernel is a Conn in a throwaway host.
type kernel struct {
	*rig.Host
	t    testing.TB
	conn *Conn
}

func newKernel(t testing.TB, table Table) kernel {
	k := kernel{Host: rig.NewHost(t, "host"), t: t}
	k.MustDo(func() error {
		reader, err := ruleset.Open()
		if err != nil {
			return err
		}
		k.conn = New(reader)
		t.Cleanup(reader.Close)
		t.Cleanup(k.conn.Close)
		return errors.Join(k.conn.Apply(table), k.replace(nil, livePart))
	})
	return k
}

var livePart = []Table{{ID: testID, Sets: []Set{{Name: livePorts.Name, Elements: []Element{livePort}}}}}

func (k kernel) replace(before, after []Table) error {
	d, err := k.conn.DiffPart(before, after)
	if err != nil {
		return err
	}
	return d.Mend()
}

func (k kernel) faults(table Table) []drift.Fault {
	k.t.Helper()
	d, err := k.conn.Diff(table)
	if err != nil {
		k.t.Fatal(err)
	}
	return d.Faults
}

func (k kernel) wantNoFaults(table Table) {
	k.t.Helper()
	for _, f := range k.faults(table) {
		k.t.Errorf("unwanted fault: %s", f.Text)
	}
}

func parsePrefixes(text string) []netip.Prefix {
	var prefixes []netip.Prefix
	for field := range strings.FieldsSeq(text) {
		prefixes = append(prefixes, netip.MustParsePrefix(field))
	}
	return prefixes
}

func TestMendKeepsLiveElements(t *testing.T) {
	table := testTable(parsePrefixes("10.0.0.0/8 10.1.0.0/16 192.0.2.7/32 240.0.0.0/4 ::/1"))
	for _, c := range []struct{ damage, said string }{
		{"delete chain inet test forward", "lacks the chain forward"},
		{"flush chain inet test inner; delete set inet test from4", "lacks the set from4"},
		{"flush chain inet test inner; delete set inet test from4; add set inet test from4 { type ipv6_addr; }; add rule inet test inner ip6 saddr @from4", "wrong type"},
		{"add chain inet test forward { policy drop; }", "wrong hook or policy"},
		{"add chain inet test extra { type filter hook forward priority 0; policy drop; }; add rule inet test extra jump inner", "has the chain extra"},
		{"add chain inet test a; add chain inet test b; add rule inet test b jump a; add rule inet test inner ip saddr vmap { 1.1.1.1 : jump b }", "has the chain a"},
		{"add rule inet test inner jump { drop; }", "did not write"},
		{"add set inet test extra { type mark; }", "has the set extra"},
		{"insert rule inet test forward accept", "did not write"},
		{"delete element inet test from4 { 192.0.2.7 }", "1 missing, 0 extra"},
		{"add element inet test from6 { fd00::/8 }", "0 missing, 1 extra"},
		{"flush set inet test pairs", "2 missing"},
		{"flush map inet test by_address; add element inet test by_address { 192.0.2.1 : accept }", "2 missing, 1 extra"},
		{"add table inet test { flags dormant; }", "dormant"},
		{"delete chain inet test forward\x00add table inet test { flags dormant; }", "dormant"},
	} {
		t.Run(c.said, func(t *testing.T) {
			t.Parallel()
			k := newKernel(t, table)
			for command := range strings.SplitSeq(c.damage, "\x00") {
				k.Run("nft", command)
			}
			faults := k.faults(table)
			if !slices.ContainsFunc(faults, func(f drift.Fault) bool { return strings.Contains(f.Text, c.said) }) {
				t.Fatalf("no fault says %q: %+v", c.said, faults)
			}
			k.MustDo(faults[0].Mend)
			k.wantNoFaults(table)
			if live, err := k.conn.Elements(testID, livePorts); err != nil || !slices.Equal(live, []Element{livePort}) {
				t.Errorf("the live set holds %v, %v", live, err)
			}
		})
	}
}

func TestAnotherProgramsAcceptMovesBehind(t *testing.T) {
	table := testTable(nil)
	k := newKernel(t, table)
	k.Run("nft", "insert rule inet test forward iifname wt0 accept")
	if len(k.faults(table)) != 1 {
		t.Fatal("an accept ahead of the rules is no fault")
	}
	k.MustDo(func() error { return k.conn.Apply(table) })
	k.wantNoFaults(table)
	listing := k.Run("nft", "list chain inet test forward")
	if strings.Index(listing, "wt0") < strings.Index(listing, "jump inner") {
		t.Errorf("the accept is gone, or still ahead:\n%s", listing)
	}
}

func TestSparedRulesKeepTheirPlace(t *testing.T) {
	table := func(spared Spared, first, second []Rule) Table {
		rules := slices.Concat([]Rule{NewRule("head", Known(), Accept())}, first, []Rule{NewRule("middle", CtDNAT(), Accept())}, second)
		return Table{ID: testID, Spared: spared, Sets: []Set{livePorts}, Chains: []Chain{{Name: "c", Rules: rules}}}
	}
	of := func(network, purpose string) []Rule {
		return []Rule{NewRule(purpose, From(Is, network), Drop()).For(network)}
	}
	k := newKernel(t, table(Spared{}, of("lost", "early"), of("lost", "late")))
	k.Sh("nft list ruleset | sed 's/dnat accept/dnat drop/' >/run/saved; nft flush ruleset; nft -f /run/saved")

	after := table(Spared{Networks: []string{"lost"}}, nil, of("new", "late"))
	k.MustDo(func() error { return k.conn.Apply(after) })
	k.wantNoFaults(after)
	k.wantNoFaults(table(Spared{}, of("lost", "early"), slices.Concat(of("lost", "late"), of("new", "late"))))
}

func TestAPartLeavesAnotherOwnersElement(t *testing.T) {
	k := newKernel(t, testTable(nil))
	rival := []Table{{ID: testID, Sets: []Set{{Name: livePorts.Name, Elements: []Element{{Key: livePort.Key, Comment: "rival"}}}}}}
	for _, parts := range [][2][]Table{{rival, nil}, {nil, rival}} {
		if err := k.Do(func() error { return k.replace(parts[0], parts[1]) }); !errors.Is(err, ErrChanged) {
			t.Errorf("got %v, want ErrChanged", err)
		}
	}
	k.MustDo(func() error { return k.replace(livePart, rival) })
}

func TestAWriteThatMeetsAFlushSaysSo(t *testing.T) {
	k := newKernel(t, testTable(nil))
	faults := k.faults(testTable(parsePrefixes("10.0.0.0/8")))
	k.Run("nft", "flush ruleset")
	for name, write := range map[string]func() error{
		"mend": faults[0].Mend,
		"edit": func() error { return k.replace(nil, livePart) },
	} {
		if err := k.Do(write); !errors.Is(err, ErrChanged) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%s: got %q, want ErrChanged in one line", name, err)
		}
	}
}

func TestAWriteThatCannotWorkIsNotRetried(t *testing.T) {
	table := testTable(nil)
	k := newKernel(t, table)
	table.Chains[1].Rules = []Rule{NewRule("nowhere", Jump("absent"))}
	if err := k.Do(func() error { return k.conn.Apply(table) }); err == nil || errors.Is(err, ErrChanged) {
		t.Errorf("got %v, want a plain error", err)
	}
}

// manyPrefixes returns prefixes of both families that do not touch.
func manyPrefixes(count int) []netip.Prefix {
	var prefixes []netip.Prefix
	for i := range count / 2 {
		prefixes = append(prefixes,
			netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i)}), 25),
			netip.PrefixFrom(netip.AddrFrom16([16]byte{0xfd, byte(i >> 8), byte(i)}), 48))
	}
	return prefixes
}

func TestLongListsSurviveAReload(t *testing.T) {
	table := testTable(manyPrefixes(10000))
	k := newKernel(t, table)
	k.wantNoFaults(table)
	k.Sh("nft list ruleset >/run/saved && nft flush ruleset && nft -f /run/saved")
	k.wantNoFaults(table)
}

func BenchmarkVerify10000Prefixes(b *testing.B) {
	table := testTable(manyPrefixes(10000))
	k := newKernel(b, table)
	for b.Loop() {
		k.wantNoFaults(table)
	}
}
