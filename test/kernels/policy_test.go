//go:build kernels

package kernels

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestPolicy(t *testing.T) {
	wantNotLoaded(t, "br_netfilter")
	host := rig.NewHost(t, "host")
	db := attach(host, "db", mynet, rig.Job("team-a", "db"))
	web := attach(host, "web", mynet, rig.Job("team-a", "web"))
	other := attach(host, "other", mynet, rig.Job("team-b", "other"))
	serveSCTP(t, db.Node, 80)
	serveSCTP(t, db.Node, 81)
	serveSCTP(t, other.Node, 81)
	wantSCTP(t, web.Node, db.Node, 80, "db")
	wantSCTP(t, other.Node, db.Node, 81, "db")
	wantSCTP(t, db.Node, other.Node, 81, "other")
	web.ReachesAll(db.Port(80), "db")

	t.Log("without br_netfilter")
	logging := []string{"nft_log", "nft_limit", "nfnetlink_log"}
	bar(t, logging...)
	host.WritePolicy("jobs.json", `{"policies": [{"name": "trial", "audit": true, "select": {}, "ingress": []}]}`)
	attach(host, "audited", mynet, rig.Job("team-a", "db")).ReachesAll(db.Port(80), "db")
	wantText(t, host.MustGangway("doctor"), "br_netfilter")
	host.WritePolicy("jobs.json", `{"policies": [{"name": "db", "select": {"namespace": "team-a", "job": "db"},
		"ingress": [{"from": [{"sameNamespace": true}], "ports": ["80/tcp", "81/sctp"]}],
		"egress": [{"to": [{"sameNamespace": true}], "ports": ["81/sctp"]}]}]}`)
	wantText(t, host.Gangway("repair").String(), "modprobe br_netfilter", "exit 1")
	if _, err := host.Container("late").Add(mynet, rig.Job("team-a", "db")); err == nil {
		t.Error("ADD succeeds with a policy that the kernel cannot enforce")
	} else {
		wantText(t, err.Error(), "modprobe br_netfilter")
	}
	other.Blocked(db.Port(80)...)
	web.ReachesAll(other.Port(80), "other")

	t.Log("with br_netfilter, and nothing to log with")
	host.Run("/modprobe", "br_netfilter") // it knows where the guest has its modules
	host.MustGangway("repair")
	web.ReachesAll([]rig.Target{rig.TCP(db.IPv4, 80), rig.TCP(db.IPv6, 80)}, "db")
	web.Blocked(rig.UDP(db.IPv4, 80), rig.UDP(db.IPv6, 80))
	other.Blocked(db.Port(80)...)
	serveSCTP(t, web.Node, 81)
	wantSCTP(t, web.Node, db.Node, 81, "db")
	wantSCTP(t, web.Node, db.Node, 80, "")
	wantSCTP(t, other.Node, db.Node, 81, "")
	wantSCTP(t, db.Node, web.Node, 81, "web")
	wantSCTP(t, db.Node, other.Node, 81, "")
	host.Diagnose().WantNone()

	for i := range logging {
		t.Log("without", logging[i:])
		bar(t, logging[i:]...)
		host.MustGangway("repair")
		wantText(t, host.Gangway("drops").String(), logging[i], "exit 1")
	}
	other.Blocked(db.Port(80)...)
	bar(t)
	host.MustGangway("repair")
	drops := host.Drops()
	other.Blocked(db.Port(80)...)
	drops.Await("refused team-b/other", "team-a/db", "port 80/tcp: ingress under db")
	host.Diagnose().WantNone()
}
