package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"

	"github.com/gangway-cni/gangway/test/rig"
)

// A difference is one way in which gangway may depart from the reference.
type difference struct {
	// listed is text that docs/differences.md must have, or for a migrated file migrate's notes.
	listed string
	// fact, reference and names are patterns for the fact, and its two values.
	fact, reference, gangway string
}

var listedDifferences = []difference{
	{"Published ports answer under FORWARD DROP", `^DROP: (client|neighbour|self) to (host|gateway).:8080/`, `^nobody$`, `^web `},
	{"only on 127.0.0.1", `host to 127.0.0.2:8080/`, `^web `, `^nobody$`},
	{"`lo` is brought up", `^container: lo$`, `up false`, `up true`},
	{"`arp_notify` and `ndisc_notify`", `^container: .*/(arp|ndisc)_notify$`, `0`, `1`},
}

var migratedDifferences = []difference{
	{"published ports answer from other machines", `^DROP: (client|neighbour|self) to (host|gateway).:8080/`, `^nobody$`, `^web `},
	{"had no firewall entry", `^DROP: (web to (client|internet)|neighbour to web)`, `^nobody$`, ` sees `},
	{"127.0.1.1 alone", `host to 127.0.0.2:8080/`, `^web `, `^nobody$`},
	{"lo is brought up", `^container: lo$`, `up false`, `up true`},
	{"router advertisements", `^container: ipv6/conf/eth0/accept_ra$`, `1`, `0`},
	{"the result lists IPv4 addresses before", `^result$`, ``, ``},
	{"", `^container: .*/(arp|ndisc)_notify$`, `0`, `1`},
}

func (d difference) explains(fact, reference, gangway string) bool {
	matches := func(pattern, text string) bool { return regexp.MustCompile(pattern).MatchString(text) }
	return matches(d.fact, fact) && matches(d.reference, reference) && matches(d.gangway, gangway)
}

// A trial is one conflist in use on one site.
type trial struct {
	*site
	conflist       string
	web, neighbour *rig.Container
	// routed says that the bridge has the gateways' addresses.
	routed   bool
	gateways []netip.Prefix
	bridge   string
	// facts are what was read, and probes say who answers, given so long.
	facts  map[string]string
	probes map[string]func(time.Duration) string
}

var chosenAtRandom = regexp.MustCompile(`veth\w+|([0-9a-f]{2}:){5}[0-9a-f]{2}`)

func newTrial(t *testing.T, conflist string, prepare ...func(*testing.T, *rig.Host)) (*trial, error) {
	lan := rig.NewLAN(t)
	r := &trial{site: &site{t: t, lan: lan, host: lan.Host("host"), client: lan.Client("client"), internet: lan.Internet}, conflist: conflist}
	r.facts, r.probes = map[string]string{}, map[string]func(time.Duration) string{}
	r.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
	for _, step := range prepare {
		step(t, r.host)
	}
	r.internet.Serve(443)
	r.client.Serve(22)
	r.host.Serve(22)
	r.web, r.neighbour = r.host.Container("web"), r.host.Container("neighbour")
	r.web.Serve(80, 81)
	result, err := r.web.Add(conflist, rig.Publish(8080, 80))
	if err != nil {
		return nil, err
	}
	_, err = r.neighbour.Add(conflist)
	r.facts["the neighbour is attached"] = fmt.Sprint(err == nil)
	for _, addr := range r.web.Addrs() {
		r.client.Sh("ip route add %s via %s", addr, inFamiliesOf(&rig.Node{IPv4: addr}, r.host.Port(0))[0].Addr())
	}

	text, err := json.Marshal(result)
	if err != nil {
		t.Fatal(err)
	}
	// The oldest formats of a result name no link.
	r.bridge = strings.Fields(r.host.Sh("ip -brief link show type bridge; echo none"))[0]
	note := func(fact string, value any) { r.facts[fact] = chosenAtRandom.ReplaceAllString(fmt.Sprint(value), "*") }
	note("result", string(text))
	note("container: lo", r.web.Snapshot().Matching("link lo "))
	note("container: eth0", r.web.Snapshot().Matching("link eth0 ", "dev eth0"))
	for _, key := range []string{"ipv4/conf/eth0/arp_notify", "ipv6/conf/eth0/accept_ra", "ipv6/conf/eth0/accept_dad", "ipv6/conf/eth0/ndisc_notify"} {
		note("container: "+key, r.web.Sysctl(key))
	}
	note("host: bridge", r.host.Snapshot().Matching("link "+r.bridge+" ", "dev "+r.bridge))
	note("host: bridge flags and hairpin", r.host.Sh("cd /sys/class/net; grep -hs . %s/flags */brport/hairpin_mode | uniq", r.bridge))
	note("host: forwarding", fmt.Sprint(r.host.Sysctl("ipv4/conf/default/forwarding") != "0", r.host.Sysctl("ipv6/conf/all/forwarding") != "0"))
	note("host: leases", r.leases())

	for _, ip := range result.IPs {
		gateway, _ := netip.AddrFromSlice(ip.Gateway)
		bits, _ := ip.Address.Mask.Size()
		r.gateways = append(r.gateways, netip.PrefixFrom(gateway.Unmap(), bits))
		r.routed = strings.Contains(r.facts["host: bridge"], gateway.Unmap().String()+"/")
		r.addProbes(gateway.Unmap())
	}
	return r, nil
}

func (r *trial) leases() string {
	return r.host.Sh("grep -rs . /var/lib/cni/networks /var/run/cni | sort")
}

// addProbes has everyone try everything, in the gateway's family.
func (r *trial) addProbes(gateway netip.Addr) {
	family, of := "4", func(n *rig.Node) netip.Addr { return n.IPv4 }
	if gateway.Is6() {
		family, of = "6", func(n *rig.Node) netip.Addr { return n.IPv6 }
	}
	probe := func(from string, n *rig.Node, to string, addr netip.Addr, port int) {
		for _, target := range rig.Targets(port, addr) {
			r.probes[fmt.Sprintf("%s to %s:%d/%s", from, to, port, target.Protocol)] = func(wait time.Duration) string {
				if answer, err := n.Ask(target, wait); err == nil {
					return fmt.Sprintf("%s sees %s", answer.Name, answer.Client)
				}
				return "nobody"
			}
		}
	}
	for from, n := range map[string]*rig.Node{"client": r.client, "host": r.host.Node, "neighbour": r.neighbour.Node} {
		probe(from, n, "host"+family, of(r.host.Node), 8080)
		probe(from, n, "host"+family, of(r.host.Node), 81)
		probe(from, n, "web"+family, of(r.web.Node), 80)
		probe(from, n, "web"+family, of(r.web.Node), 81)
	}
	probe("self", r.web.Node, "host"+family, of(r.host.Node), 8080)
	probe("neighbour", r.neighbour.Node, "gateway"+family, gateway, 8080)
	probe("web", r.web.Node, "host"+family, of(r.host.Node), 22)
	probe("web", r.web.Node, "client"+family, of(r.client), 22)
	probe("web", r.web.Node, "internet"+family, of(r.internet), 443)
	if gateway.Is4() {
		probe("host", r.host.Node, "127.0.0.1", rig.Localhost4, 8080)
		probe("host", r.host.Node, "127.0.1.1", netip.MustParseAddr("127.0.1.1"), 8080)
		probe("host", r.host.Node, "127.0.0.2", rig.Localhost4.Next(), 8080)
	}
}

// unexplained returns a line for each of facts whose values differ in a way that is not listed.
func unexplained(listed []difference, prefix string, facts []string, values func(fact string) (reference, gangway string)) map[string]string {
	var mu sync.Mutex
	var all sync.WaitGroup
	lines := map[string]string{}
	for _, fact := range facts {
		all.Go(func() {
			reference, gangway := values(fact)
			if reference != gangway && !slices.ContainsFunc(listed, func(d difference) bool { return d.explains(prefix+fact, reference, gangway) }) {
				mu.Lock()
				defer mu.Unlock()
				lines[fact] = fmt.Sprintf("%s%s\n\treference: %s\n\tgangway:   %s", prefix, fact, reference, gangway)
			}
		})
	}
	all.Wait()
	return lines
}

// A rival is a trial of gangway, with the ways in which it may differ from the reference's.
type rival struct {
	*trial
	name   string
	listed []difference
}

// compareWithReference runs a conflist on the reference plugins, on gangway under
// their names, and migrated. It returns the reference's trial.
func compareWithReference(t *testing.T, conflist string, prepare func(*testing.T, *rig.Host)) *trial {
	reference, err := newTrial(t, conflist, prepare, useReference)
	if err != nil {
		unusable(t, "the reference plugins refuse it here: %v", err)
	}
	start := func(name, conflist string, listed []difference, use func(*testing.T, *rig.Host)) rival {
		r, err := newTrial(t, conflist, prepare, use)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		return rival{r, name, listed}
	}
	rivals := []rival{start("names", conflist, listedDifferences, func(t *testing.T, h *rig.Host) { useNames(t, h) })}
	reference.host.WriteFile("/run/old.conflist", conflist)
	if out := reference.host.Gangway("migrate", "/run/old.conflist"); out.ExitCode == 0 {
		noted := slices.DeleteFunc(slices.Clone(migratedDifferences), func(d difference) bool { return !strings.Contains(out.Stderr, d.listed) })
		rivals = append(rivals, start("migrated", out.Stdout, noted, asItComes))
	} else if !strings.Contains(out.Stderr, "has no bridge entry") {
		t.Errorf("migrate: %v", out)
	}

	trials := []*trial{reference}
	for _, r := range rivals {
		trials = append(trials, r.trial)
		r.report(unexplained(r.listed, "", slices.Collect(maps.Keys(reference.facts)), func(fact string) (string, string) {
			return reference.facts[fact], r.facts[fact]
		}))
	}
	for _, policy := range []string{"ACCEPT", "DROP"} {
		for _, r := range trials {
			r.host.Sh("iptables -P FORWARD %[1]s; ip6tables -P FORWARD %[1]s", policy)
			if reference.routed {
				r.host.ReachesAll(r.web.Port(80), "web")
			}
		}
		var all sync.WaitGroup
		for _, r := range rivals {
			all.Go(func() { r.comparePackets(reference, policy) })
		}
		all.Wait()
	}

	for _, r := range trials {
		if err := r.web.Check(r.conflist, rig.Publish(8080, 80)); err != nil && !errors.Is(err, libcni.ErrorCheckNotSupp) && r != reference {
			t.Errorf("CHECK: %v", err)
		}
		r.web.MustDel(r.conflist, rig.Publish(8080, 80))
		r.wantNoTraces(r.web)
		wantNoText(t, r.web.Snapshot().String(), "eth0")
		if want, got := reference.leases(), r.leases(); got != want {
			t.Errorf("after DEL the leases are\n%s\nand the reference's are\n%s", got, want)
		}
	}
	return reference
}

func (r rival) report(lines map[string]string) {
	for _, fact := range slices.Sorted(maps.Keys(lines)) {
		r.t.Errorf("%s: %s", r.name, lines[fact])
	}
}

// comparePackets has a difference hold at leisure, since an answer may be late on a loaded machine.
func (r rival) comparePackets(reference *trial, policy string) {
	facts, lines := slices.Collect(maps.Keys(reference.probes)), map[string]string{}
	for _, wait := range []time.Duration{500 * time.Millisecond, 3 * time.Second} {
		lines = unexplained(r.listed, policy+": ", facts, func(fact string) (want, got string) {
			var both sync.WaitGroup
			both.Go(func() { want = reference.probes[fact](wait) })
			got = r.probes[fact](wait)
			both.Wait()
			return want, got
		})
		facts = slices.Collect(maps.Keys(lines))
	}
	r.report(lines)
}

func asItComes(*testing.T, *rig.Host) {}

// routeByHand makes r's bridge as an operator does for a chain with no isGateway.
func (r *trial) routeByHand(_ *testing.T, h *rig.Host) {
	h.Sh("ip link add %s address 02:00:00:00:01:01 up type bridge mcast_snooping 0; sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1", r.bridge)
	for _, gateway := range r.gateways {
		h.Sh("ip addr add %s dev %s", gateway, r.bridge)
	}
}

func TestSamplesDifferOnlyAsListed(t *testing.T) {
	t.Parallel()
	eachSample(t, func(name, text string) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			conflist := runnable(t, name, text)
			if first := compareWithReference(t, conflist, asItComes); !first.routed && first.gateways != nil && first.bridge != "none" {
				t.Log("the operator gives the bridge its gateways")
				compareWithReference(t, conflist, first.routeByHand)
			}
		})
	})
}

func TestNamesDifferOnlyAsListedOnTheirOtherKeys(t *testing.T) {
	t.Parallel()
	const ipam = `"ipam": {"type": "host-local", "ranges": [[{"subnet": "fd00:22::/64"}], [{"subnet": "172.22.0.0/24", "gateway": "172.22.0.254"}]]}`
	for name, keys := range map[string][3]string{
		"masqAll":  {`"ipMasq": true, "hairpinMode": true, "mtu": 1400, "dns": {"search": ["lan"]}`, `"madeUp": 1`, `"masqAll": true, "markMasqBit": 5`},
		"no snat":  {`"ipMasq": true, "ipMask": "unknown keys pass"`, `"ingressPolicy": "same-bridge"`, `"snat": false`},
		"isolated": {`"ipMasq": false, "portIsolation": true`, `"iptablesAdminChainName": "OPS"`, `"backend": "iptables"`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			compareWithReference(t, rig.Chain("1.1.0", "mynet", `{"type": "bridge", "isDefaultGateway": true, `+keys[0]+`, `+ipam+`}`,
				`{"type": "firewall", `+keys[1]+`}`, `{"type": "portmap", "capabilities": {"portMappings": true}, `+keys[2]+`}`), asItComes)
		})
	}
}

func TestNamesBesideAnOperatorsNATRules(t *testing.T) {
	t.Parallel()
	wantListed(t, "An earlier ACCEPT or RETURN in iptables' `nat` table", "-j NETMAP --to")
	for _, plugins := range []string{"reference", "names"} {
		t.Run(plugins, func(t *testing.T) {
			s := newNamesSite(t)
			if plugins == "reference" {
				useReference(t, s.host)
			}
			s.host.Sh("iptables -P FORWARD ACCEPT")
			s.client.Serve(22)
			s.client.Sh("ip route add 172.22.0.0/24 via %s", s.host.IPv4)
			web := s.attach("web", namesChain, rig.Publish(8080, 80))
			port, keepsItsAddress := rig.TCP(s.host.IPv4, 8080), func() bool {
				return web.Reaches(rig.TCP(s.client.IPv4, 22), s.client.Name) == web.IPv4
			}
			s.client.Reaches(port, "web")
			if keepsItsAddress() {
				t.Error("egress is not masqueraded")
			}

			s.host.Sh("iptables -t nat -I POSTROUTING -d %s -j ACCEPT; iptables -t nat -I PREROUTING -s %[1]s -j ACCEPT", s.client.IPv4)
			if spared := keepsItsAddress(); spared != (plugins == "reference") {
				t.Errorf("an ACCEPT spares egress the masquerade: %t", spared)
			}
			if plugins == "reference" {
				s.client.Blocked(port)
			} else {
				s.client.Reaches(port, "web")
			}

			s.host.Sh("iptables -t nat -R POSTROUTING 1 -s 172.22.0.0/24 -d %s -j NETMAP --to 172.22.0.0/24", s.client.IPv4)
			if !keepsItsAddress() {
				t.Error("a NETMAP does not spare egress the masquerade")
			}
		})
	}
}

func wantListed(t *testing.T, phrases ...string) {
	t.Helper()
	text, err := os.ReadFile(rig.Path(t, "docs", "differences.md"))
	if err != nil {
		t.Fatal(err)
	}
	for _, phrase := range phrases {
		if !strings.Contains(string(text), phrase) {
			t.Errorf("docs/differences.md does not say %q", phrase)
		}
	}
}

func TestTheDocsListEachDifference(t *testing.T) {
	for _, d := range listedDifferences {
		wantListed(t, d.listed)
	}
}
