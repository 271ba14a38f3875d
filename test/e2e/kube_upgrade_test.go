//go:build e2e && upgrade

package e2e

import (
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// Nodes a and b share a LAN, and c needs the tunnel. They are upgraded one at a time.
func TestUpgradeOfTheAgent(t *testing.T) {
	lan := rig.NewLAN(t)
	control := lan.Host("control")
	api := control.StartAPIServer(func(argv ...string) { control.Start(exec.Command(argv[0], argv[1:]...)) }, "--disable-admission-plugins", "ServiceAccount")
	nodes := []*rig.KubeNode{api.Register(lan.Host("a"), 1), api.Register(lan.Host("b"), 2), api.Register(lan.RemoteHost("c"), 3)}
	kubeMust(t, api.Send(http.MethodPost, "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", `{"metadata": {"name": "closed"}, "spec": {
		"podSelector": {"matchLabels": {"app": "closed"}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "pod-c"}}}]}]}}`))
	release := filepath.Dir(rig.Released(t, "0.2.0"))
	addPod := func(n *rig.KubeNode, name string) *rig.Container {
		pod := n.AddPod(name)
		pod.Serve(80)
		kubeMust(t, api.Send(http.MethodPatch, "/api/v1/namespaces/default/pods/"+name+"/status",
			fmt.Sprintf(`{"status": {"podIPs": [{"ip": %q}, {"ip": %q}]}}`, pod.IPv4, pod.IPv6)))
		return pod
	}
	var pods []*rig.Container
	for _, n := range nodes {
		n.DropForward()
		n.SetSysctl("ipv4/conf/all/rp_filter", "1")
		n.Serve(80)
		n.CNIPath, n.Agent = []string{release}, filepath.Join(release, "gangway-agent")
		n.RunAgent()
		pods = append(pods, addPod(n, "pod-"+n.Name))
	}
	closed := addPod(nodes[0], "closed")

	type way struct{ from, to *rig.Node }
	ways := []way{{pods[2].Node, closed.Node}}
	for i, pod := range pods {
		for j, other := range pods {
			if i != j {
				ways = append(ways, way{pod.Node, other.Node}, way{nodes[i].Node, other.Node}, way{pod.Node, nodes[j].Node})
			}
		}
	}
	var open []func() error
	for _, w := range ways {
		w.from.ReachesAll(w.to.Port(80), w.to.Name)
		for _, target := range w.to.Port(80) {
			conn := w.from.Dial(target)
			open = append(open, func() error {
				if _, err := conn.Ask(kubePatience); err != nil {
					return fmt.Errorf("the connection from %s to %s at %v: %w", w.from.Name, w.to.Name, target, err)
				}
				return nil
			})
		}
	}
	for _, n := range slices.Backward(nodes) {
		t.Log("upgrade", n.Name)
		n.CNIPath, n.Agent = nil, ""
		n.RunAgent()
		for _, ask := range open {
			kubeMust(t, ask())
		}
		for _, w := range ways {
			w.from.ReachesAll(w.to.Port(80), w.to.Name)
		}
		pods[1].Blocked(closed.Port(80)...)
	}
	for _, n := range nodes {
		if findings := n.Diagnose().Findings; len(findings) > 0 {
			t.Errorf("doctor on %s: %+v", n.Name, findings)
		}
		addPod(n, "new-"+n.Name).ReachesAll(pods[0].Port(80), "pod-a")
	}
}
