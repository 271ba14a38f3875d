//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	bareConfDir  = "/var/lib/net.d"
	bareConflist = bareConfDir + "/10-gangway.conflist"
)

// A bareCluster is a real API server and two agents, with the manifest's rights
// and no kubelet. The test makes the objects, and calls the plugin.
type bareCluster struct {
	*kubeCluster
	api    *rig.APIServer
	client *rig.Node
	n1, n2 *bareNode
	// web is on n1, and db on n2.
	web, db *rig.Container
}

type bareNode struct {
	*kubeNode
	// token is that of the agent's pod.
	token, kubeconfig string
	agent             *rig.Process
}

func TestKubernetesAgentBesideOthers(t *testing.T) {
	lan := rig.NewLAN(t)
	c := &bareCluster{kubeCluster: &kubeCluster{t: t, host: lan.Host("control")}, client: lan.Client("client")}
	c.api = c.host.StartAPIServer(func(argv ...string) { startKubeDaemon(t, c.host, nil, argv...) },
		"--allow-privileged", "--disable-admission-plugins", "ServiceAccount")
	c.kubeconfig = c.api.Kubeconfig
	c.kubectl("", "apply", "-f", manifestPath(t))
	c.n1, c.n2 = c.node(lan, 1), c.node(lan, 2)
	for _, step := range []struct {
		name string
		run  func()
	}{
		{"from flannel, behind Multus", c.takeOver},
		{"another program's entry", c.appendedEntry},
		{"who reads the metrics", c.metrics},
		{"an earlier plugin's pod", c.foreignPod},
		{"a postStart hook", c.postStart},
		{"ls", c.ls},
		{"the agent is down", c.agentDown},
		{"NetworkUnavailable", c.networkUnavailable},
		{"the agent's one write is confined", c.confinement},
		{"without the right to write", c.withoutTheRight},
		{"the API server is lost", c.lostAPI},
	} {
		t.Log(step.name)
		step.run()
	}
}

func (c *bareCluster) send(method, path, body string, args ...any) {
	c.t.Helper()
	kubeMust(c.t, c.api.Send(method, path, fmt.Sprintf(body, args...)))
}

func (c *bareCluster) node(lan *rig.LAN, number int) *bareNode {
	n := &bareNode{kubeNode: &kubeNode{Host: lan.Host(fmt.Sprint("n", number)), t: c.t}}
	subnets := kubeSubnets(number)
	c.send(http.MethodPost, "/api/v1/nodes", `{"metadata": {"name": %q}, "spec": {"podCIDR": %[2]q, "podCIDRs": [%[2]q, %q]},
		"status": {"conditions": [{"type": "Ready", "status": "True"}],
			"addresses": [{"type": "InternalIP", "address": %q}, {"type": "InternalIP", "address": %q}]}}`, n.Name, subnets[0], subnets[1], n.IPv4, n.IPv6)
	c.send(http.MethodPost, "/api/v1/namespaces/kube-system/pods", `{"metadata": {"name": %[1]q},
		"spec": {"nodeName": %[1]q, "hostNetwork": true, "serviceAccountName": "gangway-agent", "containers": [{"name": "agent", "image": "gangway"}]}}`, n.Name)
	n.token = strings.TrimSpace(c.kubectl("", "-n", "kube-system", "create", "token", "gangway-agent", "--bound-object-kind=Pod", "--bound-object-name", n.Name))
	n.kubeconfig = c.api.KubeconfigWith(n.token)
	return n
}

func (n *bareNode) startAgent() {
	log, err := os.Create(filepath.Join(n.t.TempDir(), "log"))
	kubeMust(n.t, err)
	defer log.Close()
	cmd := exec.Command(rig.Path(n.t, "bin", "gangway-agent"), "--node", n.Name, "--kubeconfig", n.kubeconfig, "--cni-bin-dir", "/var/lib/bin", "--cni-conf-dir", bareConfDir)
	cmd.Env, cmd.Stderr = append(os.Environ(), "HTTP2_READ_IDLE_TIMEOUT_SECONDS=1"), log
	n.agent = n.Start(cmd)
	n.t.Cleanup(func() {
		if text, _ := os.ReadFile(log.Name()); n.t.Failed() {
			n.t.Logf("the agent on %s:\n%s", n.Name, text)
		}
	})
}

// awaitDoctor waits until doctor mentions text, or until it no longer does.
func (n *bareNode) awaitDoctor(text string, mentioned bool) rig.Diagnosis {
	n.t.Helper()
	var d rig.Diagnosis
	rig.Eventually(n.t, kubePatience, func() error {
		if d = n.Diagnose(); strings.Contains(fmt.Sprint(d.Findings), text) != mentioned {
			return fmt.Errorf("want %q: %t, in %+v", text, mentioned, d.Findings)
		}
		return nil
	})
	return d
}

// createPod makes the object, whose container has the further keys in extra.
func (c *bareCluster) createPod(n *bareNode, name, app, extra string) *rig.Container {
	c.t.Helper()
	c.send(http.MethodPost, "/api/v1/namespaces/default/pods", `{"metadata": {"name": %q, "labels": {"app": %q}},
		"spec": {"nodeName": %q, "containers": [{%s "name": "main", "image": "main"}]}}`, name, app, n.Name, extra)
	pod := n.Container(name)
	pod.Serve(80)
	return pod
}

// report does what kubelet would once the pod runs.
func (c *bareCluster) report(pod *rig.Container) {
	c.t.Helper()
	c.send(http.MethodPatch, "/api/v1/namespaces/default/pods/"+pod.Name+"/status",
		`{"status": {"phase": "Running", "podIP": %[1]q, "podIPs": [{"ip": %[1]q}, {"ip": %q}]}}`, pod.IPv4, pod.IPv6)
}

func (n *bareNode) attach(pod *rig.Container) *rig.Container {
	n.t.Helper()
	pod.MustAdd(n.ReadFile(bareConflist), rig.Pod("default", pod.Name))
	return pod
}

// onlyFromWeb limits who may connect to the pods of an app.
func (c *bareCluster) onlyFromWeb(app string) {
	c.t.Helper()
	c.send(http.MethodPost, "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", `{"metadata": {"name": %[1]q}, "spec": {
		"podSelector": {"matchLabels": {"app": %[1]q}},
		"ingress": [{"from": [{"ipBlock": {"cidr": "::ffff:198.18.0.0/120"}}]}, {"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}}`, app)
}

func (c *bareCluster) awaitBlocked(from *rig.Container, addr netip.Addr) {
	c.t.Helper()
	rig.Eventually(c.t, kubePatience, func() error {
		if _, err := from.Ask(rig.TCP(addr, 80), time.Second); err == nil {
			return errors.New(from.Name + " reaches " + addr.String())
		}
		return nil
	})
}
