package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// These are the steps in docs/state.md.
func TestGoingBackToTheFirstRelease(t *testing.T) {
	u := newUpgrade(t, false)
	u.host.MustGangway("install", "--dir", upgradeBin)
	newer := u.attach("newer", u.open, rig.Publish(5050, 80), tcpOn(u.host.IPv4.String(), 5051))
	policy := "all.json"
	u.host.WritePolicy(policy, `{"policies": [{"name": "all", "select": {"namespace": "other"}, "ingress": []}]}`)
	u.repair()
	u.host.Run("rm", rig.PolicyDir+"/"+policy)
	u.repair()

	u.host.Run(rig.Released(t), "install", "--dir", upgradeBin)
	u.host.Run(upgradeBin+"/gangway", "repair")
	u.add()
	u.wantUndisturbed("going back")
	u.wantWorking(newer, 5050)
	u.client.Reaches(rig.TCP(u.host.IPv4, 5051), "newer")
	u.check()
	newer.MustDel(u.open)
	u.wantNoTraceOf(newer)
	wantText(t, u.host.Run(upgradeBin+"/gangway", "repair"), "nothing to mend")
}
