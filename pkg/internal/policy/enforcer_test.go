package policy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

// These tests cover what the files cannot say. Those of package test cover the rest.

var network = rig.Conflist("net", `"bridge": "br0", "ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`)

// enforced is an Enforcer in a throwaway host.
type enforced struct {
	*Enforcer
	t    *testing.T
	host *rig.Host
}

func enforce(t *testing.T, host *rig.Host) enforced {
	t.Parallel()
	e := enforced{t: t, host: host}
	host.MustDo(func() error {
		reader, err := ruleset.Open()
		if err != nil {
			return err
		}
		conn := nft.New(reader)
		t.Cleanup(reader.Close)
		t.Cleanup(conn.Close)
		e.Enforcer = NewEnforcer("test", conn)
		return nil
	})
	return e
}

func (e enforced) sync(rs Ruleset) {
	e.t.Helper()
	e.host.MustDo(func() error { return e.Sync(rs) })
}

// update is Update and Trust in one, which a checksum can follow.
func (e enforced) update(rs Ruleset, before, after []Workload) error {
	e.t.Helper()
	sum := e.checksum()
	err := e.host.Do(func() error {
		d, err := e.diffWorkloads(Compile(rs.Policies), before, after, nil)
		if err != nil {
			return err
		}
		return d.Mend()
	})
	if want, got := sum+e.conn.Written(e.IDs()...), e.checksum(); got != want {
		e.t.Errorf("the checksum is %x, and what was written makes it %x", got, want)
	}
	return err
}

func (e enforced) checksum() uint64 {
	e.t.Helper()
	sum, err := e.conn.Checksum(e.IDs()...)
	if err != nil {
		e.t.Fatal(err)
	}
	return sum
}

func (e enforced) wantInStep(rs Ruleset) {
	e.t.Helper()
	d, err := e.conn.Diff(e.Describe(rs)...)
	if err != nil || len(d.Faults) > 0 {
		e.t.Fatalf("the kernel differs: %v %+v", err, d.Faults)
	}
}

func (e enforced) attach(name string, policies ...string) (*rig.Container, Workload) {
	c := e.host.Container(name)
	c.Serve(80, 81)
	c.MustAdd(network)
	e.host.Run("ip", "link", "set", "br0", "type", "bridge", "nf_call_iptables", "1", "nf_call_ip6tables", "1")
	return c, Workload{Name: name, Addrs: c.Addrs(), Policies: policies, Bridge: "br0", Veth: kernel.Key{ContainerID: name, IfName: "eth0"}.Name()}
}

func limiting(name string, d Direction, rules ...Rule) Policy {
	p := Policy{Name: name}
	p.Limits[d], p.Rules[d] = true, rules
	return p
}

func TestNamedPortsAndRemotePeers(t *testing.T) {
	lan := rig.NewLAN(t)
	e := enforce(t, lan.Host("host"))
	remote := lan.Client("remote")
	remote.Serve(80, 81)
	client, from := e.attach("client", "out")
	a, toA := e.attach("a")
	b, toB := e.attach("b")
	e.host.Serve(80)
	toA.Groups, toA.Ports = []string{"app=web"}, []Port{{Protocol: TCP, Name: "http", First: 80}}
	toB.Groups, toB.Ports = []string{"app=web"}, []Port{{Protocol: TCP, Name: "http", First: 81}}
	toRemote := Workload{Name: "remote", Remote: true, Addrs: remote.Addrs(), Groups: toA.Groups, Ports: toA.Ports}
	rs := Ruleset{Workloads: []Workload{from, toA, toB}, Policies: []Policy{limiting("out", Egress,
		Rule{Peers: []Peer{{Group: "app=web"}}, Ports: []Port{{Protocol: TCP, Name: "http"}}},
		Rule{Peers: []Peer{{Kind: Host, CIDR: rig.LAN4}}, Ports: []Port{{Protocol: UDP}}},
	)}}
	e.sync(rs)
	for i := range 2 {
		client.Reaches(rig.TCP(a.Addrs()[i], 80), "a")
		client.Reaches(rig.TCP(b.Addrs()[i], 81), "b")
	}
	client.Reaches(rig.UDP(e.host.IPv4, 80), "host")
	client.Blocked(slices.Concat(a.Port(81), b.Port(80), remote.Port(80),
		[]rig.Target{rig.UDP(a.IPv4, 80), rig.TCP(e.host.IPv4, 80), rig.UDP(e.host.IPv6, 80), rig.UDP(netip.MustParseAddr("172.22.0.1"), 80)})...)
	if drops, err := e.Drops("client"); err != nil || drops[Egress] < 16 || drops[Ingress] != 0 {
		t.Errorf("16 probes were refused, and the counts are %v (%v)", drops, err)
	}

	if err := e.update(rs, nil, []Workload{toRemote}); err != nil {
		t.Fatal(err)
	}
	client.Reaches(rig.TCP(remote.IPv4, 80), "remote")
	client.Reaches(rig.TCP(remote.IPv6, 80), "remote")
	client.Blocked(remote.Port(81)...)
}

func TestAPeerThatLosesItsGroupLosesItsConnections(t *testing.T) {
	lan := rig.NewLAN(t)
	e := enforce(t, lan.Host("host"))
	client, from := e.attach("client", "out")
	rs := Ruleset{Workloads: []Workload{from}, Policies: []Policy{limiting("out", Egress, Rule{Peers: []Peer{{Group: "db"}}})}}
	var servers []*rig.Node
	for _, name := range []string{"loser", "keeper"} {
		server := lan.Client(name)
		server.Serve(80)
		servers = append(servers, server)
		rs.Workloads = append(rs.Workloads, Workload{Name: name, Remote: true, Addrs: server.Addrs(), Groups: []string{"db"}})
	}
	e.sync(rs)
	conns := map[*rig.Node][]*rig.Conn{}
	for _, server := range servers {
		for _, target := range server.Port(80) {
			conn := client.Dial(target)
			if _, err := conn.Ask(10 * time.Second); err != nil {
				t.Fatal(err)
			}
			conns[server] = append(conns[server], conn)
		}
	}

	loser := rs.Workloads[1]
	rs.Workloads = slices.Delete(rs.Workloads, 1, 2)
	e.host.MustDo(func() error { return e.Update(Compile(rs.Policies), []Workload{loser}, nil) })
	wantCut := func(when string) {
		for i, lost := range conns[servers[0]] {
			if _, err := lost.Ask(200 * time.Millisecond); err == nil {
				t.Errorf("%s, the connection to %v goes on", when, lost.RemoteAddr())
			}
			if _, err := conns[servers[1]][i].Ask(10 * time.Second); err != nil {
				t.Errorf("%s, an allowed connection is cut: %v", when, err)
			}
		}
	}
	// A gain must leave the chains empty, since the lost connections still have their label.
	gainer := Workload{Name: "gainer", Remote: true, Addrs: []netip.Addr{netip.MustParseAddr("10.9.9.9")}}
	gained := gainer
	gained.Groups = []string{"db"}
	rs.Workloads = append(rs.Workloads, gained)
	e.host.MustDo(func() error { return e.Update(Compile(rs.Policies), []Workload{gainer}, []Workload{gained}) })
	wantCut("before Trust")
	e.host.MustDo(e.Trust)
	e.wantInStep(rs)
	wantCut("after Trust")
}

// Another plugin's pod has no veth that would be closed once it is unknown.
func TestAWorkloadWithNoVethLosesItsConnectionsWhenItGoes(t *testing.T) {
	e := enforce(t, rig.NewLAN(t).Host("host"))
	server, limited := e.attach("server", "in")
	client, foreign := e.attach("client")
	foreign.Groups, foreign.Bridge, foreign.Veth = []string{"web"}, "", ""
	rs := Ruleset{Workloads: []Workload{limited, foreign}, Policies: []Policy{limiting("in", Ingress, Rule{Peers: []Peer{{Group: "web"}}})}}
	e.sync(rs)
	conn := client.Dial(rig.TCP(server.IPv4, 80))
	if _, err := conn.Ask(10 * time.Second); err != nil {
		t.Fatal(err)
	}
	e.host.MustDo(func() error { return e.Update(Compile(rs.Policies), []Workload{foreign}, nil) })
	if _, err := conn.Ask(200 * time.Millisecond); err == nil {
		t.Error("the connection goes on")
	}
}

func TestUnknownVethIsClosed(t *testing.T) {
	lan := rig.NewLAN(t)
	e := enforce(t, lan.Host("host"))
	lan.Internet.Serve(80)
	old, known := e.attach("old")
	rs := Ruleset{Workloads: []Workload{known}, CloseUnknown: true}
	e.sync(rs)
	fresh, unknown := e.attach("fresh")
	old.ReachesAll(lan.Internet.Port(80), "internet")
	fresh.Blocked(slices.Concat(old.Port(80), lan.Internet.Port(80))...)
	old.Blocked(fresh.Port(80)...)

	if err := e.update(rs, nil, []Workload{unknown}); err != nil {
		t.Fatal(err)
	}
	fresh.ReachesAll(lan.Internet.Port(80), "internet")
	old.ReachesAll(fresh.Port(80), "fresh")
}

// everything has each kind of peer and port, and names that nft could not list.
func everything() []Policy {
	ports := []Port{{Protocol: SCTP, First: 9, Last: 99}, {Protocol: UDP}, {Protocol: TCP, Name: "http"}, {Protocol: TCP, First: 1, Last: 1}}
	peers := []Peer{
		{Group: `g "0"`}, {Group: "g\n1"}, {Kind: SameNamespace}, {Kind: Outside}, {Kind: Host}, {Kind: Host, CIDR: rig.LAN6},
		{Kind: Block, CIDR: netip.MustParsePrefix("0.0.0.0/0"), Except: []netip.Prefix{rig.LAN4}},
		{Kind: Block, CIDR: netip.MustParsePrefix("::/0")},
	}
	rules := []Rule{{Peers: peers, Ports: ports}, {Peers: peers[2:3], Ports: ports[:1]}, {Ports: ports[1:2]}, {Peers: peers[:1]}}
	return []Policy{limiting(`in "é" $x`, Ingress, rules...), limiting("out", Egress, rules...), limiting("shut", Ingress)}
}

func randomWorkload(r *rand.Rand, i byte) Workload {
	some := func(all ...string) []string {
		return slices.DeleteFunc(all, func(string) bool { return r.IntN(2) == 0 })
	}
	addrs := []netip.Addr{netip.AddrFrom4([4]byte{10, 0, byte(r.IntN(2)), i}), netip.AddrFrom16([16]byte{0xfd, 15: i})}
	return Workload{
		Name: fmt.Sprint("ns/pod-", i), Veth: fmt.Sprint("vethg", i), Bridge: "br0", Addrs: addrs[r.IntN(2):],
		Namespace: []string{"", "a", "b-c"}[r.IntN(3)], Groups: some(`g "0"`, "g\n1", "unused"), Policies: some(`in "é" $x`, "out", "shut"),
		Ports: []Port{{Protocol: TCP, Name: "http", First: uint16(80 + r.IntN(2))}}, Remote: r.IntN(4) == 0, DHCP: r.IntN(4) == 0,
	}
}

func TestUpdateAgreesWithSync(t *testing.T) {
	e := enforce(t, rig.NewHost(t, "host"))
	rs := Ruleset{Policies: everything(), CloseUnknown: true}
	e.sync(rs)
	r := rand.New(rand.NewPCG(1, 1))
	var slots [5][]Workload
	for range 150 {
		i := r.IntN(len(slots))
		var after []Workload
		if r.IntN(3) > 0 {
			after = []Workload{randomWorkload(r, byte(i))}
		}
		for range 2 { // it is safe to repeat
			if err := e.update(rs, slots[i], after); err != nil {
				t.Fatalf("from %+v to %+v: %v", slots[i], after, err)
			}
		}
		slots[i] = after
		rs.Workloads = slices.Concat(slots[:]...)
		e.wantInStep(rs)
	}
	e.sync(Ruleset{})
	if left := e.host.Nft("ruleset"); left != "" {
		t.Errorf("an empty ruleset left:\n%s", left)
	}
}

func TestUpdateRefusesAnotherWorkloadsAddress(t *testing.T) {
	e := enforce(t, rig.NewHost(t, "host"))
	old := Workload{Name: "old", Addrs: []netip.Addr{rig.LAN4.Addr()}, Groups: []string{"g\n1"}}
	rs := Ruleset{Policies: everything(), Workloads: []Workload{old}}
	e.sync(rs)
	rs.Workloads = []Workload{{Name: "new", Addrs: old.Addrs}}
	if err := e.update(rs, nil, rs.Workloads); !errors.Is(err, nft.ErrChanged) {
		t.Errorf("got %v, want ErrChanged", err)
	}
	if err := e.update(rs, []Workload{old}, rs.Workloads); err != nil {
		t.Fatal(err)
	}
	if err := e.update(rs, []Workload{old}, nil); !errors.Is(err, nft.ErrChanged) {
		t.Errorf("a late removal got %v, want ErrChanged", err)
	}
	e.wantInStep(rs)
}

func TestChecksumShowsEveryEdit(t *testing.T) {
	e := enforce(t, rig.NewLAN(t).Host("host"))
	block := Peer{Kind: Block, CIDR: netip.MustParsePrefix("192.0.2.0/25")}
	rs := Ruleset{
		Policies:  []Policy{limiting("in", Ingress, Rule{Peers: []Peer{block}})},
		Workloads: []Workload{{Name: "web", Addrs: []netip.Addr{netip.MustParseAddr("172.22.0.2")}, Policies: []string{"in"}, Veth: "veth0"}},
	}
	const web = "inet test ingress_of_web"
	for _, edit := range []string{
		`nft replace rule ` + web + ` handle $(nft -a list chain ` + web + ` | awk '/drop/ {print $NF}') counter accept`,
		`nft flush chain ` + web + `; nft add rule ` + web + ` accept`,
		`nft flush map inet test ingress4`,
		`set=$(nft list sets inet | awk '/set cidr4/ {print $2}'); nft flush set inet test $set; nft add element inet test $set { 192.0.2.0/24 }`,
		`nft add element bridge test veths { veth1 }`,
		`nft add chain inet test forward_ingress { policy drop\; }`,
		`nft add table inet test { flags dormant\; }`,
		`nft delete table bridge test`,
	} {
		e.sync(rs)
		before := e.checksum()
		e.host.Sh("nft add table inet other; nft delete table inet other")
		if e.checksum() != before {
			t.Fatal("another table changes the checksum")
		}
		if e.host.Sh("%s", edit); e.checksum() == before {
			t.Errorf("the checksum hides: %s", edit)
		}
	}
}

func TestListingLoads(t *testing.T) {
	e := enforce(t, rig.NewHost(t, "host"))
	rs := Ruleset{Policies: everything(), CloseUnknown: true, Unfiltered: []string{"vethg1"}}
	r := rand.New(rand.NewPCG(1, 1))
	for i := range byte(12) {
		rs.Workloads = append(rs.Workloads, randomWorkload(r, i))
	}
	e.sync(rs)
	listing := e.host.Run("nft", "list", "ruleset")
	e.host.WriteFile("/run/saved.nft", "flush ruleset\n"+listing)
	e.host.Run("nft", "-f", "/run/saved.nft")
	e.wantInStep(rs)
}

func TestPeerAddrs(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	prefix := func() netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(r.IntN(256))}), 24+r.IntN(9)).Masked()
	}
	for range 500 {
		whole, holes := prefix(), []netip.Prefix{prefix(), prefix(), prefix(), rig.LAN6}
		left := Peer{CIDR: whole, Except: holes}.Addrs().Prefixes()
		for i := range 256 {
			addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(i)})
			has := func(p netip.Prefix) bool { return p.Contains(addr) }
			if slices.ContainsFunc(left, has) != (has(whole) && !slices.ContainsFunc(holes, has)) {
				t.Fatalf("%v less %v is %v, which is wrong about %v", whole, holes, left, addr)
			}
		}
	}
}
