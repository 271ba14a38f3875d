package test

import (
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

var (
	modelRuns  = flag.Int("runs", 2, "how many seeds the model test runs")
	modelSteps = flag.Int("steps", 60, "how many steps each run of the model test takes")
)

// Few of everything, so that the steps collide.
const (
	modelIDs, modelPorts, modelSubnets = 7, 6, 3
	// modelRange is the number of addresses in a subnet's range.
	modelRange = 3
)

// A modelNetwork is a conflist as it stands on disk.
type modelNetwork struct {
	number, subnet int
	settings       string
}

// bystanders is a network that no tenant is on.
var bystanders = modelNetwork{number: 9}

func (n modelNetwork) name() string { return fmt.Sprint("net", n.number) }

func (n modelNetwork) conflist() string {
	return rig.Conflist(n.name(), fmt.Sprintf(`%[1]s "ipam": {"ranges": [
		[{"subnet": "172.2%[2]d.%[3]d.0/24", "rangeEnd": "172.2%[2]d.%[3]d.%[4]d"}], [{"subnet": "fd00:2%[2]d:%[3]d::/64"}]]}`,
		n.settings, n.number, n.subnet, 1+modelRange))
}

// A tenant is a container that the model holds to be attached.
type tenant struct {
	*rig.Container
	network modelNetwork
	port    int
}

// model is what the host must be like, and the steps that change both.
type model struct {
	*site
	dice     *rand.Rand
	networks []modelNetwork
	live     map[string]tenant
	made     int
	story    []string
}

func TestModel(t *testing.T) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+uint64(*modelRuns); seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := &model{site: newSite(t), dice: rand.New(rand.NewPCG(seed, 0)), networks: []modelNetwork{{number: 0}, {number: 1}}, live: map[string]tenant{}}
			t.Cleanup(func() {
				if t.Failed() {
					t.Logf("the steps:\n%s", strings.Join(m.story, "\n"))
				}
			})
			steps := []func(){
				m.add, m.add, m.add, m.add, m.add, m.add, m.killedAdd, m.killedAdd, m.killedAdd, m.del, m.del, m.killedDel, m.killedDel,
				m.loseNamespace, m.loseNamespace, m.reboot, m.flush, m.flush, m.wipe, m.reconfigure, m.reconfigure, m.collect,
				m.disturbedAdd, m.disturbedAdd, m.disturbedAdd, m.disturbedDel,
			}
			for range *modelSteps {
				steps[m.dice.IntN(len(steps))]()
				if m.check(); t.Failed() {
					t.FailNow()
				}
			}
			m.finish()
		})
	}
}

// note keeps the story for a run that fails.
func (m *model) note(format string, args ...any) {
	m.story = append(m.story, fmt.Sprintf(format, args...))
}

func (m *model) pickID() string { return fmt.Sprint("id", m.dice.IntN(modelIDs)) }

func (m *model) tenants() (all []tenant) {
	for _, id := range slices.Sorted(maps.Keys(m.live)) {
		all = append(all, m.live[id])
	}
	return all
}

// applicant makes a container, and says why its ADD must fail, if it must.
func (m *model) applicant() (a tenant, refusal string) {
	m.made++
	id := m.pickID()
	a = tenant{m.reborn(id, fmt.Sprint(id, "-", m.made)), m.networks[m.dice.IntN(len(m.networks))], 8000 + m.dice.IntN(modelPorts)}
	others := m.tenants()
	sameRange := slices.DeleteFunc(slices.Clone(others), func(o tenant) bool {
		return o.network.number != a.network.number || o.network.subnet != a.network.subnet
	})
	switch {
	case m.live[id].Container != nil:
		refusal = "already attached"
	case len(sameRange) == modelRange:
		refusal = "is full"
	case slices.ContainsFunc(others, func(o tenant) bool { return o.port == a.port }):
		refusal = "is published by"
	}
	return a, refusal
}

func (a tenant) add() error {
	return outlastKernel(func() error { _, err := a.Add(a.network.conflist(), rig.Publish(a.port, 80)); return err })
}

func (m *model) add() { m.admit(m.applicant()) }

func (m *model) admit(a tenant, refusal string) {
	m.note("ADD %s to %v with port %d; refusal %q", a.Name, a.network, a.port, refusal)
	if refusal != "" {
		_, err := a.Add(a.network.conflist(), rig.Publish(a.port, 80))
		wantCNIError(m.t, err, refusal)
		a.Destroy()
	} else if err := a.add(); err != nil {
		m.t.Fatal(err)
	} else {
		m.live[a.ID] = a
	}
}

// kill ends a call at a moment that may lie anywhere in a usual one, or in one that repairs.
func (m *model) kill(call rig.Call) {
	delay := time.Duration(float64(2*time.Millisecond) * math.Pow(40, m.dice.Float64()))
	m.note("kill %s %s after %v", call.Command, call.ContainerID, delay)
	m.killAfter(call, delay)
}

func (m *model) killedAdd() {
	a, refusal := m.applicant()
	if refusal != "" {
		m.admit(a, refusal)
		return
	}
	m.note("%s is for %v with port %d", a.Name, a.network, a.port)
	m.kill(a.Call("ADD", a.network.conflist(), rig.Publish(a.port, 80)))
	switch m.dice.IntN(3) {
	case 0:
		m.note("DEL %s", a.ID)
		m.mustInvoke(bareDel(a.ID))
		a.Destroy()
	case 1:
		m.note("lose %s", a.Name)
		a.Destroy()
	default:
		m.note("ADD %s again", a.Name)
		m.addAgain(a.Container, a.network.conflist(), rig.Publish(a.port, 80))
		m.live[a.ID] = a
	}
}

// del may be for an ID that is dead, or was never attached.
func (m *model) del() {
	id := m.pickID()
	m.note("DEL %s", id)
	m.mustInvoke(bareDel(id))
	m.forget(id)
}

// killedDel leaves the rest to a later DEL, or to whoever wants what is left.
func (m *model) killedDel() {
	id := m.pickID()
	m.kill(bareDel(id))
	m.forget(id)
}

func (m *model) loseNamespace() {
	id := m.pickID()
	m.note("lose %s", id)
	m.forget(id)
}

func (m *model) forget(id string) {
	if gone, ok := m.live[id]; ok {
		gone.Destroy()
		delete(m.live, id)
	}
}

// reboot brings some of the containers back, in any order, and each must get its address.
func (m *model) reboot() {
	m.note("reboot")
	before := m.tenants()
	m.host.Reboot()
	m.host.DropForward()
	clear(m.live)
	for _, i := range m.dice.Perm(len(before)) {
		old := before[i]
		if network := m.networks[old.network.number]; network.subnet == old.network.subnet && m.dice.IntN(4) > 0 {
			back := tenant{m.reborn(old.ID, old.Name), network, old.port}
			m.admit(back, "")
			wantAddrs(m.t, back.Container, old.IPv4.String(), old.IPv6.String())
		}
	}
}

func (m *model) flush() {
	script := []string{"nft flush ruleset", "iptables -F; ip6tables -F"}[m.dice.IntN(2)]
	m.note("%s", script)
	m.host.Sh("%s", script)
	m.host.DropForward()
	m.mend()
}

func (m *model) wipe() {
	m.note("%s", wipeState)
	m.host.Sh(wipeState)
	m.mend()
}

// disturb flushes the ruleset or wipes the state in the middle of a call, which must still succeed.
func (m *model) disturb(call rig.Call) {
	n := int(math.Pow(200, m.dice.Float64()))
	script := []string{"nft flush ruleset", "iptables -F; ip6tables -F", wipeState}[m.dice.IntN(3)]
	m.note("%s %s, with %q before its netlink request %d", call.Command, call.ContainerID, script, n)
	paused := m.host.StartPaused(m.host.Command(call), rig.NetlinkRequest, n)
	m.host.Sh("%s", script)
	m.host.DropForward()
	if out := paused.Finish(); out.ExitCode != 0 {
		m.t.Fatalf("%s %s: %v", call.Command, call.ContainerID, out)
	}
}

func (m *model) disturbedAdd() {
	a, refusal := m.applicant()
	if refusal != "" {
		m.admit(a, refusal)
		return
	}
	m.note("%s is for %v with port %d", a.Name, a.network, a.port)
	m.awaitLost()
	m.disturb(a.Call("ADD", a.network.conflist(), rig.Publish(a.port, 80)))
	a.IPv4, a.IPv6 = addressesInside(a.Container)
	m.live[a.ID] = a
	m.mend()
}

// awaitLost waits for the veths of lost namespaces to go, as a paused ADD cannot be sent again.
func (m *model) awaitLost() {
	rig.Eventually(m.t, kernelPatience, func() error {
		if veths := m.host.Node.Snapshot().Matching("link vethg"); len(veths) > len(m.live) {
			return fmt.Errorf("%d containers live, and the host has %v", len(m.live), veths)
		}
		return nil
	})
}

func (m *model) disturbedDel() {
	id := m.pickID()
	m.disturb(bareDel(id))
	m.forget(id)
	m.mend()
}

// mend is a repair, or an ADD that has nothing to do with the tenants. Either may first be killed.
func (m *model) mend() {
	m.made++
	c, conflist := m.reborn("passer", fmt.Sprint("passer", m.made)), bystanders.conflist()
	defer c.Destroy()
	if m.dice.IntN(2) == 0 {
		m.kill(c.Call("ADD", conflist))
		m.mustInvoke(bareDel(c.ID))
	}
	if m.dice.IntN(2) == 0 {
		m.note("repair")
		m.host.MustGangway("repair")
		return
	}
	m.note("ADD and DEL on another network")
	c.MustAdd(conflist)
	c.MustDel(conflist)
}

func (m *model) reconfigure() {
	n := &m.networks[m.dice.IntN(len(m.networks))]
	n.subnet = m.dice.IntN(modelSubnets)
	n.settings = []string{"", `"macspoofchk": true,`, `"portIsolation": true,`, `"markMasqBit": 12, "mtu": 1400,`}[m.dice.IntN(4)]
	m.note("the conflist becomes %v", *n)
}

func (m *model) collect() {
	m.note("gc")
	m.host.MustGangway("gc")
}

// check holds after every step: each tenant is reached, and is the only owner of its addresses and port.
func (m *model) check() {
	table, owners := "", map[netip.Addr]string{}
	if len(m.live) > 0 {
		table = m.host.Nft("table", "inet", "gangway")
	}
	for _, c := range m.tenants() {
		m.wantWorking(c.Container, c.port)
		for _, addr := range c.Addrs() {
			if owners[addr] != "" {
				m.t.Errorf("%s and %s both have %s", owners[addr], c.Name, addr)
			}
			owners[addr] = c.Name
			wantText(m.t, m.host.ReadFile(fmt.Sprintf("/var/lib/cni/networks/%s/%s", c.network.name(), addr)), c.ID+"\r\neth0")
			if leads := strings.Count(table, fmt.Sprintf(": %s . ", addr)); leads != 2 {
				m.t.Errorf("%d ports lead to %s at %s, want its own in TCP and UDP:\n%s", leads, c.Name, addr, table)
			}
		}
	}
}

// finish sends a DEL for every ID. The host must then be like one that has only
// ever had one container on each network.
func (m *model) finish() {
	for i := range modelIDs {
		m.mustInvoke(bareDel(fmt.Sprint("id", i)))
	}
	wantNoText(m.t, m.host.Snapshot().String(), "vethg", "file ")
	var hosts []rig.Snapshot
	for _, m.host = range []*rig.Host{m.lan.Host("pristine"), m.host} {
		m.host.DropForward()
		m.idleWith(bystanders.conflist())
		m.idleWith(m.networks[0].conflist())
		hosts = append(hosts, m.idleWith(m.networks[1].conflist()))
	}
	wantSameFacts(m.t, hosts[0], hosts[1])
}
