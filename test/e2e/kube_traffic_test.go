//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// The steps of TestKubernetesAgent that are about who reaches whom, with no policy.

// seenAs checks that from reaches server at each of targets, under want's address of that family.
func (s *kubeStory) seenAs(want, from *rig.Node, targets []rig.Target, server *rig.Node) {
	s.t.Helper()
	for _, target := range targets {
		if got := from.Reaches(target, server.Name); got != want.IPv4 && got != want.IPv6 {
			s.t.Errorf("at %v, %s sees %s as %s, want one of %v", target, server.Name, from.Name, got, want.Addrs())
		}
	}
}

// meet checks that all of pods reach each other, under their real addresses.
func (s *kubeStory) meet(pods ...*rig.Node) {
	s.t.Helper()
	for _, from := range pods {
		for _, to := range pods {
			if from != to {
				s.seenAs(from, from, to.Port(kubePodPort), to)
			}
		}
	}
}

// expose makes a Service for pod, and waits until every kube-proxy serves it.
func (s *kubeStory) expose(name string, pod *rig.Node, nodePort int, spec string) []rig.Target {
	s.t.Helper()
	clusterIPs := s.createService(name, pod, nodePort, spec)
	for _, node := range s.nodes {
		for _, addr := range clusterIPs {
			rig.Eventually(s.t, kubePatience, func() error {
				if _, err := node.Ask(rig.TCP(addr, 80), 200*time.Millisecond); err != nil {
					return fmt.Errorf("%s does not reach Service %s: %w", node.Name, name, err)
				}
				return nil
			})
		}
	}
	return rig.Targets(80, clusterIPs...)
}

func (s *kubeStory) podToPod() {
	s.meet(s.a, s.b, s.c, s.d)
	for _, node := range s.nodes {
		node.ReachesAll(s.a.Port(kubePodPort), "a")
		node.ReachesAll(s.d.Port(kubePodPort), "d")
	}
	for pod, device := range map[*rig.Node]string{s.c: rig.Uplink, s.d: "gw.tunnel"} {
		for _, addr := range pod.Addrs() {
			if route := s.node1.Run("ip", "route", "get", addr.String()); !strings.Contains(route, " dev "+device+" ") {
				s.t.Errorf("node1 has %q, want a route by %s", route, device)
			}
		}
	}
	if link := s.a.Run("ip", "link", "show", "eth0"); !strings.Contains(link, "mtu 1450") {
		s.t.Errorf("pod a has %q, want room for the tunnel", link)
	}
}

func (s *kubeStory) egressAndHostPort() {
	s.lan.Internet.Serve(443)
	s.seenAs(s.node1.Node, s.a, s.lan.Internet.Port(443), s.lan.Internet)
	s.seenAs(s.node3.Node, s.d, s.lan.Internet.Port(443), s.lan.Internet)
	s.seenAs(s.client, s.client, s.node1.Port(7001), s.a)
	s.seenAs(s.client, s.client, s.node2.Port(7001), s.c)
	for _, pod := range []*rig.Node{s.a, s.b, s.c, s.d} {
		pod.ReachesAll(s.node1.Port(7001), "a")
	}
}

func (s *kubeStory) services() {
	for _, pod := range []*rig.Node{s.b, s.c, s.d} {
		s.seenAs(pod, pod, s.service, s.a)
	}
	s.a.ReachesAll(s.service, "a")
	for _, node := range s.nodes {
		s.client.ReachesAll(node.Port(30080), "a")
	}
	s.secondAddress()
	s.expose("local", s.a, 30081, "type: NodePort, externalTrafficPolicy: Local")
	s.seenAs(s.client, s.client, s.node1.Port(30081), s.a)
	s.client.Blocked(s.node2.Port(30081)...)
}

func (s *kubeStory) podAddressesAreClosed() {
	for i, subnet := range kubeSubnets(1) {
		s.client.Sh("ip route add %s via %s", subnet, s.node1.Addrs()[i])
	}
	s.client.Blocked(s.a.Port(kubePodPort)...)
}

func (s *kubeStory) doctor() {
	for _, node := range s.nodes {
		node.Diagnose().WantNone()
	}
	s.node2.Diagnose("--port", "7001").WantNone()
	inPod := []string{"-n", "kube-system", "exec", s.agentOn(s.node2), "--", "gangway"}
	for _, command := range []string{"doctor", "ls"} {
		if got, want := s.kubectl("", append(inPod, command, "--json")...), s.node2.MustGangway(command, "--json"); got != want {
			s.t.Errorf("in the agent's pod, %s says\n%s\nand on the node\n%s", command, got, want)
		}
	}

	s.createPod("shadowed", s.node2, 30083)
	defer s.awaitPod("shadowed", s.node2).Release()
	s.client.Reaches(rig.TCP(s.node2.IPv4, 30083), "shadowed")
	s.expose("shadow", s.a, 30083, "type: NodePort")
	s.client.Reaches(rig.TCP(s.node2.IPv4, 30083), "a")
	s.node2.Diagnose().Want("fault", "shadowed-port", "30083/tcp", "Kubernetes Service", "default/shadowed")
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

func (s *kubeStory) bandwidth() {
	s.create(fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata:
  name: slow
  labels: {app: slow}
  annotations: {kubernetes.io/ingress-bandwidth: 10M, kubernetes.io/egress-bandwidth: 20M}
spec: {nodeName: node2, terminationGracePeriodSeconds: 1, containers: [{name: idle, image: %q}]}
`, busyboxImage))
	slow := s.awaitPod("slow", s.node2)
	defer slow.Release()
	s.meet(slow, s.c, s.d)
	if queues := s.node2.Run("tc", "qdisc"); !strings.Contains(queues, "rate 10Mbit") || !strings.Contains(queues, "rate 20Mbit") {
		s.t.Errorf("want both of the pod's limits, got:\n%s", queues)
	}
}
