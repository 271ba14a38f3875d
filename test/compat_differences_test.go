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

// A difference is one way in which the names may depart from the reference.
type difference struct {
	// listed is text that docs/differences.md must have.
	listed string
	// fact, reference and names are patterns for the fact, and its two values.
	fact, reference, names string
}

var listedDifferences = []difference{
	{"Published ports answer under FORWARD DROP", `^DROP: (client|neighbour|self) to (host|gateway).:8080/`, `^nobody$`, `^web `},
	{"only on 127.0.0.1", `host to 127.0.0.2:8080/`, `^web `, `^nobody$`},
	{"`lo` is brought up", `^container: lo$`, `up false`, `up true`},
	{"`ndisc_notify`", `^container: ipv6/conf/eth0/ndisc_notify$`, `0`, `1`},
}

func (d difference) explains(fact, reference, names string) bool {
	matches := func(pattern, text string) bool { return regexp.MustCompile(pattern).MatchString(text) }
	return matches(d.fact, fact) && matches(d.reference, reference) && matches(d.names, names)
}

// A trial is one conflist in use on one site.
type trial struct {
	*site
	web, neighbour *rig.Container
	// facts are what was read, and probes say who answers, given so long.
	facts  map[string]string
	probes map[string]func(time.Duration) string
}

var chosenAtRandom = regexp.MustCompile(`veth\w+|([0-9a-f]{2}:){5}[0-9a-f]{2}`)

func newTrial(t *testing.T, conflist string, use func(*testing.T, *rig.Host)) *trial {
	lan := rig.NewLAN(t)
	r := &trial{site: &site{t: t, lan: lan, host: lan.Host("host"), client: lan.Client("client"), internet: lan.Internet}}
	r.facts, r.probes = map[string]string{}, map[string]func(time.Duration) string{}
	use(t, r.host)
	r.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
	r.internet.Serve(443)
	r.host.Serve(22)
	r.web = r.host.Container("web")
	r.web.Serve(80, 81)
	result := r.web.MustAdd(conflist, rig.Publish(8080, 80))
	r.neighbour = r.attach("neighbour", conflist)
	for _, addr := range r.web.Addrs() {
		r.client.Sh("ip route add %s via %s", addr, inFamiliesOf(&rig.Node{IPv4: addr}, r.host.Port(0))[0].Addr())
	}

	text, err := json.Marshal(result)
	if err != nil {
		t.Fatal(err)
	}
	bridge, veth := result.Interfaces[0].Name, result.Interfaces[1].Name
	note := func(fact string, value any) { r.facts[fact] = chosenAtRandom.ReplaceAllString(fmt.Sprint(value), "*") }
	note("result", string(text))
	note("container: lo", r.web.Snapshot().Matching("link lo "))
	note("container: eth0", r.web.Snapshot().Matching("link eth0 ", "dev eth0"))
	for _, key := range []string{"ipv4/conf/eth0/arp_notify", "ipv6/conf/eth0/accept_ra", "ipv6/conf/eth0/accept_dad", "ipv6/conf/eth0/ndisc_notify"} {
		note("container: "+key, r.web.Sysctl(key))
	}
	note("host: bridge", r.host.Snapshot().Matching("link "+bridge+" ", "dev "+bridge))
	note("host: bridge flags and hairpin", r.host.Sh("cat /sys/class/net/%s/flags /sys/class/net/%s/brport/hairpin_mode", bridge, veth))
	note("host: forwarding", r.host.Sysctl("ipv4/ip_forward")+r.host.Sysctl("ipv6/conf/all/forwarding"))
	note("host: leases", r.leases())

	for _, ip := range result.IPs {
		gateway, _ := netip.AddrFromSlice(ip.Gateway)
		r.addProbes(gateway.Unmap())
	}
	return r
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
		r.client.Serve(22)
		probe("host", r.host.Node, "127.0.0.1", rig.Localhost4, 8080)
		probe("host", r.host.Node, "127.0.0.2", rig.Localhost4.Next(), 8080)
	}
}

// unexplained returns a line for each of facts whose values differ in a way that is not listed.
func unexplained(prefix string, facts []string, values func(fact string) (reference, names string)) map[string]string {
	var mu sync.Mutex
	var all sync.WaitGroup
	lines := map[string]string{}
	for _, fact := range facts {
		all.Go(func() {
			reference, names := values(fact)
			if reference != names && !slices.ContainsFunc(listedDifferences, func(d difference) bool { return d.explains(prefix+fact, reference, names) }) {
				mu.Lock()
				defer mu.Unlock()
				lines[fact] = fmt.Sprintf("%s%s\n\treference: %s\n\tnames:     %s", prefix, fact, reference, names)
			}
		})
	}
	all.Wait()
	return lines
}

func compareWithReference(t *testing.T, conflist string) {
	reference, names := newTrial(t, conflist, useReference), newTrial(t, conflist, func(t *testing.T, h *rig.Host) { useNames(t, h) })
	report := func(lines map[string]string) {
		for _, fact := range slices.Sorted(maps.Keys(lines)) {
			t.Error(lines[fact])
		}
	}
	report(unexplained("", slices.Collect(maps.Keys(reference.facts)), func(fact string) (string, string) {
		return reference.facts[fact], names.facts[fact]
	}))
	for _, policy := range []string{"ACCEPT", "DROP"} {
		for _, r := range []*trial{reference, names} {
			r.host.Sh("iptables -P FORWARD %[1]s; ip6tables -P FORWARD %[1]s", policy)
			r.host.ReachesAll(r.web.Port(80), "web")
		}
		// An answer may be late on a loaded machine, so a difference must hold at leisure.
		facts, lines := slices.Collect(maps.Keys(reference.probes)), map[string]string{}
		for _, wait := range []time.Duration{500 * time.Millisecond, 3 * time.Second} {
			lines = unexplained(policy+": ", facts, func(fact string) (string, string) {
				return reference.probes[fact](wait), names.probes[fact](wait)
			})
			facts = slices.Collect(maps.Keys(lines))
		}
		report(lines)
	}

	for _, r := range []*trial{reference, names} {
		if err := r.web.Check(conflist, rig.Publish(8080, 80)); err != nil && !errors.Is(err, libcni.ErrorCheckNotSupp) {
			t.Fatalf("CHECK: %v", err)
		}
		r.web.MustDel(conflist, rig.Publish(8080, 80))
		r.wantNoTraces(r.web)
		wantNoText(t, r.web.Snapshot().String(), "eth0")
	}
	if want, got := reference.leases(), names.leases(); got != want {
		t.Errorf("after DEL the leases are\n%s\nand the reference's are\n%s", got, want)
	}
}

func TestNamesDifferOnlyAsListed(t *testing.T) {
	t.Parallel()
	eachSample(t, func(name, text string) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			compareWithReference(t, asConflist(t, name, text))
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
				`{"type": "firewall", `+keys[1]+`}`, `{"type": "portmap", "capabilities": {"portMappings": true}, `+keys[2]+`}`))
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
