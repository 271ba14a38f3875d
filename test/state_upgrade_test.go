package test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// An upgrade is a host on which release 0.1.0 attached containers, which have
// connections open.
type upgrade struct {
	*site
	// open has macspoofchk and admits friend. closed keeps its containers apart.
	open, closed string
	// narrow says that the LAN's other machines are kept from open's addresses.
	narrow bool

	friend                    *rig.Node
	web, forger, leaver, a, b *rig.Container
	connections               map[string]*rig.Conn
}

const upgradeBin = "/run/cni/bin"

func newUpgrade(t *testing.T, dropIn bool) *upgrade {
	u := &upgrade{site: newSite(t), narrow: !dropIn, connections: map[string]*rig.Conn{}}
	u.friend = u.lan.Client("friend")
	const closedIPAM = `"ipam": {"type": "host-local", "ranges": [[{"subnet": "172.23.0.0/24"}], [{"subnet": "fd00:23::/64"}]]}`
	if dropIn {
		u.open = chainOf(`{"type": "bridge", "isGateway": true, "ipMasq": true, "macspoofchk": true, `+hostLocalDual+`}`, firewallEntry, portmapEntry)
		u.closed = rig.Chain("1.1.0", "closed", `{"type": "bridge", "bridge": "closed0", "isDefaultGateway": true, "ipMasq": true, `+closedIPAM+`}`,
			`{"type": "firewall", "ingressPolicy": "isolated"}`, portmapEntry)
	} else {
		u.open = mynetWith(ipamDual, fmt.Sprintf(`"macspoofchk": true, "ingressCIDRs": ["%s/32", "%s/128"]`, u.friend.IPv4, u.friend.IPv6))
		u.closed = rig.Conflist("closed", `"portIsolation": true, `+closedIPAM)
	}
	u.host.CNIPath = []string{upgradeBin}
	u.host.Run(rig.Released(t), "install", "--dir", upgradeBin, fmt.Sprint("--drop-in=", dropIn))

	u.web = u.attach("web", u.open, rig.Publish(8080, 80), tcpOn(u.host.IPv4.String(), 8081))
	u.forger, u.leaver = u.attach("forger", u.open), u.attach("leaver", u.open, rig.Publish(7070, 80))
	u.a, u.b = u.attach("a", u.closed, rig.Publish(9090, 80)), u.attach("b", u.closed)
	u.wantEgress(u.forger)
	u.forger.Run("ip", "link", "set", "eth0", "address", "02:00:00:00:22:99")
	routeVia(u.friend, u.host.Node, u.web.Addrs()...)
	routeVia(u.client, u.host.Node, u.web.Addrs()...)

	u.connect(u.client, "web", u.host.Port(8080))
	u.connect(u.client, "a", u.host.Port(9090))
	u.connect(u.host.Node, "web", rig.Targets(8080, rig.Localhost4))
	u.connect(u.web.Node, "internet", u.internet.Port(443))
	u.connect(u.b.Node, "internet", u.internet.Port(443))
	if u.narrow {
		u.connect(u.friend, "web", u.web.Port(80))
	}
	return u
}

func (u *upgrade) connect(from *rig.Node, to string, targets []rig.Target) {
	u.t.Helper()
	from.ReachesAll(targets, to)
	for _, target := range targets {
		u.connections[fmt.Sprintf("%s to %s at %v", from.Name, to, target)] = from.Dial(target)
	}
}

// wantUndisturbed checks the open connections, new ones, and all that must stay blocked.
func (u *upgrade) wantUndisturbed(after string) {
	u.t.Helper()
	for name, conn := range u.connections {
		if _, err := conn.Ask(10 * time.Second); err != nil {
			u.t.Fatalf("after %s, the connection of %s: %v", after, name, err)
		}
	}
	u.wantWorking(u.web, 8080)
	u.wantWorking(u.a, 9090)
	u.client.Reaches(rig.TCP(u.host.IPv4, 8081), "web")
	u.host.ReachesAll(u.b.Port(80), "b")
	u.a.Blocked(u.b.Port(80)...)
	u.forger.Blocked(slices.Concat(u.web.Port(80), u.internet.Port(443))...)
	if u.narrow {
		u.friend.ReachesAll(u.web.Port(80), "web")
		u.client.Blocked(u.web.Port(80)...)
	}
	if u.t.Failed() {
		u.t.Fatalf("that was after %s", after)
	}
}

func (u *upgrade) add() {
	next := u.attach("next", u.open, rig.Publish(6060, 80))
	u.wantWorking(next, 6060)
	next.ReachesAll(u.web.Port(80), "web")
	_, err := u.host.Container("late").Add(u.closed, rig.Publish(8080, 80))
	wantCNIError(u.t, err, "8080", "container web")
}

func (u *upgrade) check() {
	u.web.MustCheck(u.open, rig.Publish(8080, 80))
	u.a.MustCheck(u.closed, rig.Publish(9090, 80))
}

func (u *upgrade) repair() { u.host.MustGangway("repair") }

func (u *upgrade) del() {
	u.leaver.MustDel(u.open)
	u.wantNoTraceOf(u.leaver)
}

// Any verb may be the new release's first, and so meet the old rules untouched.
func TestUpgradeFromTheFirstReleaseKeepsConnections(t *testing.T) {
	t.Parallel()
	verbs := []struct {
		name string
		run  func(*upgrade)
	}{{"ADD", (*upgrade).add}, {"CHECK", (*upgrade).check}, {"repair", (*upgrade).repair}, {"DEL", (*upgrade).del}}
	for as, dropIn := range map[string]bool{"as gangway": false, "under the names": true} {
		for first := range verbs {
			t.Run(fmt.Sprintf("%s, %s first", as, verbs[first].name), func(t *testing.T) {
				u := newUpgrade(t, dropIn)
				u.host.MustGangway("install", "--dir", upgradeBin)
				u.host.Run("cmp", rig.Gangway(t), upgradeBin+"/"+map[bool]string{false: "gangway", true: "portmap"}[dropIn])
				for i, verb := range slices.Concat(verbs[first:], verbs[:first]) {
					verb.run(u)
					if i == 0 || i == len(verbs)-1 {
						u.wantUndisturbed(verb.name)
					}
				}
				wantText(t, u.host.MustGangway("repair"), "nothing to mend")

				for _, id := range []string{"web", "forger", "a", "b", "next", "late"} {
					u.mustInvoke(bareDel(id))
				}
				if left := u.host.Snapshot().Matching("vethg", "file "); len(left) > 0 {
					t.Errorf("left after the last DEL:\n%s", left)
				}
			})
		}
	}
}
