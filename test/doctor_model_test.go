package test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

var drawnHosts = flag.Int("hosts", 12, "how many random hosts doctor is held to")

// A drawnSite has a second uplink, a tunnel, two containers on mynet and one on othernet.
type drawnSite struct {
	*site
	isp, distant, peer *rig.Node
	web, db, api       *rig.Container
	random             *rand.Rand
	// family is 0 for IPv4 and 1 for IPv6.
	family int
}

// A change is a script for the host, and one that takes it back.
type change struct{ do, undo string }

func (d *drawnSite) pick(from ...string) string { return from[d.random.IntN(len(from))] }

func (d *drawnSite) of(v4, v6 string) string { return []string{v4, v6}[d.family] }

func (d *drawnSite) addr(n *rig.Node) netip.Addr { return n.Addrs()[d.family] }

// draw returns a random change, of which slot keeps the names apart from those of the host's other changes.
func (d *drawnSite) draw(slot int) change {
	ip, subnet := d.of("ip -4", "ip -6"), d.of("172.22.0.0/24", "fd00:22::/64")
	links := []string{"eth0", "eth1", "tailscale0", "gw-mynet"}
	both := func(format string) change { return change{fmt.Sprintf(format, "add"), fmt.Sprintf(format, "del")} }
	rule := func(text string) change { return both(fmt.Sprintf("%s rule %%s %s priority %d", ip, text, 100+slot)) }
	table := func(hook, priority, body string) change {
		return change{
			fmt.Sprintf("nft 'table inet drawn%d { chain c { type filter hook %s priority %s; %s; }; }'", slot, hook, priority, body),
			fmt.Sprintf("nft delete table inet drawn%d", slot),
		}
	}
	state := d.pick("", "ct state new", "ct state established", "ct direction reply", "ct status dnat")
	switch d.random.IntN(15) {
	case 0:
		return rule(d.pick("from "+secondAddress[d.family].String(), "from "+subnet, "iif gw-mynet", "from "+d.addr(d.db.Node).String()) + " lookup 2")
	case 1:
		return rule(d.pick("iif "+d.pick(links...), "from "+subnet+" to "+d.of("192.0.2.0/24", "2001:db8:1::/64"), "iif eth0 dport 80") + " " + d.pick("prohibit", "blackhole", "unreachable"))
	case 2:
		to := d.pick(d.addr(d.web.Node).String(), d.of("192.0.2.8/29", "2001:db8:1::8/125"), d.of("172.22.0.0/25", "fd00:22::/65"))
		return both(fmt.Sprintf("%s route %%s %s metric %d", ip, d.pick("blackhole "+to, "prohibit "+to, to+" via "+d.addr(d.isp).String()), 1+slot))
	case 3:
		marks, routes := table("prerouting", "mangle", d.pick(`iifname "eth1" ct state new`, "ct status dnat")+" ct mark set 2; ct direction reply meta mark set ct mark"), rule("iif gw-mynet fwmark 2 lookup 2")
		return change{marks.do + "\n" + routes.do, marks.undo + "\n" + routes.undo}
	case 4:
		setting := "sysctl -w net.ipv4.conf." + d.pick(links[:3]...) + "."
		if d.family == 0 && d.random.IntN(2) == 0 {
			return change{setting + "forwarding=0", setting + "forwarding=3"}
		}
		return change{setting + "rp_filter=1", setting + "rp_filter=0"}
	case 5:
		return table("forward", "0", fmt.Sprintf("%s %q %s drop", d.pick("iifname", "oifname"), d.pick(links...), state))
	case 6:
		return table("forward", "5", "policy drop; ct state established accept; "+d.pick(`iifname "gw-*"`, "ct status dnat", `oifname != "eth1"`)+" accept")
	case 7:
		hook := d.pick("prerouting", "postrouting", "input", "output")
		match := map[string]string{"prerouting": "iifname", "input": "iifname", "postrouting": "oifname", "output": "oifname"}[hook]
		return table(hook, d.pick("mangle", "200"), fmt.Sprintf("meta l4proto { tcp, udp } %s %q %s drop", match, d.pick(links...), state))
	case 8:
		spec := fmt.Sprintf("FORWARD %s %s -m conntrack %s -j DROP", d.pick("-i", "-o"), d.pick(links...), d.pick("! --ctstate RELATED,ESTABLISHED", "--ctdir REPLY", "--ctstate SNAT"))
		program := d.of("iptables", "ip6tables") + d.pick("-nft", "-legacy") + " -t mangle"
		return change{program + " -A " + spec, program + " -D " + spec}
	case 9:
		return both(fmt.Sprintf("%s -n web rule %%s %s priority %d", ip, d.pick("to "+d.of("192.0.2.0/24", "2001:db8:1::/64")+" unreachable", "lookup main"), 100+slot))
	case 10:
		return both(fmt.Sprintf("%s route %%s %s via %s metric %d", ip, d.of("198.18.0.0/15", "2001:db8:99::/48"), d.addr(d.isp), 1+slot))
	case 11:
		hook := d.pick("prerouting", "postrouting")
		match := map[string]string{"prerouting": "iifname", "postrouting": "oifname"}[hook]
		c := table(hook, d.pick("-150", "150"), fmt.Sprintf("%s %q drop", match, d.pick(links...)))
		return change{strings.Replace(c.do, "type filter", "type nat", 1), c.undo}
	case 12:
		return table("prerouting", "raw", d.pick(`iifname "gw-mynet" th sport 80`, "th dport 8080")+" notrack")
	default:
		return d.drawPolicy(slot)
	}
}

// drawPolicy limits one direction of web or db.
func (d *drawnSite) drawPolicy(slot int) change {
	peer := d.pick(`{"namespace": "default", "job": "db"}`, `{"namespace": "default", "job": "web"}`, `{"sameNamespace": true}`, `{"outside": true}`, `{"cidr": "`+d.of("192.0.2.0/24", "2001:db8:1::/64")+`"}`)
	rule := fmt.Sprintf(d.pick(`"ingress": [{"from": [%s], "ports": [%q]}]`, `"egress": [{"to": [%s], "ports": [%q]}]`), peer, d.pick("80", "80/tcp", "443"))
	file, repair := fmt.Sprintf("%s/drawn%d.json", rig.PolicyDir, slot), rig.Gangway(d.t)+" repair"
	return change{
		fmt.Sprintf(`echo '{"policies": [{"name": "drawn%d", "select": {"namespace": "default", "job": %q}, %s}]}' > %s; %s`, slot, d.pick("web", "db"), rule, file, repair),
		fmt.Sprintf("rm %s; %s", file, repair),
	}
}

// A probe is one connection, and whether doctor, with no --from, is meant to cover it.
type probe struct {
	from   *rig.Node
	to     rig.Target
	server string
	covers bool
}

func (d *drawnSite) probes() []probe {
	at := func(addr netip.Addr, port int) rig.Target { return rig.Targets(port, addr)[d.random.IntN(2)] }
	host, web, db := d.addr(d.host.Node), d.web.Node, d.db.Node
	return []probe{
		{d.client, at(host, 8080), "web", true},
		{d.internet, at(host, 8080), "web", true},
		{d.isp, at(secondAddress[d.family], 8080), "web", true},
		{d.distant, at(secondAddress[d.family], 8080), "web", false},
		{d.peer, at(tunnelAddress[d.family], 8080), "web", true},
		{web, at(d.addr(d.internet), 443), "internet", false},
		{db, at(d.addr(d.isp), 443), "isp", true},
		{db, at(d.addr(d.peer), 443), "peer", true},
		{web, at(d.addr(db), 80), "db", false},
		{db, rig.TCP(host, 22), "host", false},
		{db, at(host, 8080), "web", false},
		{web, at(host, 8080), "web", false},
		{d.api.Node, at(host, 8080), "web", false},
		{d.api.Node, at(d.addr(db), 80), "db", false},
		{d.host.Node, at(host, 8080), "web", false},
	}
}

func hasFault(d rig.Diagnosis) bool {
	return slices.ContainsFunc(d.Findings, func(f rig.Finding) bool { return f.Severity == "fault" })
}

// wantDead lets a UDP flow have its first answer, which a drop of later packets does not stop.
func (d *drawnSite) wantDead(p probe) {
	const silence = 300 * time.Millisecond
	if p.to.Protocol != "udp" {
		p.from.Blocked(p.to)
	} else if _, err := p.from.Ask(p.to, silence); err == nil {
		conn := p.from.Dial(p.to)
		_, _ = conn.Ask(silence)
		if _, err := conn.Ask(silence); err == nil {
			d.t.Errorf("%s keeps reaching %s, and doctor found a fault", p.from.Name, p.to)
		}
	}
}

// judge holds doctor to real packets, and counts its verdicts.
func (d *drawnSite) judge(verdicts map[string]int) {
	var silent sync.WaitGroup
	defer silent.Wait()
	var deadCovered, deadAny bool
	for _, p := range d.probes() {
		diagnosis := d.host.Diagnose("--from", d.addr(p.from).String(), "--to", p.to.String())
		// Traffic that is sent to the wrong router dies beyond the host, where doctor says that it cannot see.
		misled := slices.ContainsFunc(diagnosis.Findings, func(f rig.Finding) bool {
			return f.Unjudged && (f.Check != "beyond" || !strings.Contains(f.Message, "by "+map[string]string{"internet": "eth0", "isp": "eth1", "peer": "tailscale0"}[p.server]))
		})
		switch {
		case hasFault(diagnosis):
			verdicts["fault"]++
			deadCovered, deadAny = deadCovered || p.covers, deadAny || p.from != d.api.Node || p.server != "db"
			silent.Go(func() { d.wantDead(p) })
		case misled:
			verdicts["unjudged"]++
			deadAny = deadAny || p.from != d.distant
		default:
			verdicts["fine"]++
			p.from.Reaches(p.to, p.server)
		}
	}
	whole := d.host.Diagnose()
	deliberate := slices.ContainsFunc(whole.Findings, func(f rig.Finding) bool { return f.Check == "policy" })
	if deadCovered && !hasFault(whole) && !deliberate || !deadAny && hasFault(whole) {
		d.t.Errorf("traffic died: %t; but doctor said %+v", deadAny, whole.Findings)
	}
}

func newDrawnSite(t *testing.T) *drawnSite {
	d := &drawnSite{site: newSite(t)}
	d.isp, d.distant = d.secondUplink()
	d.peer = d.tunnel()
	d.host.Serve(22)
	d.host.WritePolicy("none.json", `{"policies": []}`)
	d.web = d.attach("web", mynet, rig.Job("default", "web"), rig.Publish(8080, 80))
	d.db, d.api = d.attach("db", mynet, rig.Job("default", "db")), d.attach("api", othernet, rig.Job("default", "api"))
	return d
}

// These hosts are too rare for the few that are drawn in each run.
func TestDoctorOnRareHosts(t *testing.T) {
	t.Parallel()
	const table = "nft 'table inet rare { chain c { type filter hook %s; %s; }; }'"
	for name, script := range map[string]string{
		"the output hook sees the link from before DNAT": fmt.Sprintf(table, "output priority 200", `meta l4proto { tcp, udp } oifname "gw-mynet" drop`),
		"and so sees lo for the host's own address":      fmt.Sprintf(table, "output priority 200", `ct state new ct status dnat oifname "lo" drop`),
		"an untracked reply has no direction": fmt.Sprintf(table, "prerouting priority raw", `iifname "gw-mynet" th sport 80 notrack`) +
			"; iptables-legacy -t mangle -A FORWARD -i gw-mynet -m conntrack --ctdir REPLY -j DROP",
	} {
		t.Run(name, func(t *testing.T) {
			d := newDrawnSite(t)
			d.random = rand.New(rand.NewPCG(1, 17))
			d.sh(script)
			verdicts := map[string]int{}
			if d.judge(verdicts); verdicts["fault"] == 0 || verdicts["fine"] == 0 {
				t.Errorf("want some connections dead and some alive, got %v", verdicts)
			}
		})
	}
}

// Hosts with random routes, routing rules, drops and policies are judged by doctor, and then by the kernel.
func TestModelOfDoctor(t *testing.T) {
	d := newDrawnSite(t)
	verdicts := map[string]int{}
	var latest string
	t.Cleanup(func() { t.Logf("verdicts: %v; the last host: %s", verdicts, latest) })
	for seed := *firstSeed; seed < *firstSeed+uint64(*drawnHosts) && !t.Failed(); seed++ {
		d.random = rand.New(rand.NewPCG(seed, 17))
		d.family = d.random.IntN(2)
		var do, undo []string
		for slot := range 1 + d.random.IntN(3) {
			c := d.draw(slot)
			do, undo = append(do, c.do), slices.Insert(undo, 0, c.undo)
		}
		latest = fmt.Sprintf("-seed %d -hosts 1, in %s\n%s", seed, d.of("IPv4", "IPv6"), strings.Join(do, "\n"))
		d.sh(strings.Join(do, "\n"))
		d.judge(verdicts)
		d.sh(strings.Join(undo, "\n"))
	}
	if judged := verdicts["fault"] + verdicts["fine"]; verdicts["fault"] == 0 || verdicts["unjudged"]*4 > judged {
		t.Errorf("too few connections were judged, or none was dead: %v", verdicts)
	}
}
