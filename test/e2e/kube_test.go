//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// No test here is parallel: a cluster takes a small machine's every core.

func TestKubernetesStaticPod(t *testing.T) {
	lan := rig.NewLAN(t)
	node, client := newKubeNode(t, lan.Host, "node1"), lan.Client("client")
	node.Run("mkdir", "-p", kubeConfDir)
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

// Two nodes with no agent, set up by the manual's template and its loop of routes.
func TestKubernetesByHand(t *testing.T) {
	lan := rig.NewLAN(t)
	s := &kubeStory{kubeCluster: newKubeCluster(t, lan, "iptables"), lan: lan, client: lan.Client("client")}
	s.node1, s.node2 = newKubeNode(t, lan.Host, "node1"), newKubeNode(t, lan.Host, "node2")
	s.nodes = []*kubeNode{s.node1, s.node2}
	for i, node := range s.nodes {
		node.MustGangway("install", "--no-watcher")
		node.SetSysctl("bridge/bridge-nf-call-iptables", "1")
		node.SetSysctl("bridge/bridge-nf-call-ip6tables", "1")
		node.WriteFile("/run/conflist.tmpl", rig.Example(t, "containerd.conflist.tmpl"))
		node.startContainerd("/run/conflist.tmpl")
		s.join(node, i+1)
	}
	s.createPod("a", s.node1, 7001)
	s.createPod("c", s.node2, 7001)
	s.a, s.c = s.awaitPod("a", s.node1), s.awaitPod("c", s.node2)
	s.a.Blocked(s.c.Port(kubePodPort)...)
	s.node1.Diagnose().Want("note", "node-route", "10.244.0.0/16", "fd00:244::/48")
	for _, node := range s.nodes {
		node.Run("env", "KUBECONFIG="+s.kubeconfig, "KUBECACHEDIR=/run/kubectl", "sh", "-ec", rig.Recipe(t, "kubernetes.md", "ip route replace"))
	}
	s.meet(s.a, s.c)
	s.expose("anywhere", s.a, 30080, "type: NodePort")
	s.client.ReachesAll(s.node2.Port(30080), "a")
	s.node1.Diagnose().WantNone()
}
