//go:build upgrade

package test

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// An upgrade is a host on which an earlier release attached containers, which
// have connections open.
type upgrade struct {
	*site
	// open has macspoofchk and admits friend. closed keeps its containers apart.
	open, closed string

	web, leaver, a *rig.Container
	webResult      []byte

	connections map[string]*rig.Conn
	// allowed are the new connections that must get through, and forbidden those that must not.
	allowed   []allowedWay
	forbidden map[*rig.Node][]rig.Target
}

type allowedWay struct {
	from    *rig.Node
	to      string
	targets []rig.Target
}

const (
	upgradeBin    = "/run/cni/bin"
	upgradePolicy = `{"policies": [
		{"name": "team", "select": {"namespace": "team"}, "ingress": [{"from": [{"sameNamespace": true}]}]},
		{"name": "db", "select": {"namespace": "team", "job": "db"}, "egress": []}]}`
)

func newUpgrade(t *testing.T, version string, dropIn bool) *upgrade {
	u := &upgrade{site: newSite(t), connections: map[string]*rig.Conn{}, forbidden: map[*rig.Node][]rig.Target{}}
	friend := u.lan.Client("friend")
	const closedIPAM = `"ipam": {"type": "host-local", "ranges": [[{"subnet": "172.23.0.0/24"}], [{"subnet": "fd00:23::/64"}]]}`
	if dropIn {
		u.open = chainOf(`{"type": "bridge", "isGateway": true, "ipMasq": true, "macspoofchk": true, `+hostLocalDual+`}`, firewallEntry, portmapEntry)
		u.closed = rig.Chain("1.1.0", "closed", `{"type": "bridge", "bridge": "closed0", "isDefaultGateway": true, "ipMasq": true, `+closedIPAM+`}`,
			`{"type": "firewall", "ingressPolicy": "isolated"}`, portmapEntry)
	} else {
		u.open = mynetWith(ipamDual, fmt.Sprintf(`"macspoofchk": true, "ingressCIDRs": ["%s/32", "%s/128"]`, friend.IPv4, friend.IPv6))
		u.closed = rig.Conflist("closed", `"portIsolation": true, `+closedIPAM)
	}
	u.host.CNIPath = []string{upgradeBin}
	u.host.Run(rig.Released(t, version), "install", "--dir", upgradeBin, fmt.Sprint("--drop-in=", dropIn))

	u.web = u.reborn("web", "web")
	result := u.web.MustAdd(u.open, rig.Job("default", "web"), rig.Publish(8080, 80), tcpOn(u.host.IPv4.String(), 8081))
	u.webResult, _ = json.Marshal(result)
	forger := u.job("forger", u.open)
	u.leaver, u.a = u.job("leaver", u.open, rig.Publish(7070, 80)), u.job("a", u.closed, rig.Publish(9090, 80))
	b := u.job("b", u.closed)
	u.wantEgress(forger)
	forger.Run("ip", "link", "set", "eth0", "address", "02:00:00:00:22:99")
	routeVia(friend, u.host.Node, u.web.Addrs()...)
	routeVia(u.client, u.host.Node, u.web.Addrs()...)
	if version != "0.1.0" { // which had no policies
		u.startTeam()
	}

	u.connect(u.client, "web", append(u.host.Port(8080), rig.TCP(u.host.IPv4, 8081)))
	u.connect(u.client, "a", u.host.Port(9090))
	u.connect(u.host.Node, "web", rig.Targets(8080, rig.Localhost4))
	u.connect(u.host.Node, "b", b.Port(80))
	u.connect(u.web.Node, "internet", u.internet.Port(443))
	u.connect(b.Node, "internet", u.internet.Port(443))
	u.forbid(u.a.Node, b.Port(80))
	u.forbid(forger.Node, slices.Concat(u.web.Port(80), u.internet.Port(443)))
	if !dropIn {
		u.connect(friend, "web", u.web.Port(80))
		u.forbid(u.client, u.web.Port(80))
	}
	return u
}

func (u *upgrade) job(name, conflist string, options ...rig.Option) *rig.Container {
	u.t.Helper()
	return u.attach(name, conflist, append(options, rig.Job("default", name))...)
}

// startTeam starts two jobs, and puts them under upgradePolicy.
func (u *upgrade) startTeam() {
	api := u.attach("api", u.open, rig.Job("team", "api"))
	db := u.attach("db", u.open, rig.Job("team", "db"), rig.Publish(5432, 80))
	u.wantWorking(db, 5432)
	u.web.ReachesAll(db.Port(80), "db")
	u.host.WritePolicy("team.json", upgradePolicy)
	u.host.Run(upgradeBin+"/gangway", "repair")

	u.connect(api.Node, "db", slices.Concat(db.Port(80), u.host.Port(5432)))
	u.connect(api.Node, "internet", u.internet.Port(443))
	u.forbid(u.web.Node, db.Port(80))
	u.forbid(u.client, u.host.Port(5432))
	u.forbid(db.Node, u.internet.Port(443))
}

func (u *upgrade) connect(from *rig.Node, to string, targets []rig.Target) {
	u.t.Helper()
	from.ReachesAll(targets, to)
	u.allowed = append(u.allowed, allowedWay{from, to, targets})
	for _, target := range targets {
		u.connections[fmt.Sprintf("%s to %s at %v", from.Name, to, target)] = from.Dial(target)
	}
}

func (u *upgrade) forbid(from *rig.Node, targets []rig.Target) {
	u.forbidden[from] = append(u.forbidden[from], targets...)
}

// wantUndisturbed checks the open connections, new ones, and all that must stay blocked.
func (u *upgrade) wantUndisturbed(when string) {
	u.t.Helper()
	defer func() {
		if u.t.Failed() {
			u.t.Fatalf("that was %s", when)
		}
	}()
	for name, conn := range u.connections {
		if _, err := conn.Ask(10 * time.Second); err != nil {
			u.t.Fatalf("the connection of %s: %v", name, err)
		}
	}
	for _, p := range u.allowed {
		p.from.ReachesAll(p.targets, p.to)
	}
	var probes sync.WaitGroup
	for from, targets := range u.forbidden {
		probes.Go(func() { from.Blocked(targets...) })
	}
	probes.Wait()
}

// wantNoGap runs the new release's first process, and holds it after each change
// to the rules for as long as the probes take.
func (u *upgrade) wantNoGap(first *exec.Cmd) {
	u.t.Helper()
	rules, changes := u.host.Nft("ruleset"), 0
	out := u.host.StartPaused(first, rig.NftTransaction, 1).FinishInSteps(func() {
		if now := u.host.Nft("ruleset"); now != rules {
			rules = now
			changes++
			u.wantUndisturbed(fmt.Sprintf("after change %d of the first call, with these rules:\n%s", changes, rules))
		}
	})
	if out.ExitCode != 0 {
		u.t.Fatalf("the first call: %v", out)
	}
	u.wantUndisturbed("after the first call")
}

// firstProcess returns what a verb starts first: under the reference's names, that is bridge.
func (u *upgrade) firstProcess(verb string) *exec.Cmd {
	switch verb {
	case "ADD":
		return u.host.Command(u.host.Container("first").Call(verb, u.open, rig.Job("default", "first")))
	case "CHECK":
		call := u.web.Call(verb, u.open)
		call.Stdin = strings.Replace(call.Stdin, "{", fmt.Sprintf(`{"prevResult": %s,`, u.webResult), 1)
		return u.host.Command(call)
	case "DEL":
		return u.host.Command(u.leaver.Call(verb, u.open))
	}
	return exec.Command(rig.Gangway(u.t), verb)
}

// wantEveryVerbToWork has the new release meet the old one's containers in each way.
func (u *upgrade) wantEveryVerbToWork() {
	u.leaver.MustDel(u.open)
	u.wantNoTraceOf(u.leaver)
	u.web.MustCheck(u.open, rig.Publish(8080, 80))
	u.a.MustCheck(u.closed, rig.Publish(9090, 80))

	next := u.job("next", u.open, rig.Publish(6060, 80))
	u.wantWorking(next, 6060)
	next.ReachesAll(u.web.Port(80), "web")
	_, err := u.host.Container("late").Add(u.closed, rig.Job("other", "late"), rig.Publish(8080, 80))
	wantCNIError(u.t, err, "8080", "container web")

	u.host.MustGangway("repair")
	wantText(u.t, u.host.MustGangway("repair"), "nothing to mend")
	u.wantUndisturbed("after every verb")
}

// Any verb may be the new release's first, and so meet the old rules untouched.
func TestUpgradeKeepsConnectionsAndOpensNoGap(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"0.1.0", "0.2.0"} {
		for as, dropIn := range map[string]bool{"as gangway": false, "under the names": true} {
			for _, verb := range []string{"ADD", "DEL", "CHECK", "repair"} {
				t.Run(fmt.Sprintf("from %s, %s, %s first", version, as, verb), func(t *testing.T) {
					u := newUpgrade(t, version, dropIn)
					u.host.MustGangway("install", "--dir", upgradeBin)
					u.host.Run("cmp", rig.Gangway(t), upgradeBin+"/"+map[bool]string{false: "gangway", true: "portmap"}[dropIn])
					u.wantNoGap(u.firstProcess(verb))
					u.wantEveryVerbToWork()

					for _, id := range []string{"web", "forger", "a", "b", "api", "db", "first", "next", "late"} {
						u.mustInvoke(bareDel(id))
					}
					if left := u.host.Snapshot().Matching("vethg", "file ").Without(`"vethg*"`, "/policy.json"); len(left) > 0 {
						t.Errorf("left after the last DEL:\n%s", left)
					}
				})
			}
		}
	}
}
