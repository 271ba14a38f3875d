//go:build e2e

package e2e

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	kubeClusterCIDR = "10.244.0.0/16,fd00:244::/48"
	// kubeAPIService is the cluster IP of the API server.
	kubeAPIService = "10.96.0.1"
	// kubePodPort is where every test pod answers, over TCP and UDP.
	kubePodPort = 9000
	// kubeOtherPort is a second one, for policies to tell from the first.
	kubeOtherPort = 9001
)

// A kubeCluster is a control plane, on a host of its own.
type kubeCluster struct {
	t          *testing.T
	host       *rig.Host
	kubeconfig string
	proxyMode  string
}

func newKubeCluster(t *testing.T, lan *rig.LAN, proxyMode string) *kubeCluster {
	t.Helper()
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		t.Fatalf(`Services need br_netfilter (%v); run "modprobe br_netfilter"`, err)
	}
	c := &kubeCluster{t: t, host: lan.Host("control"), proxyMode: proxyMode}
	api := c.host.StartAPIServer(func(argv ...string) { startKubeDaemon(t, c.host, nil, argv...) },
		"--allow-privileged", "--kubelet-preferred-address-types", "InternalIP")
	c.kubeconfig = api.Kubeconfig
	common := []string{"--kubeconfig", c.kubeconfig, "--leader-elect=false", "--secure-port", "0"}
	startKubeDaemon(t, c.host, nil, append([]string{"kube-scheduler"}, common...)...)
	startKubeDaemon(t, c.host, nil, append([]string{"kube-controller-manager", "--root-ca-file", api.CAFile, "--controllers",
		"endpointslice,daemonset,serviceaccount,root-ca-cert-publisher,nodelifecycle,namespace,garbagecollector"}, common...)...)
	c.await("default", "get", "serviceaccount", "default")
	return c
}

func (c *kubeCluster) tryKubectl(stdin string, args ...string) rig.Output {
	c.t.Helper()
	cmd := exec.Command("kubectl", append([]string{"--kubeconfig", c.kubeconfig, "--cache-dir", "/run/kubectl"}, args...)...)
	cmd.Stdin = strings.NewReader(stdin)
	return c.host.Start(cmd).Wait()
}

func (c *kubeCluster) kubectl(stdin string, args ...string) string {
	c.t.Helper()
	out := c.tryKubectl(stdin, args...)
	if out.ExitCode != 0 {
		c.t.Fatalf("kubectl %s: %v", strings.Join(args, " "), out)
	}
	return out.Stdout
}

// await repeats a kubectl command until it prints want, and returns all that it printed.
func (c *kubeCluster) await(want string, args ...string) string {
	c.t.Helper()
	var out rig.Output
	rig.Eventually(c.t, kubePatience, func() error {
		if out = c.tryKubectl("", args...); out.ExitCode == 0 && strings.Contains(out.Stdout, want) {
			return nil
		}
		time.Sleep(300 * time.Millisecond) // kubectl is costly to start
		return fmt.Errorf("kubectl %s does not print %q: %v", strings.Join(args, " "), want, out)
	})
	return out.Stdout
}

// kubeSubnets returns the pod CIDRs with a number.
func kubeSubnets(number int) []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", number)), netip.MustParsePrefix(fmt.Sprintf("fd00:244:0:%d::/64", number))}
}

// register makes a Node object. The test picks its pod CIDRs because the
// controller manager does not hand them out in a fixed order.
func (c *kubeCluster) register(n *kubeNode, number int) {
	c.t.Helper()
	subnets := kubeSubnets(number)
	c.create(fmt.Sprintf("apiVersion: v1\nkind: Node\nmetadata: {name: %s, labels: {kubernetes.io/os: linux}}\nspec: {podCIDR: %[2]q, podCIDRs: [%[2]q, %[3]q]}\n",
		n.Name, subnets[0], subnets[1]))
}

// join registers a node, and starts its kubelet and kube-proxy.
func (c *kubeCluster) join(n *kubeNode, number int) {
	c.t.Helper()
	c.register(n, number)
	n.startKubelet("--kubeconfig", c.kubeconfig)
	c.await(n.IPv4.String(), "get", "node", n.Name, "-o", "jsonpath={.status.addresses}")
	// kube-proxy ends when its node is deleted, for its DaemonSet to start it again.
	startKubeDaemon(c.t, n.Host, slices.Concat(n.inCgroups, []string{"sh", "-c", `while sleep 0.1; do "$@"; done`, "sh"}),
		"kube-proxy", "--kubeconfig", c.kubeconfig, "--proxy-mode", c.proxyMode, "--cluster-cidr", kubeClusterCIDR,
		"--conntrack-max-per-core", "0", "--oom-score-adj", "0", "--nodeport-addresses", "primary")
	// kube-proxy puts its chains first in FORWARD. Were it later than the node's
	// last pod, doctor would rightly note that they come before the admin chain.
	rig.Eventually(c.t, kubePatience, func() error {
		return kubeError(n.Try("curl", "-sS", "--noproxy", "*", "--insecure", "--max-time", "2", "https://"+kubeAPIService+"/livez"))
	})
}

// create makes the objects in a manifest.
func (c *kubeCluster) create(manifest string) {
	c.t.Helper()
	c.kubectl(manifest, "create", "--validate=false", "-f", "-")
}

// splitName takes "name" or "namespace/name".
func splitName(full string) (namespace, name string) {
	namespace, name = path.Split(full)
	return cmp.Or(strings.TrimSuffix(namespace, "/"), "default"), name
}

// createPod asks for an idle pod on a node. With a hostPort other than 0, it
// publishes kubePodPort there.
func (c *kubeCluster) createPod(full string, n *kubeNode, hostPort int) {
	c.t.Helper()
	namespace, name := splitName(full)
	c.create(fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: %[1]s, namespace: %[6]s, labels: {app: %[1]s}}
spec:
  nodeName: %[2]s
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  containers:
    - name: idle
      image: %[3]s
      ports:
        - {containerPort: %[4]d, hostPort: %[5]d, protocol: TCP, name: web}
        - {containerPort: %[4]d, hostPort: %[5]d, protocol: UDP}
`, name, n.Name, busyboxImage, kubePodPort, hostPort, namespace))
}

// awaitPod waits for a pod to run, and returns its network namespace with a
// server on kubePodPort and kubeOtherPort.
func (c *kubeCluster) awaitPod(full string, n *kubeNode) *rig.Node {
	c.t.Helper()
	namespace, name := splitName(full)
	status := strings.Fields(c.await("Running ", "get", "pod", "-n", namespace, name, "-o", "jsonpath={.status.phase} {.status.podIPs[*].ip}"))
	if len(status) != 3 {
		c.t.Fatalf("pod %s is %v, want an address of each family", full, status)
	}
	pod := n.Adopt(name, netip.MustParseAddr(status[1]))
	pod.IPv6 = netip.MustParseAddr(status[2])
	pod.Serve(kubePodPort, kubeOtherPort)
	return pod
}

// createService puts a Service in front of a pod, and returns its cluster IPs.
// spec is further keys, in YAML's flow style; nodePort may be 0.
func (c *kubeCluster) createService(name string, pod *rig.Node, nodePort int, spec string) []netip.Addr {
	c.t.Helper()
	c.create(fmt.Sprintf(`apiVersion: v1
kind: Service
metadata: {name: %[1]s}
spec: {
  %[2]s,
  ipFamilyPolicy: RequireDualStack,
  selector: {app: %[3]s},
  ports: [
    {name: tcp, protocol: TCP, port: 80, targetPort: %[4]d, nodePort: %[5]d},
    {name: udp, protocol: UDP, port: 80, targetPort: %[4]d, nodePort: %[5]d}]}
`, name, spec, pod.Name, kubePodPort, nodePort))
	var addrs []netip.Addr
	for text := range strings.FieldsSeq(c.kubectl("", "get", "service", name, "-o", "jsonpath={.spec.clusterIPs[*]}")) {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs
}

// agentNode makes a node that has the agent's image and nothing else of gangway's.
func (c *kubeCluster) agentNode(newHost func(string, ...rig.HostOption) *rig.Host, name string) *kubeNode {
	c.t.Helper()
	n := newKubeNode(c.t, newHost, name)
	n.startContainerd("")
	n.importImage(testImage(c.t, "image.tar"))
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("the agent on %s:\n%s", name, n.Try("sh", "-c", "tail -n 30 /var/log/pods/kube-system_gangway-*/agent/*.log").Stdout)
		}
	})
	return n
}

func testImage(t *testing.T, file string) string {
	t.Helper()
	image := rig.Path(t, ".tools", file)
	if _, err := os.Stat(image); err != nil {
		t.Fatalf(`%v; "make e2e" builds it`, err)
	}
	return image
}

// awaitAgents waits until the DaemonSet is as asked on the given nodes, and they are Ready.
func (c *kubeCluster) awaitAgents(nodes ...*kubeNode) {
	c.t.Helper()
	c.await(fmt.Sprint(len(nodes)), "-n", "kube-system", "get", "daemonset", "gangway", "-o", "jsonpath={.status.numberReady}")
	c.kubectl("", "-n", "kube-system", "rollout", "status", "daemonset", "gangway", "--timeout", kubePatience.String())
	c.kubectl("", "wait", "--for=condition=Ready", "nodes", "--all", "--timeout", kubePatience.String())
}
