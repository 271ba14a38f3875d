package test

import (
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestNeedsAgentKeepsPodsFromStartingOpen(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(ipamDual, `"needsAgent": true`)
	s.host.Sh("nft add table inet gangway_nodes")
	old := s.attach("old", conflist)

	s.host.Sh("nft flush ruleset")
	s.host.MustGangway("repair")
	pod, before := s.host.Container("pod"), s.host.Snapshot()
	if _, err := pod.Add(conflist); rig.Code(err) != types.ErrTryAgainLater || !strings.Contains(err.Error(), "gangway-agent") {
		t.Fatalf("got %v, want a refusal that names the agent", err)
	}
	s.host.Unchanged(before)
	old.MustCheck(conflist)
	old.MustDel(conflist)

	s.host.Sh("nft add table inet gangway_nodes")
	pod.MustAdd(conflist)
	pod.ReachesAll(s.internet.Port(443), "internet")
}

func TestNeedsAgentEndsTheFlowsOfAnAddressesLastPod(t *testing.T) {
	s := newSite(t)
	s.host.Sh("nft add table inet gangway_nodes")
	for conflist, inherits := range map[string]bool{mynetWith(ipamSingle): true, mynetWith(ipamSingle, `"needsAgent": true`): false} {
		name := map[bool]string{true: "plain", false: "guarded"}[inherits]
		first := s.attach(name+"1", conflist)
		for _, addr := range s.internet.Addrs() {
			if _, err := first.Dial(rig.UDP(addr, 443)).Ask(10 * time.Second); err != nil {
				t.Fatal(err)
			}
		}
		first.MustDel(conflist)
		second := s.attach(name+"2", conflist)
		for _, addr := range second.Addrs() {
			if flows := s.host.Run("conntrack", "-L", "-p", "udp", "-s", addr.String()); (flows != "") != inherits {
				t.Errorf("%s: %s has the flows %q", name, addr, flows)
			}
		}
		second.MustDel(conflist)
	}
}
