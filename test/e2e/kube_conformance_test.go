//go:build e2e && conformance

package e2e

import (
	"flag"
	"os"
	"os/exec"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

var include = flag.String("include", "", "run only cyclonus's cases with one of these tags, separated by commas")

// workerImage is the name that cyclonus's pods ask for.
const workerImage = "docker.io/mfenwick100/cyclonus-worker:latest"

// Two nodes on two LANs, so that pods meet both on a bridge and through the tunnel.
func TestConformance(t *testing.T) {
	agnhost, err := os.ReadFile(rig.Path(t, ".tools", "conformance", "agnhost"))
	if err != nil {
		t.Fatalf(`%v; "make conformance" builds it`, err)
	}
	lan := rig.NewLAN(t)
	c := newKubeCluster(t, lan, "nftables")
	nodes := []*kubeNode{c.agentNode(lan.Host, "node1"), c.agentNode(lan.RemoteHost, "node2")}
	for i, node := range nodes {
		node.WriteFile("/run/worker.tar", imageArchive(t, workerImage, tarFile{name: "agnhost", content: string(agnhost)}, tarFile{name: "worker", link: "agnhost"}))
		node.importImage("/run/worker.tar")
		c.join(node, i+1)
	}
	c.kubectl("", "apply", "-f", rig.Path(t, "conflist-examples", "kubernetes-daemonset.yaml"))
	c.awaitAgents(nodes...)

	cyclonus := exec.Command(rig.Path(t, ".tools", "conformance", "cyclonus"), "-include", *include)
	cyclonus.Env = append(os.Environ(), "KUBECONFIG="+c.kubeconfig)
	cyclonus.Stdout, cyclonus.Stderr = os.Stdout, os.Stderr
	if out := c.host.Start(cyclonus).Wait(); out.ExitCode != 0 {
		t.Errorf("cyclonus: %v", out)
	}
	t.Log(c.kubectl("", "get", "pods", "-A", "-o", "wide"))
}
