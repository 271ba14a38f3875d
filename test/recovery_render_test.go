package test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// A history is a host that calls and faults meet in a seeded order. TestModel judges
// such a host by packets. This judges it by what a repair makes from nothing.
type history struct {
	*site
	dice     *rand.Rand
	networks []*historyNetwork
	live     map[string]historyTenant
	made     int
	// damaged says that the host has had a fault since its last repair.
	damaged bool
	story   []string
}

// A historyNetwork is a conflist as it stands on disk.
type historyNetwork struct {
	number, subnet int
	bridge         string
	names          bool
	settings       historySettings
}

// historySettings are keys of the bridge, firewall and portmap entries.
type historySettings [3]string

type historyTenant struct {
	*rig.Container
	conflist string
	port     int
}

var (
	historyChoices = []historySettings{
		{}, {`"macspoofchk": true,`}, {`"ipspoofchk": true,`}, {`"portIsolation": true,`}, {`"hairpinMode": true,`},
		{1: `"ingressPolicy": "same-bridge",`}, {2: `"snat": false,`}, {2: `"masqAll": true,`},
	}
	historyPolicies = []string{
		``,
		`{"name": "a", "select": {"namespace": "team0"}, "ingress": [{"from": [{"sameNamespace": true}]}]}`,
		`{"name": "a", "select": {"namespace": "team1"}, "egress": [{"to": [{"namespace": "team0"}], "ports": ["80"]}]}`,
		`{"name": "b", "select": {}, "ingress": [{"from": [{"cidr": "192.0.2.0/24"}, {"namespace": "team1"}]}]}`,
	}
)

func (n historyNetwork) conflist(routes string) string {
	link := fmt.Sprintf(`%s "bridge": %q, "isGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "routes": [%s],
		"ranges": [[{"subnet": "172.2%[4]d.%[5]d.0/24"}], [{"subnet": "fd00:2%[4]d:%[5]d::/64"}]]}`, n.settings[0], n.bridge, routes, n.number, n.subnet)
	name := fmt.Sprint("net", n.number)
	if !n.names {
		return rig.Conflist(name, n.settings[1]+n.settings[2]+link)
	}
	return rig.Chain("1.1.0", name, `{"type": "bridge", `+link+`}`, `{`+n.settings[1]+firewallEntry[1:], `{`+n.settings[2]+portmapEntry[1:])
}

func TestModelOfRender(t *testing.T) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+uint64(*modelRuns); seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			// In each run one network is under the reference's names. They take turns at the hypervisor's bridge.
			h := &history{site: newNamesSite(t), dice: rand.New(rand.NewPCG(seed, 0)), live: map[string]historyTenant{}, networks: []*historyNetwork{
				{number: 2, bridge: mynetBridge, names: seed%2 == 0}, {number: 3, bridge: "own0", names: seed%2 == 1},
			}}
			t.Cleanup(func() {
				if t.Failed() {
					t.Logf("the steps:\n%s", strings.Join(h.story, "\n"))
				}
			})
			h.hypervisor()
			h.editPolicy()
			steps := []func(){
				h.add, h.add, h.add, h.add, h.add, h.del, h.del, h.del, h.failedAdd, h.failedAdd, h.reconfigure, h.reconfigure, h.reconfigure,
				h.editPolicy, h.editPolicy, h.fault, h.fault, h.compare, h.compare, h.compare,
			}
			for i := 0; i < *modelSteps && !t.Failed(); i++ {
				steps[h.dice.IntN(len(steps))]()
			}
			if !t.Failed() {
				h.compareWithoutRun()
			}
		})
	}
}

func (h *history) note(format string, args ...any) {
	h.story = append(h.story, fmt.Sprintf(format, args...))
}

func pick[T any](dice *rand.Rand, from []T) T { return from[dice.IntN(len(from))] }

// tenant picks a live container, if there is one.
func (h *history) tenant() (c historyTenant, ok bool) {
	if len(h.live) == 0 {
		return c, false
	}
	return h.live[pick(h.dice, slices.Sorted(maps.Keys(h.live)))], true
}

// applicant makes a container that asks for a new port.
func (h *history) applicant(n historyNetwork, routes string) historyTenant {
	h.made++
	return historyTenant{h.host.Container(fmt.Sprint("c", h.made)), n.conflist(routes), 8000 + h.made}
}

func (h *history) send(c historyTenant) error {
	hostIP := pick(h.dice, []string{"", "127.0.0.1", h.host.IPv4.String()})
	if strings.Contains(c.conflist, `"snat": false`) {
		hostIP = ""
	}
	_, err := c.Add(c.conflist, rig.Job(fmt.Sprint("team", h.dice.IntN(2)), c.Name), tcpOn(hostIP, c.port), rig.Publish(c.port+1000, 80))
	return err
}

func (h *history) add() { h.addTo(pick(h.dice, h.networks)) }

func (h *history) addTo(n *historyNetwork) {
	c := h.applicant(*n, "")
	h.note("ADD %s to %v", c.Name, *n)
	if err := h.send(c); err != nil {
		h.t.Fatal(err)
	}
	h.live[c.ID] = c
}

// failedAdd brings another conflist, and is refused for a port, or fails late at a route.
func (h *history) failedAdd() {
	n := h.changed(*pick(h.dice, h.networks))
	routes, refusal := `{"dst": "10.9.0.0/16", "gw": "203.0.113.1"}`, "203.0.113.1"
	holder, conflict := h.tenant()
	if conflict = conflict && h.dice.IntN(2) == 0; conflict {
		routes, refusal = "", "is published by"
	}
	c := h.applicant(n, routes)
	if conflict {
		c.port = holder.port
	}
	h.note("ADD %s to %v, which fails with %q, and DEL", c.Name, n, refusal)
	wantCNIError(h.t, h.send(c), refusal)
	c.MustDel(c.conflist)
}

func (h *history) del() {
	if c, ok := h.tenant(); ok {
		h.note("DEL %s", c.Name)
		c.MustDel(c.conflist)
		delete(h.live, c.ID)
	}
}

func (h *history) changed(n historyNetwork) historyNetwork {
	n.subnet, n.settings = h.dice.IntN(2), pick(h.dice, historyChoices)
	return n
}

func (h *history) reconfigure() {
	n := pick(h.dice, h.networks)
	*n = h.changed(*n)
}

func (h *history) editPolicy() {
	policy := pick(h.dice, historyPolicies)
	h.note("the policies become [%s]", policy)
	h.host.WritePolicy("jobs.json", `{"policies": [`+policy+`]}`)
}

func (h *history) fault() {
	h.damaged = true
	script := pick(h.dice, []string{"nft flush ruleset", "iptables -F; ip6tables -F", "rm -rf /run/gangway", ""})
	if script != "" {
		h.note("%s", script)
		h.host.Sh("%s", script)
		h.host.DropForward()
	} else if c, ok := h.tenant(); ok {
		h.note("lose %s", c.Name)
		h.lose(c.Container)
		delete(h.live, c.ID)
	}
}

// compare checks that calls alone left nothing to mend, and that the rules are
// those that a repair writes into an empty ruleset.
func (h *history) compare() { h.compareAfter("nft flush ruleset") }

// compareWithoutRun leaves the repair nothing but the records. So each network
// first gets a container that has its present conflist.
func (h *history) compareWithoutRun() {
	for _, n := range h.networks {
		h.addTo(n)
	}
	h.compareAfter("nft flush ruleset; rm -r /run/gangway")
}

func (h *history) compareAfter(loss string) {
	h.note("repair, and compare with a repair after: %s", loss)
	if said := h.host.MustGangway("repair"); !h.damaged {
		wantNoText(h.t, said, "mended")
	}
	h.damaged = false
	grown := inAnyOrder(h.host.Snapshot())
	h.host.Sh("%s", loss)
	h.host.DropForward()
	h.host.MustGangway("repair")
	if afresh := inAnyOrder(h.host.Snapshot()); !slices.Equal(grown, afresh) {
		h.t.Errorf("the host depends on its history. As it grew, it has:\n%s\nAfresh, it has:\n%s", linesNotIn(afresh, grown), linesNotIn(grown, afresh))
	}
}

func linesNotIn(other, s rig.Snapshot) rig.Snapshot {
	return slices.DeleteFunc(slices.Clone(s), func(line string) bool { return slices.Contains(other, line) })
}

// inAnyOrder sorts a snapshot, as the kernel lists things in the order of their making.
// Each nft line gets the names of what it is in, and each rule its place in its chain.
// gangway's chains in iptables are lists of openings, in which the place means nothing.
// An admin chain is the operator's, and outlasts its network.
func inAnyOrder(s rig.Snapshot) (sorted rig.Snapshot) {
	var within []string
	place := 0
	for _, line := range s {
		switch {
		case !strings.HasPrefix(line, "nft "), strings.HasPrefix(line, "nft #"):
		case line == "nft }":
			within = within[:len(within)-1]
			continue
		case strings.HasSuffix(line, "{"):
			within, place = append(within, line[len("nft "):]), 0
		default:
			if !strings.HasPrefix(within[len(within)-1], "chain GANGWAY-") {
				place++
			}
			line = fmt.Sprintf("nft %s %03d %s", strings.Join(within, " "), place, line[len("nft "):])
		}
		sorted = append(sorted, line)
	}
	slices.Sort(sorted)
	return sorted.Without(":CNI-ADMIN -", "nft chain CNI-ADMIN {")
}
