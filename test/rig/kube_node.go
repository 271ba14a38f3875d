package rig

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// A KubeNode is a host that has a Node object and gangway-agent, and no kubelet.
type KubeNode struct {
	*Host
	// Subnets are its pod CIDRs.
	Subnets []netip.Prefix
	// Agent is the program that RunAgent starts. Empty means bin/gangway-agent.
	Agent string

	api   *APIServer
	agent *Process
}

// Register gives h a Node object, whose InternalIPs are h's addresses and whose pod CIDRs follow from number.
func (s *APIServer) Register(h *Host, number int, externalIPs ...netip.Addr) *KubeNode {
	h.t.Helper()
	n := &KubeNode{Host: h, api: s, Subnets: []netip.Prefix{
		netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", number)), netip.MustParsePrefix(fmt.Sprintf("fd00:244:0:%d::/64", number)),
	}}
	var addresses []map[string]any
	for kind, addrs := range map[string][]netip.Addr{"InternalIP": h.Addrs(), "ExternalIP": externalIPs} {
		for _, addr := range addrs {
			addresses = append(addresses, map[string]any{"type": kind, "address": addr})
		}
	}
	object, err := json.Marshal(map[string]any{
		"metadata": map[string]any{"name": h.Name},
		"spec":     map[string]any{"podCIDR": n.Subnets[0], "podCIDRs": n.Subnets},
		"status":   map[string]any{"addresses": addresses},
	})
	must(h.t, err)
	must(h.t, s.Send(http.MethodPost, "/api/v1/nodes", string(object)))
	return n
}

// RunAgent starts the agent, in place of any that runs, and waits until it is ready.
func (n *KubeNode) RunAgent(flags ...string) {
	n.t.Helper()
	if n.agent != nil {
		n.agent.Signal(syscall.SIGTERM)
		n.agent.Wait()
	}
	n.agent = n.Start(exec.Command("sh", append([]string{"-c", `exec "$@" 2>>/run/agent.log`, "sh", cmp.Or(n.Agent, Path(n.t, "bin", "gangway-agent")),
		"--node", n.Name, "--kubeconfig", n.api.Kubeconfig, "--cni-bin-dir", "/var/lib/bin", "--cni-conf-dir", "/var/lib/net.d"}, flags...)...))
	n.AwaitPage("/readyz", "ok\n")
}

// AgentLog returns what the node's agents have logged.
func (n *KubeNode) AgentLog() string { return n.ReadFile("/run/agent.log") }

// AwaitPage waits until a line of what the agent serves at path starts with text.
func (n *KubeNode) AwaitPage(path, text string) {
	n.t.Helper()
	Eventually(n.t, 2*time.Minute, func() error {
		if page := n.Try("curl", "-s", "--noproxy", "*", "http://127.0.0.1:9642"+path).Stdout; !strings.Contains("\n"+page, "\n"+text) {
			return fmt.Errorf("%s of %s lacks %q:\n%s\n%s", path, n.Name, text, page, n.Try("cat", "/run/agent.log").Stdout)
		}
		return nil
	})
}

// AddPod makes a pod's object in the namespace default, and attaches its container by the agent's conflist.
// The API server must run without the admission plugin ServiceAccount.
func (n *KubeNode) AddPod(name string) *Container {
	n.t.Helper()
	must(n.t, n.api.Send(http.MethodPost, "/api/v1/namespaces/default/pods", fmt.Sprintf(
		`{"metadata": {"name": %[1]q, "labels": {"app": %[1]q}}, "spec": {"nodeName": %q, "containers": [{"name": "main", "image": "none"}]}}`, name, n.Name)))
	pod := n.Container(name)
	pod.MustAdd(n.ReadFile("/var/lib/net.d/10-gangway.conflist"), Pod("default", name))
	return pod
}
