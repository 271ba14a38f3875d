package test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// The policy files, read the slow and obvious way. Nothing here comes from the product.
type (
	plainPolicy struct {
		Name    string      `json:"name"`
		Audit   bool        `json:"audit"`
		Select  plainPeer   `json:"select"`
		Ingress []plainRule `json:"ingress,omitzero"`
		Egress  []plainRule `json:"egress,omitzero"`
	}
	plainRule struct {
		From  []plainPeer `json:"from,omitempty"`
		To    []plainPeer `json:"to,omitempty"`
		Ports []string    `json:"ports,omitempty"`
	}
	plainPeer struct {
		Network       string         `json:"network,omitzero"`
		Namespace     string         `json:"namespace,omitzero"`
		Job           string         `json:"job,omitzero"`
		SameNamespace bool           `json:"sameNamespace,omitzero"`
		CIDR          netip.Prefix   `json:"cidr,omitzero"`
		Except        []netip.Prefix `json:"except,omitempty"`
		Host          bool           `json:"host,omitzero"`
		Outside       bool           `json:"outside,omitzero"`
	}
	// A party is the host, a container, or a machine outside.
	party struct {
		*rig.Node
		host                    bool
		container               *rig.Container
		network, namespace, job string
		// hostPort leads to a container's port 80.
		hostPort int
	}
)

func (s plainPeer) selects(p party) bool {
	fits := func(pattern, name string) bool {
		matched, _ := path.Match(pattern, name)
		return pattern == "" || name != "" && matched
	}
	return p.container != nil && fits(s.Network, p.network) && fits(s.Namespace, p.namespace) && fits(s.Job, p.job)
}

func (s plainPeer) covers(own, other party, addr netip.Addr) bool {
	switch {
	case s.SameNamespace:
		return own.namespace != "" && own.namespace == other.namespace
	case s.CIDR.IsValid():
		return !other.host && s.CIDR.Contains(addr) && !slices.ContainsFunc(s.Except, func(p netip.Prefix) bool { return p.Contains(addr) })
	case s.Host:
		return other.host
	case s.Outside:
		return !other.host && other.container == nil
	}
	return s.selects(other)
}

func coversPort(text string, target rig.Target) bool {
	span, protocol, _ := strings.Cut(text, "/")
	ends := strings.Split(span, "-")
	first, _ := strconv.Atoi(ends[0])
	last, _ := strconv.Atoi(ends[len(ends)-1])
	return (protocol == "" || protocol == target.Protocol) && first <= int(target.Port()) && int(target.Port()) <= last
}

// permits says what own's policies make of a connection with other, at addr, to the server's target.
func permits(policies []plainPolicy, ingress bool, own, other party, addr netip.Addr, target rig.Target) bool {
	limited := false
	for _, policy := range policies {
		rules := policy.Egress
		if ingress {
			rules = policy.Ingress
		}
		if rules == nil || policy.Audit || !policy.Select.selects(own) {
			continue
		}
		limited = true
		for _, rule := range rules {
			peers := slices.Concat(rule.From, rule.To)
			peer := len(peers) == 0 || slices.ContainsFunc(peers, func(p plainPeer) bool { return p.covers(own, other, addr) })
			if peer && (len(rule.Ports) == 0 || slices.ContainsFunc(rule.Ports, func(p string) bool { return coversPort(p, target) })) {
				return true
			}
		}
	}
	return !limited
}

func mayConnect(policies []plainPolicy, client, server party, target rig.Target) bool {
	source := client.IPv4
	if target.Addr().Is6() {
		source = client.IPv6
	}
	return client.host || permits(policies, false, client, server, target.Addr(), target) && permits(policies, true, server, client, source, target)
}

// policyDraw makes random policies, of words that are likely to tell the parties apart.
type policyDraw struct{ *rand.Rand }

func (d policyDraw) of(words ...string) string { return words[d.IntN(len(words))] }

func (d policyDraw) selector() plainPeer {
	s := plainPeer{Network: d.of("", "", "", "mynet", "*net", "other*"), Namespace: d.of("", "*", "team-*", "team-a", "team-b", "ci")}
	if s.Namespace != "" {
		s.Job = d.of("", "", "web", "d*")
	}
	return s
}

func (d policyDraw) peer() plainPeer {
	subnet := func() netip.Prefix {
		return netip.MustParsePrefix(d.of("192.0.2.0/24", "172.22.0.0/15", "172.22.0.0/30", "172.23.0.0/24", "2001:db8:1::/64", "fd00::/8", "fd00:22::/126"))
	}
	switch d.IntN(8) {
	case 0:
		return plainPeer{SameNamespace: true}
	case 1:
		return plainPeer{Host: true}
	case 2:
		return plainPeer{Outside: true}
	case 3:
		return plainPeer{CIDR: subnet()}
	case 4, 5:
		return plainPeer{CIDR: netip.MustParsePrefix(d.of("0.0.0.0/0", "::/0")), Except: []netip.Prefix{subnet(), subnet()}}
	}
	return d.selector()
}

func (d policyDraw) rules(ingress bool) []plainRule {
	if d.IntN(3) == 0 {
		return nil
	}
	rules := make([]plainRule, d.IntN(4))
	for i := range rules {
		peers := &rules[i].To
		if ingress {
			peers = &rules[i].From
		}
		for range d.IntN(4) {
			*peers = append(*peers, d.peer())
		}
		for range d.IntN(3) {
			rules[i].Ports = append(rules[i].Ports, d.of("80", "81", "70-80", "81-90", "80-81", "82-99")+d.of("", "/tcp", "/udp"))
		}
	}
	return rules
}

// A policyProbe is one connection, and whether the plain reading lets it through.
type policyProbe struct {
	client, server party
	target         rig.Target
	want, got      bool
}

func policyProbes(policies []plainPolicy, parties []party, host *rig.Host) []*policyProbe {
	var probes []*policyProbe
	for _, client := range parties {
		for _, server := range parties {
			if client.Node == server.Node || client.container == nil && server.container == nil {
				continue
			}
			for _, target := range slices.Concat(server.Port(80), server.Port(81)) {
				probe := policyProbe{client: client, server: server, target: target, want: mayConnect(policies, client, server, target)}
				// With no policy, only published ports let the outside or another bridge in.
				if client.host || server.container == nil || client.network == server.network {
					probes = append(probes, new(probe))
				}
				if server.container != nil && target.Port() == 80 {
					probe.target.AddrPort = netip.AddrPortFrom(host.Addrs()[target.Addr().BitLen()/128], uint16(server.hostPort))
					probes = append(probes, &probe)
				}
			}
		}
	}
	return probes
}

// runPolicyProbes sends every probe at once, and again those that should get through, as a busy machine may be late.
func runPolicyProbes(probes []*policyProbe) {
	var all sync.WaitGroup
	slots := make(chan bool, 256)
	for _, p := range probes {
		slots <- true
		all.Go(func() {
			defer func() { <-slots }()
			for _, timeout := range []time.Duration{300 * time.Millisecond, time.Second, 5 * time.Second} {
				answer, _ := p.client.Ask(p.target, timeout)
				if p.got = answer.Name == p.server.Name; p.got || !p.want {
					return
				}
			}
		})
	}
	all.Wait()
}

func TestModelOfPolicy(t *testing.T) {
	s := newSerialSite(t)
	conflists := map[string]string{"mynet": mynet, "othernet": othernet}
	parties := []party{{Node: s.host.Node, host: true}, {Node: s.client}, {Node: s.internet}}
	for _, p := range parties {
		p.Serve(80, 81)
	}
	d := policyDraw{rand.New(rand.NewPCG(*firstSeed, 15))}
	started := 0
	start := func() {
		started++
		c := s.host.Container(fmt.Sprint("c", started))
		p := party{Node: c.Node, container: c, network: d.of("mynet", "mynet", "othernet"), hostPort: 8000 + started}
		options := sending(rig.Publish(p.hostPort, 80))
		if d.IntN(6) > 0 {
			p.namespace, p.job = d.of("team-a", "team-a", "team-b", "ci"), d.of("web", "db")
			options = append(options, rig.Job(p.namespace, p.job))
		}
		c.Serve(80, 81)
		c.MustAdd(conflists[p.network], options...)
		parties = append(parties, p)
	}
	for range 5 {
		start()
	}
	outcomes := map[bool]int{}
	for round := range 4 * *modelRuns {
		policies := make([]plainPolicy, 1+d.IntN(4))
		for i := range policies {
			policies[i] = plainPolicy{fmt.Sprint("p", i), d.IntN(4) == 0, d.selector(), d.rules(true), d.rules(false)}
		}
		text, err := json.Marshal(map[string]any{"policies": policies})
		if err != nil {
			t.Fatal(err)
		}
		s.host.WritePolicy("drawn.json", string(text))
		if round%2 == 0 { // otherwise the next ADD applies it
			s.host.MustGangway("repair")
		}
		for range 2 {
			i := 3 + d.IntN(len(parties)-3)
			parties[i].container.MustDel(conflists[parties[i].network])
			parties = slices.Delete(parties, i, i+1)
			start()
		}
		// A probe must not be taken for part of a flow that an earlier policy admitted.
		s.host.Run("conntrack", "-F")

		probes := policyProbes(policies, parties, s.host)
		runPolicyProbes(probes)
		for _, p := range probes {
			outcomes[p.want]++
			if p.got != p.want {
				describe := func(p party) string { return fmt.Sprintf("%s (%s %s/%s)", p.Name, p.network, p.namespace, p.job) }
				t.Fatalf("-seed %d, round %d: %s to %s at %v: got through: %t, want %t, under\n%s",
					*firstSeed, round, describe(p.client), describe(p.server), p.target, p.got, p.want, text)
			}
		}
		if out := s.host.MustGangway("repair", "--json"); strings.Contains(out, `"policy"`) {
			t.Fatalf("-seed %d, round %d: ADD and DEL left the policy's rules to be mended: %s", *firstSeed, round, out)
		}
	}
	t.Logf("%d connections got through, and %d were dropped", outcomes[true], outcomes[false])
	if outcomes[true] == 0 || outcomes[false] == 0 {
		t.Error("the draw tested only one outcome")
	}
}
