//go:build bench

package bench

import (
	"fmt"
	"net/http"
	"os/exec"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	// localPods run on the agent's node, and are the first pods.
	localPods = 30
	// Pod i is in namespace i%kubeNamespaces, and has one of kubeApps labels.
	kubeNamespaces, kubeApps = 50, 10
)

// A filledCluster is a real API server whose nodes and pods are only objects,
// apart from node 0 and its pods.
type filledCluster struct {
	t                     *testing.T
	api                   *rig.APIServer
	host                  *rig.Host
	nodes, pods, policies int
}

func newFilledCluster(t *testing.T) *filledCluster {
	lan := rig.NewLAN(t)
	control := lan.Host("control")
	c := &filledCluster{t: t, host: lan.Host("n0")}
	c.api = control.StartAPIServer(func(argv ...string) { control.Start(exec.Command(argv[0], argv[1:]...)) },
		"--disable-admission-plugins", "ServiceAccount", "--enable-priority-and-fairness=false")
	c.host.DropForward()
	c.host.Sh("ip addr add 198.18.0.1/16 dev eth0; ip addr add 2001:db8:18::1/64 dev eth0 nodad")
	c.each(0, kubeNamespaces, func(i int) error {
		return c.api.Send(http.MethodPost, "/api/v1/namespaces", fmt.Sprintf(`{"metadata": {"name": "ns%d", "labels": {"team": "t%d"}}}`, i, i%5))
	})
	return c
}

func (c *filledCluster) each(from, to int, create func(int) error) {
	c.t.Helper()
	var requests errgroup.Group
	requests.SetLimit(16)
	for i := from; i < to; i++ {
		requests.Go(func() error { return create(i) })
	}
	if err := requests.Wait(); err != nil {
		c.t.Fatal(err)
	}
}

func (c *filledCluster) send(method, path, body string) {
	c.t.Helper()
	if err := c.api.Send(method, path, body); err != nil {
		c.t.Fatal(err)
	}
}

// grow adds objects up to these totals.
func (c *filledCluster) grow(nodes, pods, policies int) {
	c.t.Helper()
	c.each(c.nodes, nodes, c.createNode)
	c.each(c.pods, pods, c.createPod)
	c.each(c.policies, policies, c.createPolicy)
	c.nodes, c.pods, c.policies = nodes, pods, policies
}

// createNode puts the even nodes on node 0's link, and the odd ones beyond the router.
func (c *filledCluster) createNode(i int) error {
	return c.api.Send(http.MethodPost, "/api/v1/nodes", fmt.Sprintf(`{"metadata": {"name": "n%[1]d", "labels": {"kubernetes.io/hostname": "n%[1]d"}},
		"spec": {"podCIDR": "10.%[2]d.%[3]d.0/24", "podCIDRs": ["10.%[2]d.%[3]d.0/24", "fd00:244:0:%[1]x::/64"]},
		"status": {"addresses": [{"type": "InternalIP", "address": "198.%[4]d.%[5]d.%[6]d"}, {"type": "InternalIP", "address": "2001:db8:%[4]d::%[7]x"}]}}`,
		i, 128+i/256, i%256, 18+i%2, i/100, 1+i%100*2, 1+2*i))
}

func podPath(i int) string {
	return fmt.Sprintf("/api/v1/namespaces/ns%d/pods/p%d", i%kubeNamespaces, i)
}

// createPod puts ten pods on each node but the first.
func (c *filledCluster) createPod(i int) error {
	node, seat := 0, 2+i
	if i >= localPods {
		node, seat = 1+(i-localPods)/10, 2+i%10
	}
	err := c.api.Send(http.MethodPost, fmt.Sprintf("/api/v1/namespaces/ns%d/pods", i%kubeNamespaces), fmt.Sprintf(`{
		"metadata": {"name": "p%d", "labels": {"app": "a%d", "tier": "backend", "version": "1.2.3", "pod-template-hash": "5d8f7c9b6d"}},
		"spec": {"nodeName": "n%d", "containers": [{"name": "main", "image": "registry.example.com/team/app:1.2.3",
			"ports": [{"name": "web", "containerPort": 80}], "env": [{"name": "MODE", "value": "production"}],
			"resources": {"requests": {"cpu": "100m", "memory": "64Mi"}}, "readinessProbe": {"httpGet": {"path": "/", "port": 80}}}]}}`,
		i, i/kubeNamespaces%kubeApps, node))
	if err != nil {
		return err
	}
	return c.api.Send(http.MethodPatch, podPath(i)+"/status", fmt.Sprintf(`{"status": {"phase": "Running",
		"podIP": "10.%[1]d.%[2]d.%[3]d", "podIPs": [{"ip": "10.%[1]d.%[2]d.%[3]d"}, {"ip": "fd00:244:0:%[4]x::%[3]x"}]}}`, 128+node/256, node%256, seat, node))
}

// createPolicy opens one app's named port to its namespace, and to another app in a fifth of the cluster.
func (c *filledCluster) createPolicy(i int) error {
	app := i / kubeNamespaces
	return c.api.Send(http.MethodPost, fmt.Sprintf("/apis/networking.k8s.io/v1/namespaces/ns%d/networkpolicies", i%kubeNamespaces), fmt.Sprintf(`{
		"metadata": {"name": "a%[1]d"}, "spec": {"podSelector": {"matchLabels": {"app": "a%[1]d"}}, "ingress": [{"ports": [{"port": "web"}], "from": [
			{"podSelector": {}}, {"namespaceSelector": {"matchLabels": {"team": "t%[2]d"}}, "podSelector": {"matchLabels": {"app": "a%[3]d"}}}]}]}}`,
		app, i%5, (app+1)%kubeApps))
}
