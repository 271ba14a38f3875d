//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// No test here is parallel: a cluster takes a small machine's every core.

func TestKubernetesStaticPod(t *testing.T) {
	lan := rig.NewLAN(t)
	node, client := newKubeNode(t, lan, "node1"), lan.Client("client")
	node.startContainerd("")
	node.startKubelet()
	// The conflist comes last, since a running containerd must notice it.
	node.installConflist(rig.Example(t, "kubernetes.conflist"))

	const manifest = kubeStaticPods + "/hello.yaml"
	node.WriteFile(manifest, rig.Example(t, "kubernetes-pod.yaml"))
	awaitHello(t, client, rig.TCP(node.IPv4, 8080), "hello-node1")
	awaitHello(t, node.Node, rig.TCP(node.IPv4, 8080), "hello-node1")
	awaitHello(t, node.Node, rig.TCP(rig.Localhost4, 8080), "hello-node1")

	node.expectPodTraces()
	node.Run("rm", manifest)
	node.expectNothingLeft()
}

// awaitHello waits until the web server at target greets as name, as the example pod does.
func awaitHello(t *testing.T, from *rig.Node, target rig.Target, name string) {
	t.Helper()
	rig.Eventually(t, kubePatience, func() error {
		out := from.Try("curl", "-sS", "--noproxy", "*", "--max-time", "5", "http://"+target.AddrPort.String())
		if out.Stdout != "hello from "+name+"\n" {
			return fmt.Errorf("%s asks %v: %v", from.Name, target, out)
		}
		return nil
	})
}

// A kubeStory is two nodes, with pods a and b on the first and c on the second.
// Pods d and e join the first when its conflist changes.
type kubeStory struct {
	*kubeCluster
	lan           *rig.LAN
	client        *rig.Node
	node1, node2  *kubeNode
	a, b, c, d, e *rig.Node
}

func TestKubernetesCluster(t *testing.T) {
	for _, proxyMode := range []string{"iptables", "nftables"} {
		t.Run(proxyMode, func(t *testing.T) {
			s := newKubeStory(t, proxyMode)
			for _, step := range []struct {
				name string
				run  func()
			}{
				{"pod to pod", s.podToPod},
				{"egress and hostPort", s.egressAndHostPort},
				{"ClusterIP", s.clusterIP},
				{"NodePort", s.nodePort},
				{"NodePort, externalTrafficPolicy Local", s.localNodePort},
				{"doctor and ls", s.doctor},
				{"a hostPort that a host process holds", s.heldHostPort},
				{"the example pod", s.examplePod},
				{"a change of pod subnet", s.subnetChange},
				{"ingressCIDRs", s.narrowIngress},
				{"deletion", s.deletion},
			} {
				t.Log(step.name)
				step.run()
			}
		})
	}
}

func newKubeStory(t *testing.T, proxyMode string) *kubeStory {
	t.Helper()
	lan := rig.NewLAN(t)
	s := &kubeStory{kubeCluster: newKubeCluster(t, lan, proxyMode), lan: lan, client: lan.Client("client")}

	// One node has a conflist, and the other has containerd write it.
	s.node1, s.node2 = newKubeNode(t, lan, "node1"), newKubeNode(t, lan, "node2")
	s.node1.installConflist(rig.Example(t, "kubernetes.conflist"))
	s.node1.startContainerd("")
	s.join(s.node1, "10.244.0.0/24")
	s.node2.WriteFile("/run/conflist.tmpl", rig.Example(t, "containerd.conflist.tmpl"))
	s.node2.startContainerd("/run/conflist.tmpl")
	s.join(s.node2, "10.244.1.0/24")
	s.node1.Sh("ip route add 10.244.1.0/24 via %s", s.node2.IPv4)
	s.node2.Sh("ip route add 10.244.0.0/24 via %s", s.node1.IPv4)

	s.createPod("a", s.node1, 7001)
	s.createPod("b", s.node1, 0)
	s.createPod("c", s.node2, 7001)
	s.a, s.b, s.c = s.awaitPod("a", s.node1), s.awaitPod("b", s.node1), s.awaitPod("c", s.node2)
	s.expectIn(s.a, "10.244.0.0/24")
	s.expectIn(s.c, "10.244.1.0/24")
	return s
}

func (s *kubeStory) expectIn(pod *rig.Node, subnet string) {
	s.t.Helper()
	if !netip.MustParsePrefix(subnet).Contains(pod.IPv4) {
		s.t.Fatalf("pod %s has %s, want an address in %s", pod.Name, pod.IPv4, subnet)
	}
}

// seenAs checks that from reaches server at each of targets, as the address want.
func (s *kubeStory) seenAs(want netip.Addr, from *rig.Node, targets []rig.Target, server *rig.Node) {
	s.t.Helper()
	for _, target := range targets {
		if got := from.Reaches(target, server.Name); got != want {
			s.t.Errorf("at %v, %s sees %s as %s, want %s", target, server.Name, from.Name, got, want)
		}
	}
}

// meet checks that all of pods reach each other, under their real addresses.
func (s *kubeStory) meet(pods ...*rig.Node) {
	s.t.Helper()
	for _, from := range pods {
		for _, to := range pods {
			if from != to {
				s.seenAs(from.IPv4, from, to.Port(kubePodPort), to)
			}
		}
	}
}

// expose makes a Service for pod, and waits until both kube-proxies serve it.
func (s *kubeStory) expose(name string, pod *rig.Node, nodePort int, spec string) netip.Addr {
	s.t.Helper()
	clusterIP := s.createService(name, pod, nodePort, spec)
	for _, node := range []*kubeNode{s.node1, s.node2} {
		rig.Eventually(s.t, kubePatience, func() error {
			if _, err := node.Ask(rig.TCP(clusterIP, 80), time.Second); err != nil {
				return fmt.Errorf("%s does not reach Service %s: %w", node.Name, name, err)
			}
			return nil
		})
	}
	return clusterIP
}

func (s *kubeStory) podToPod() {
	s.meet(s.a, s.b, s.c)
	for _, node := range []*kubeNode{s.node1, s.node2} {
		node.ReachesAll(s.a.Port(kubePodPort), "a")
		node.ReachesAll(s.c.Port(kubePodPort), "c")
	}
}

func (s *kubeStory) egressAndHostPort() {
	s.lan.Internet.Serve(443)
	internet := rig.Targets(443, s.lan.Internet.IPv4)
	s.seenAs(s.node1.IPv4, s.a, internet, s.lan.Internet)
	s.seenAs(s.node2.IPv4, s.c, internet, s.lan.Internet)

	s.seenAs(s.client.IPv4, s.client, rig.Targets(7001, s.node1.IPv4), s.a)
	s.seenAs(s.client.IPv4, s.client, rig.Targets(7001, s.node2.IPv4), s.c)
	for _, pod := range []*rig.Node{s.a, s.b, s.c} {
		pod.ReachesAll(rig.Targets(7001, s.node1.IPv4), "a")
	}
}

func (s *kubeStory) clusterIP() {
	service := rig.Targets(80, s.expose("inside", s.a, 0, "type: ClusterIP"))
	s.seenAs(s.b.IPv4, s.b, service, s.a)
	s.seenAs(s.c.IPv4, s.c, service, s.a)
	s.a.ReachesAll(service, "a")
}

func (s *kubeStory) nodePort() {
	s.expose("anywhere", s.a, 30080, "type: NodePort")
	s.client.ReachesAll(rig.Targets(30080, s.node1.IPv4, s.node2.IPv4), "a")
}

func (s *kubeStory) localNodePort() {
	s.expose("local", s.a, 30081, "type: NodePort, externalTrafficPolicy: Local")
	s.seenAs(s.client.IPv4, s.client, rig.Targets(30081, s.node1.IPv4), s.a)
	s.client.Blocked(rig.Targets(30081, s.node2.IPv4)...)
}

func (s *kubeStory) heldHostPort() {
	s.node2.WriteFile("/run/www/index.html", "hello from node2\n")
	holder := s.node2.Start(exec.Command("busybox", "httpd", "-f", "-p", "7002", "-h", "/run/www"))
	held := rig.TCP(s.node2.IPv4, 7002)
	awaitHello(s.t, s.client, held, "node2")
	s.createPod("late", s.node2, 7002)
	events := s.await("7002", "get", "events", "--field-selector", "involvedObject.name=late,reason=FailedCreatePodSandBox",
		"-o", `jsonpath={range .items[*]}{.message}{"\n"}{end}`)
	event, _, _ := strings.Cut(events, "\n")
	s.t.Log(event)
	for _, want := range []string{"host port 7002/tcp", "busybox", "takeOverHostPorts"} {
		if !strings.Contains(event, want) {
			s.t.Errorf("the pod's event does not say %q", want)
		}
	}
	awaitHello(s.t, s.client, held, "node2")

	// kubelet tries again by itself.
	holder.Kill()
	late := s.awaitPod("late", s.node2)
	s.client.ReachesAll(rig.Targets(7002, s.node2.IPv4), "late")
	late.Release()
}

func (s *kubeStory) examplePod() {
	s.create(rig.Example(s.t, "kubernetes-pod.yaml"))
	status := s.await("Running ", "get", "pod", "hello", "-o", "jsonpath={.status.phase} {.status.hostIP}")
	awaitHello(s.t, s.client, rig.TCP(netip.MustParseAddr(strings.TrimPrefix(status, "Running ")), 8080), "hello")
}

func (s *kubeStory) subnetChange() {
	const subnet = "10.244.7.0/24"
	open := s.c.Dial(rig.TCP(s.a.IPv4, kubePodPort))
	s.node2.Sh("ip route add %s via %s", subnet, s.node1.IPv4)
	s.node1.installConflist(strings.Replace(rig.Example(s.t, "kubernetes.conflist"), "10.244.0.0/24", subnet, 1))
	s.createPod("d", s.node1, 7003)
	s.d = s.awaitPod("d", s.node1)
	s.expectIn(s.d, subnet)

	if _, err := open.Ask(kubePatience); err != nil {
		s.t.Errorf("a connection from before the change: %v", err)
	}
	s.meet(s.a, s.b, s.c, s.d)
	s.seenAs(s.node1.IPv4, s.a, rig.Targets(443, s.lan.Internet.IPv4), s.lan.Internet)
	s.client.ReachesAll(rig.Targets(7001, s.node1.IPv4), "a")
	s.client.ReachesAll(rig.Targets(30080, s.node1.IPv4, s.node2.IPv4), "a")

	// The old pods' DEL carries the new conflist, and must leave the new pod alone.
	s.a.Release()
	s.b.Release()
	s.kubectl("", "delete", "pod", "a", "b", "--timeout", kubePatience.String())
	s.meet(s.c, s.d)
	s.seenAs(s.node1.IPv4, s.d, rig.Targets(443, s.lan.Internet.IPv4), s.lan.Internet)
	s.client.ReachesAll(rig.Targets(7003, s.node1.IPv4), "d")
}

func (s *kubeStory) narrowIngress() {
	s.client.Sh("ip route add 10.244.7.0/24 via %s", s.node1.IPv4)
	s.client.ReachesAll(s.d.Port(kubePodPort), "d")

	nodes := fmt.Sprintf(`"ingressCIDRs": ["%s/32", "%s/32"], "ipam"`, s.node1.IPv4, s.node2.IPv4)
	s.node1.installConflist(strings.Replace(s.node1.ReadFile(kubeConfDir+"/kubernetes.conflist"), `"ipam"`, nodes, 1))
	s.createPod("e", s.node1, 7004)
	s.e = s.awaitPod("e", s.node1)
	s.client.Blocked(append(s.d.Port(kubePodPort), s.e.Port(kubePodPort)...)...)

	s.meet(s.c, s.d, s.e)
	s.node2.ReachesAll(s.e.Port(kubePodPort), "e")
	s.client.ReachesAll(rig.Targets(7004, s.node1.IPv4), "e")
	s.expose("narrow", s.e, 30082, "type: NodePort")
	s.client.ReachesAll(rig.Targets(30082, s.node1.IPv4, s.node2.IPv4), "e")
}

func (s *kubeStory) deletion() {
	s.node1.expectPodTraces()
	s.node2.expectPodTraces()
	s.c.Release()
	s.d.Release()

	// A node goes on forwarding for Services after its last pod.
	s.kubectl("", "delete", "pods", "--field-selector", "spec.nodeName=node2", "--timeout", kubePatience.String())
	s.node2.awaitNoPodTraces()
	s.client.ReachesAll(rig.Targets(30082, s.node2.IPv4), "e")

	s.e.Release()
	s.kubectl("", "delete", "pods", "--all", "--timeout", kubePatience.String())
	s.node1.expectNothingLeft()
	s.node2.expectNothingLeft()
}
