//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/test/rig"
)

// takeOver follows the manual's steps, on a node that has what flannel leaves.
func (c *bareCluster) takeOver() {
	const flannel, multus = bareConfDir + "/10-flannel.conflist", bareConfDir + "/00-multus.conf"
	c.n1.WriteFile(flannel, rig.Chain("0.3.1", "cbr0", `{"type": "flannel"}`))
	c.n1.Sh(`sysctl -w net.ipv4.ip_forward=1; ip link add cni0 up type bridge; ip addr add 10.244.1.1/24 dev cni0
		ip link add flannel.1 up type vxlan id 1 dstport 8472 dev eth0 nolearning; ip addr add 10.244.1.0/32 dev flannel.1
		ip route add 10.244.2.0/24 via 10.244.2.0 dev flannel.1 onlink`)
	c.n2.WriteFile(multus, `{"cniVersion": "0.3.1", "name": "multus-cni-network", "type": "multus", "delegates": [{"name": "cbr0", "type": "flannel"}]}`)
	c.n1.startAgent()
	c.n2.startAgent()

	c.n1.awaitAgentSays("/readyz", flannel+" sorts before")
	c.n1.Run("rm", flannel)
	c.n1.awaitDoctor("cni0 has 10.244.1.1/24", true).Want("fault", "agent", "ip link delete cni0")
	c.n1.Sh("ip link delete cni0; ip link delete flannel.1")
	c.n1.awaitAgentSays("/readyz", "ok\n")

	c.n2.awaitAgentSays("/readyz", "ok\n")
	c.n2.awaitDoctor("Multus", true).Want("fault", "agent", "clusterNetwork")
	c.n2.WriteFile(multus, `{"cniVersion": "0.3.1", "name": "multus-cni-network", "type": "multus-shim", "clusterNetwork": "/host/etc/cni/net.d/10-gangway.conflist"}`)
	c.n2.awaitDoctor("Multus", false)

	c.web, c.db = c.n1.attach(c.createPod(c.n1, "web", "web", "")), c.n2.attach(c.createPod(c.n2, "db", "db", ""))
	c.report(c.web)
	c.report(c.db)
	c.web.ReachesAll(c.db.Port(80), "db")
}

func (c *bareCluster) appendedEntry() {
	own := c.n1.ReadFile(bareConflist)
	var list map[string]any
	kubeMust(c.t, json.Unmarshal([]byte(own), &list))
	list["plugins"] = append(list["plugins"].([]any), map[string]any{"type": "istio-cni", "exclude_namespaces": []string{"kube-system"}})
	edited, err := json.Marshal(list)
	kubeMust(c.t, err)
	replace := func(text string) {
		c.n1.WriteFile(bareConflist+".new", text)
		c.n1.Run("mv", bareConflist+".new", bareConflist)
	}
	replace(string(edited))

	// A new node changes gangway's own entry.
	c.send(http.MethodPost, "/api/v1/nodes", `{"metadata": {"name": "n9"}, "spec": {"podCIDR": "10.244.9.0/24"},
		"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.99"}]}}`)
	rig.Eventually(c.t, kubePatience, func() error { return kubeError(c.n1.Try("grep", "10.244.9.0/24", bareConflist)) })
	if now := c.n1.ReadFile(bareConflist); strings.Count(now, `"istio-cni"`) != 1 || !strings.Contains(now, "exclude_namespaces") {
		c.t.Errorf("the conflist has not kept the other entry:\n%s", now)
	}
	if kept := c.n1.Sh("grep -rl istio-cni /var/lib --exclude-dir=net.d --exclude-dir=bin || true"); kept != "" {
		c.t.Errorf("uninstall would bring back %s", kept)
	}
	c.send(http.MethodDelete, "/api/v1/nodes/n9", "")
	replace(own)
}

func (c *bareCluster) metrics() {
	// A plain masquerade would give db this address, as it would one from SLAAC.
	c.n2.Sh("ip addr add %s/64 dev eth0 nodad; ip addr change %s/64 dev eth0 preferred_lft 0", netip.MustParseAddr(c.n2.IPv6.String()+"99"), c.n2.IPv6)
	defer c.n2.Sh("ip addr change %s/64 dev eth0 preferred_lft forever", c.n2.IPv6)
	c.n2.Run("curl", "-fsS", "--noproxy", "*", fmt.Sprintf("http://%s:9642/metrics", c.n1.IPv4))
	for _, addr := range c.n1.Addrs() {
		url := fmt.Sprintf("http://%s/metrics", netip.AddrPortFrom(addr, 9642))
		for from, admitted := range map[*rig.Node]bool{c.client: false, c.n1.Node: true, c.web.Node: true, c.db.Node: true} {
			page := from.Run("curl", "-sS", "--noproxy", "*", "--max-time", "20", url)
			if strings.Contains(page, `"web"`) != admitted || strings.Contains(page, "--ingress-cidr") == admitted {
				c.t.Errorf("%s reads at %s, want admitted: %t:\n%s", from.Name, url, admitted, page)
			}
		}
	}
}

// foreignPod is attached as Calico does it: by a route to its own veth.
func (c *bareCluster) foreignPod() {
	old := c.createPod(c.n1, "old", "old", "")
	old.IPv4, old.IPv6 = netip.MustParseAddr("10.244.1.200"), netip.MustParseAddr("fd00:244:0:1::200")
	c.n1.Sh(`ip link add cali0 up type veth peer eth0 netns %s; ip addr add 169.254.1.1/32 dev cali0; ip route add %s dev cali0`, old.NetNS, old.IPv4)
	old.Sh("ip addr add %s/32 dev eth0; ip link set eth0 up; ip route add default via 169.254.1.1 dev eth0 onlink", old.IPv4)
	c.report(old)
	c.n1.awaitDoctor("default/old", true).Want("fault", "agent", "another network plugin")
	c.n1.awaitAgentSays("/metrics", "gangway_agent_foreign_pods 1")

	c.db.Reaches(rig.TCP(old.IPv4, 80), "old")
	c.onlyFromWeb("old")
	c.awaitBlocked(c.db, old.IPv4)
	allowed := c.n2.attach(c.createPod(c.n2, "allowed", "web", ""))
	c.report(allowed)
	allowed.Reaches(rig.TCP(old.IPv4, 80), "old")

	c.n1.Sh("ip link delete cali0") // its object keeps the address
	c.n1.awaitDoctor("default/old", false)
}

const postStartHook = `"lifecycle": {"postStart": {"exec": {"command": ["true"]}}},`

// postStart has pods whose addresses kubelet never reports.
func (c *bareCluster) postStart() {
	c.onlyFromWeb("db")
	stranger := c.n1.attach(c.createPod(c.n1, "stranger", "stranger", postStartHook))
	c.awaitBlocked(stranger, c.db.IPv4)
	hooked := c.n1.attach(c.createPod(c.n1, "hooked", "web", postStartHook))
	hooked.ReachesAll(c.db.Port(80), "db")
	stranger.Blocked(c.db.Port(80)...)
}

// ls follows postStart, which had packets to db dropped.
func (c *bareCluster) ls() {
	if listed := c.n2.MustGangway("ls"); !regexp.MustCompile(`default/db .* default/db +[1-9]\d*/0\n`).MatchString(listed) {
		c.t.Errorf("ls lacks the policy of db, or its drops:\n%s", listed)
	}
	for _, want := range []string{"the kubernetes-agent runs", "default/db, from NetworkPolicy", "2 of 2 subnets answer"} {
		awaitOutput(c.t, c.n2.Host, want, rig.Gangway(c.t), "status")
	}
	c.n2.awaitAgentSays("/metrics", `gangway_policy_in_force{policy="default/db",source="NetworkPolicy"} 1`)
	drops := c.n2.Drops()
	c.n2.attach(c.createPod(c.n2, "nosy", "stranger", "")).Blocked(rig.TCP(c.db.IPv4, 80))
	drops.Await("refused default/nosy", "-> default/db", "port 80/tcp: ingress under default/db")
	rig.Eventually(c.t, kubePatience, func() error {
		log, err := os.ReadFile(c.n2.agent.Cmd.Stderr.(*os.File).Name())
		if !strings.Contains(string(log), "refused default/nosy") {
			return fmt.Errorf("the agent has not logged the refusal (%w):\n%s", err, log)
		}
		return nil
	})
}

func (c *bareCluster) agentDown() {
	c.n2.agent.Kill()
	pod := c.createPod(c.n2, "late", "web", "")
	_, err := pod.Add(c.n2.ReadFile(bareConflist), rig.Pod("default", pod.Name))
	if rig.Code(err) != types.ErrTryAgainLater || !strings.Contains(err.Error(), "the agent does not run") {
		c.t.Fatalf("got %v, want a refusal that names the agent", err)
	}
	if left := c.n2.MustGangway("ls") + pod.Run("ip", "link"); strings.Contains(left, "late") || strings.Contains(left, "eth0") {
		c.t.Errorf("the refused ADD has left:\n%s", left)
	}
	c.n2.Diagnose().Want("fault", "agent", "does not run")
	c.web.ReachesAll(c.db.Port(80), "db")

	c.n2.startAgent()
	c.n2.awaitAgentSays("/readyz", "ok\n")
	c.n2.attach(pod).ReachesAtOnce(rig.UDP(c.db.IPv4, 80), "db")
}

const unavailable = `{"status": {"conditions": [{"type": "Ready", "status": "True"}, {"type": "NetworkUnavailable", "status": "True", "reason": "CalicoIsDown"}]}}`

func (c *bareCluster) awaitAvailable(n *bareNode) {
	c.t.Helper()
	c.await("False", "get", "node", n.Name, "-o", `jsonpath={.status.conditions[?(@.type=="NetworkUnavailable")].status}`)
	c.await("True", "get", "node", n.Name, "-o", `jsonpath={.status.conditions[?(@.type=="Ready")].status}`)
}

func (c *bareCluster) networkUnavailable() {
	c.send(http.MethodPatch, "/api/v1/nodes/n1/status", unavailable)
	c.awaitAvailable(c.n1)
}

func (c *bareCluster) confinement() {
	const announce = `{"metadata": {"annotations": {"gangway-cni.github.io/pod-addresses": "[]"}}}`
	agent := c.api.As(c.n2.token)
	kubeMust(c.t, agent.Send(http.MethodPatch, "/api/v1/nodes/n2/status", announce))
	for _, refused := range []struct{ node, patch, why string }{
		{"n1", announce, "only its own node"},
		{"n2", `{"metadata": {"labels": {"tier": "secret"}}}`, "only its own annotation"},
		{"n2", `{"metadata": {"annotations": {"other": "x"}}}`, "only its own annotation"},
		{"n2", `{"status": {"addresses": null}}`, "only the condition"},
		{"n2", `{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`, "only the condition"},
	} {
		if err := agent.Send(http.MethodPatch, "/api/v1/nodes/"+refused.node+"/status", refused.patch); err == nil || !strings.Contains(err.Error(), refused.why) {
			c.t.Errorf("n2's agent patches %s with %s: got %v, want %q", refused.node, refused.patch, err, refused.why)
		}
	}
}

func (c *bareCluster) withoutTheRight() {
	c.kubectl("", "patch", "clusterrole", "gangway-agent", "--type=json", "-p", `[{"op": "remove", "path": "/rules/2"}]`)
	c.send(http.MethodPatch, "/api/v1/nodes/n2/status", unavailable)
	finding := c.n2.awaitDoctor("NetworkUnavailable", true).Want("fault", "agent", "kubectl patch node n2")
	c.n2.awaitAgentSays("/readyz", "ok\n")
	c.host.Run("env", "HOME=/run", "KUBECONFIG="+c.kubeconfig, "sh", "-ec", finding.Commands[0])
	c.awaitAvailable(c.n2)
	c.n2.awaitDoctor("NetworkUnavailable", false)
}

func (c *bareCluster) lostAPI() {
	c.n1.awaitAgentSays("/metrics", "gangway_agent_api_connected 1")
	// The agent's own pings get the reset, and it tries again into silence.
	c.host.Sh("iptables -A INPUT -s %[1]s -p tcp --syn -j DROP; iptables -A INPUT -s %[1]s -p tcp -j REJECT --reject-with tcp-reset", c.n1.IPv4)
	c.n1.awaitAgentSays("/metrics", "gangway_agent_api_connected 0")
	c.n1.awaitDoctor("lost the API server", true).Want("fault", "agent", c.host.IPv4.String())
	c.n1.awaitAgentSays("/readyz", "ok\n")
	c.web.ReachesAll(c.db.Port(80), "db")
	c.host.Sh("iptables -F INPUT")
	c.n1.awaitAgentSays("/metrics", "gangway_agent_api_connected 1")
}
