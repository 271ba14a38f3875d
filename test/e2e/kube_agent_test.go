//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// A kubeStory is three nodes, of which node3 is on another LAN and joins late.
// Pods a and b are on node1, c on node2 and d on node3. b and d are in the
// namespace other.
type kubeStory struct {
	*kubeCluster
	lan                 *rig.LAN
	client              *rig.Node
	node1, node2, node3 *kubeNode
	nodes               []*kubeNode
	a, b, c, d          *rig.Node
	// service leads to pod a.
	service []rig.Target
}

func TestKubernetesAgent(t *testing.T) {
	for _, proxyMode := range []string{"iptables", "nftables"} {
		t.Run(proxyMode, func(t *testing.T) {
			lan := rig.NewLAN(t)
			s := &kubeStory{kubeCluster: newKubeCluster(t, lan, proxyMode), lan: lan, client: lan.Client("client")}
			for _, step := range []struct {
				name string
				run  func()
				// only names the one mode that runs a step in which kube-proxy has no part.
				only string
			}{
				{"one manifest", s.install, ""},
				{"a node joins", s.lateNode, ""},
				{"pod to pod", s.podToPod, ""},
				{"egress and hostPort", s.egressAndHostPort, ""},
				{"Services", s.services, ""},
				{"pod addresses are closed to the LAN", s.podAddressesAreClosed, ""},
				{"doctor and ls", s.doctor, ""},
				{"a hostPort that a host process holds", s.heldHostPort, "iptables"},
				{"the example pod", s.examplePod, "iptables"},
				{"bandwidth", s.bandwidth, "iptables"},
				{"NetworkPolicy", s.truthTables, ""},
				{"new pods under policy", s.newPods, "iptables"},
				{"a postStart hook", s.postStart, "iptables"},
				{"while the agent is down", s.agentDown, "iptables"},
				{"damage, with the API server lost", s.damage, "nftables"},
				{"a rolling upgrade", s.upgrade, "nftables"},
				{"policy switched off", s.policyOff, "nftables"},
				{"a change of pod range", s.rangeChange, "nftables"},
				{"a node changes its address", s.addressChange, "iptables"},
				{"removal", s.removal, "iptables"},
			} {
				if step.only == "" || step.only == proxyMode {
					began := time.Now()
					t.Log(step.name)
					step.run()
					t.Logf("took %v", time.Since(began).Round(100*time.Millisecond))
				}
			}
		})
	}
}

func (s *kubeStory) agentOn(n *kubeNode) string {
	s.t.Helper()
	return s.await("gangway-", "-n", "kube-system", "get", "pods", "--field-selector", "spec.nodeName="+n.Name, "-o", "jsonpath={.items[*].metadata.name}")
}

// awaitAgentSays waits until the agent's answer at path holds want.
func (n *kubeNode) awaitAgentSays(path, want string) {
	n.t.Helper()
	rig.Eventually(n.t, kubePatience, func() error {
		if out := n.Try("curl", "-sS", "--noproxy", "*", "--max-time", "5", "http://127.0.0.1:9642"+path); !strings.Contains(out.Stdout, want) {
			return fmt.Errorf("%s of the agent on %s lacks %q: %v", path, n.Name, want, out)
		}
		return nil
	})
}

func (s *kubeStory) install() {
	s.node1, s.node2 = s.agentNode(s.lan.Host, "node1"), s.agentNode(s.lan.Host, "node2")
	s.nodes = []*kubeNode{s.node1, s.node2}
	const other = kubeConfDir + "/05-other.conflist"
	s.node2.WriteFile(other, rig.Chain("1.0.0", "other", `{"type": "other"}`))
	s.join(s.node1, 1)
	s.join(s.node2, 2)
	if s.proxyMode == "nftables" {
		s.helm("install")
	} else {
		s.kubectl("", "apply", "-f", manifestPath(s.t))
	}

	s.node2.awaitAgentSays("/readyz", other+" sorts before 10-gangway.conflist")
	if made := s.node2.Snapshot().Matching("gangway", "route 10.244."); len(made) > 0 {
		s.t.Errorf("beside another plugin's conflist, the agent made:\n%v", made)
	}
	s.node2.Run("rm", other)
	s.awaitAgents(s.nodes...)

	s.create("apiVersion: v1\nkind: Namespace\nmetadata: {name: other, labels: {team: blue}}\n")
	s.createPod("a", s.node1, 7001)
	s.createPod("c", s.node2, 7001)
	s.await("default", "-n", "other", "get", "serviceaccount", "default")
	s.createPod("other/b", s.node1, 0)
	s.a, s.b, s.c = s.awaitPod("a", s.node1), s.awaitPod("other/b", s.node1), s.awaitPod("c", s.node2)
	s.expectIn(s.a, 1)
	s.expectIn(s.c, 2)
}

func (s *kubeStory) helm(verb string, flags ...string) {
	s.t.Helper()
	s.host.Run("env", append([]string{"HOME=/run/helm", "helm", verb, "gangway", chartPath(s.t), "--namespace", "kube-system", "--kubeconfig", s.kubeconfig}, flags...)...)
}

func (s *kubeStory) expectIn(pod *rig.Node, number int) {
	s.t.Helper()
	if subnets := kubeSubnets(number); !subnets[0].Contains(pod.IPv4) || !subnets[1].Contains(pod.IPv6) {
		s.t.Fatalf("pod %s has %v, want addresses in %v", pod.Name, pod.Addrs(), subnets)
	}
}

// joinWithoutImage shows that a node asks nobody for the privileged image.
func (s *kubeStory) joinWithoutImage(n *kubeNode, number int) {
	n.Sh("ctr -n k8s.io images rm $(ctr -n k8s.io images ls -q | grep /gangway:)")
	s.join(n, number)
	s.await("ErrImageNeverPull", "-n", "kube-system", "get", "pods", "--field-selector", "spec.nodeName="+n.Name)
	n.importImage(testImage(s.t, "image.tar"))
}

func (s *kubeStory) lateNode() {
	s.node3 = s.agentNode(s.lan.RemoteHost, "node3")
	s.nodes = append(s.nodes, s.node3)
	if s.proxyMode == "iptables" {
		s.joinWithoutImage(s.node3, 3)
	} else {
		s.join(s.node3, 3)
	}
	s.awaitAgents(s.nodes...)
	s.service = s.expose("anywhere", s.a, 30080, "type: NodePort")
	s.client.ReachesAll(s.node3.Port(30080), "a") // though it has had no pod
	if log := s.kubectl("", "-n", "kube-system", "logs", s.agentOn(s.node3)); strings.Contains(log, "has no owner") {
		s.t.Errorf("the agent on node3 undoes its own work:\n%s", log)
	}

	s.createPod("other/d", s.node3, 0)
	s.d = s.awaitPod("other/d", s.node3)
	s.node1.awaitAgentSays("/metrics", `gangway_agent_routes{via="tunnel"} 2`)
}

// keepTalking holds connections open between pods, over the link and the tunnel,
// and returns a check that none was dropped meanwhile.
func (s *kubeStory) keepTalking() (check func()) {
	stop, ended := make(chan struct{}), make(chan error, 4)
	for _, from := range []*rig.Node{s.c, s.d} {
		for _, addr := range s.a.Addrs() {
			conn := from.Dial(rig.TCP(addr, kubePodPort))
			go func() {
				for {
					_, err := conn.Ask(kubePatience)
					select {
					case <-stop:
					case <-time.After(50 * time.Millisecond):
						if err == nil {
							continue
						}
					}
					ended <- err
					return
				}
			}()
		}
	}
	return func() {
		s.t.Helper()
		close(stop)
		for range cap(ended) {
			if err := <-ended; err != nil {
				s.t.Errorf("an open connection: %v", err)
			}
		}
	}
}

func (s *kubeStory) damage() {
	s.enforce(onlyCAndD)
	s.host.Run("iptables", "-A", "INPUT", "-i", rig.Uplink, "-j", "DROP")
	for _, harm := range []string{
		"ip route flush proto 103; ip -6 route flush proto 103",
		"ip link del gw.tunnel",
		fmt.Sprintf(`ip link set eth0 down; ip link set eth0 up; ip addr add %s/64 dev eth0 nodad
			ip route add default via %s; ip route add default via %s`, s.node1.IPv6, s.lan.Router.IPv4, s.lan.Router.IPv6),
		// kube-proxy's tables would not come back for a while.
		`nft list tables | grep gangway | while read -r table; do nft delete $table; done; iptables -F GANGWAY-FORWARD`,
	} {
		s.node1.Run("sh", "-ec", harm)
		s.awaitTruth(onlyCAndD)
	}
	s.client.Blocked(s.b.Port(kubePodPort)...)
	s.host.Run("iptables", "-D", "INPUT", "-i", rig.Uplink, "-j", "DROP")
}

// upgrade keeps the policy that damage left.
func (s *kubeStory) upgrade() {
	for _, node := range s.nodes {
		node.importImage(testImage(s.t, "image-next.tar"))
	}
	version := strings.Fields(s.node1.MustGangway("version"))[1] + "-next"
	check := s.keepTalking()
	s.helm("upgrade", "--set", "image.tag="+strings.TrimPrefix(version, "v"), "--set", fmt.Sprintf("flags.ingress-cidr={%s/32,%s/128}", s.client.IPv4, s.client.IPv6))
	s.awaitAgents(s.nodes...)
	check()
	for _, node := range s.nodes {
		if got := node.Run(kubeBinDir+"/gangway", "version"); !strings.Contains(got, version) {
			s.t.Errorf("%s has %s, want %s", node.Name, got, version)
		}
		if log := s.kubectl("", "-n", "kube-system", "logs", s.agentOn(node)); strings.Contains(log, "changed routes") {
			s.t.Errorf("the new agent on %s did not keep the routes:\n%s", node.Name, log)
		}
	}
	s.awaitTruth(onlyCAndD)
	s.client.ReachesAll(s.b.Port(kubePodPort), "b") // by --ingress-cidr
}

func (s *kubeStory) policyOff() {
	s.kubectl("", "-n", "kube-system", "patch", "daemonset", "gangway", "--type=json", "-p", `[
		{"op": "replace", "path": "/spec/updateStrategy/rollingUpdate/maxUnavailable", "value": "100%"},
		{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--network-policy=false"}]`)
	s.awaitTruth(noPolicy)
	s.awaitAgents(s.nodes...)
	if left := s.node1.Snapshot().Matching("gangway_kube"); len(left) > 0 {
		s.t.Errorf("node1 still has %v", left)
	}
}

func (s *kubeStory) rangeChange() {
	check := s.keepTalking()
	s.kubectl("", "delete", "node", "node1")
	s.register(s.node1, 7)
	rig.Eventually(s.t, kubePatience, func() error {
		return kubeError(s.node1.Try("grep", `"subnet": "10.244.7.0/24"`, kubeConfDir+"/10-gangway.conflist"))
	})
	s.awaitAgents(s.nodes...)
	s.createPod("e", s.node1, 7003)
	e := s.awaitPod("e", s.node1)
	s.expectIn(e, 7)
	check()
	s.meet(s.a, s.c, s.d, e)
	s.seenAs(s.node1.Node, s.a, s.lan.Internet.Port(443), s.lan.Internet)
	s.client.ReachesAll(s.node1.Port(7001), "a")
	s.client.ReachesAll(s.node3.Port(30080), "a")

	// The old pods' DEL carries the new conflist, and must leave the new pod alone.
	s.a.Release()
	s.b.Release()
	s.kubectl("", "delete", "pods", "-A", "-l", "app in (a, b)", "--timeout", kubePatience.String())
	s.awaitNoRoute(s.node2, kubeSubnets(1))
	s.meet(s.c, s.d, e)
	s.client.ReachesAll(s.node1.Port(7003), "e")
}

func (s *kubeStory) addressChange() {
	n, next := s.node3, netip.MustParseAddr("203.0.113.99")
	n.Sh(`kill -KILL $(busybox pidof kubelet)
		ip addr del %s/24 dev eth0; ip addr add %s/24 dev eth0; ip route add default via 203.0.113.1`, n.IPv4, next)
	n.IPv4 = next
	n.startKubelet("--kubeconfig", s.kubeconfig)
	s.awaitTruth(noPolicy)
	s.meet(s.a, s.c, s.d)
	s.awaitAgents(s.nodes...)
}

func (s *kubeStory) awaitNoRoute(n *kubeNode, subnets []netip.Prefix) {
	s.t.Helper()
	rig.Eventually(s.t, kubePatience, func() error {
		if left := n.Sh("ip route show root %s; ip -6 route show root %s", subnets[0], subnets[1]); left != "" {
			return fmt.Errorf("%s still has %s", n.Name, left)
		}
		return nil
	})
}

func (s *kubeStory) removal() {
	s.node1.expectPodTraces()
	for _, pod := range []*rig.Node{s.a, s.b, s.c, s.d} {
		pod.Release()
	}
	s.create(onlyCAndD.manifest(s))
	s.kubectl("", "delete", "pods", "-A", "-l", "app", "--timeout", kubePatience.String())
	s.kubectl("", "delete", "node", "node2")
	s.awaitNoRoute(s.node1, kubeSubnets(2))

	s.kubectl("", "delete", "--cascade=foreground", "-f", manifestPath(s.t), "--timeout", kubePatience.String())
	s.node1.expectNothingLeft()
	s.node3.expectNothingLeft()
}
