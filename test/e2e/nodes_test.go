//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// twoLANs is two nodes that need the tunnel, with a pod each, and an API server with no kubelet.
type twoLANs struct {
	t         *testing.T
	lan       *rig.LAN
	api       *rig.APIServer
	near, far *rig.KubeNode
	hook, job *rig.Container
}

var farExternalIP = netip.MustParseAddr("198.18.0.2")

func newTwoLANs(t *testing.T) *twoLANs {
	s := &twoLANs{t: t, lan: rig.NewLAN(t)}
	control := s.lan.Host("control")
	s.api = control.StartAPIServer(func(argv ...string) { control.Start(exec.Command(argv[0], argv[1:]...)) }, "--disable-admission-plugins", "ServiceAccount")
	s.near, s.far = s.api.Register(s.lan.Host("near"), 1), s.api.Register(s.lan.RemoteHost("far"), 2, farExternalIP)
	for _, node := range []*rig.KubeNode{s.near, s.far} {
		node.DropForward()
		node.SetSysctl("ipv4/conf/all/rp_filter", "1")
		node.RunAgent()
	}
	s.hook, s.job = s.near.AddPod("hook"), s.far.AddPod("job")
	s.hook.Serve(80)
	s.job.Serve(80)
	s.job.ReachesAll(s.hook.Port(80), "hook")
	return s
}

func TestKubernetesNodes(t *testing.T) {
	t.Parallel()
	s := newTwoLANs(t)
	s.ipBlocks()
	s.clashingLAN()
	s.behindNAT()
	t.Run("ufw", s.ufw)
}

// awaitRefusal waits for a policy to take hold.
func (s *twoLANs) awaitRefusal(from *rig.Node) {
	s.t.Helper()
	rig.Eventually(s.t, kubePatience, func() error {
		if _, err := from.Ask(rig.TCP(s.hook.IPv4, 80), time.Second); err == nil {
			return fmt.Errorf("%s still reaches the pod", from.Name)
		}
		return nil
	})
	from.Blocked(s.hook.Port(80)...)
}

func (s *twoLANs) ipBlocks() {
	const policies = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies"
	admit := func(method, path string, blocks ...any) {
		body := fmt.Sprintf(`{"metadata": {"name": "hook"}, "spec": {"podSelector": {"matchLabels": {"app": "hook"}},
			"ingress": [{"from": [{"ipBlock": {"cidr": "%s"}}, {"ipBlock": {"cidr": "%s"}}]}]}}`, blocks...)
		if err := s.api.Send(method, path, body); err != nil {
			s.t.Fatal(err)
		}
	}
	s.t.Log("a block of node addresses holds the node, and not its pods")
	admit(http.MethodPost, policies, netip.PrefixFrom(s.far.IPv4, 32), netip.PrefixFrom(s.far.IPv6, 128))
	s.awaitRefusal(s.job.Node)
	for _, target := range s.hook.Port(80) {
		if seen := s.far.Reaches(target, "hook"); !slices.Contains(s.far.Addrs(), seen) {
			s.t.Errorf("the pod sees the far node as %s", seen)
		}
	}
	s.t.Log("a block of pod addresses holds the pods, and not their node")
	admit(http.MethodPatch, policies+"/hook", s.far.Subnets[0], s.far.Subnets[1])
	s.awaitRefusal(s.far.Node)
	s.job.ReachesAll(s.hook.Port(80), "hook")
	if err := s.api.Send(http.MethodDelete, policies+"/hook", ""); err != nil {
		s.t.Fatal(err)
	}
	s.far.ReachesAll(s.hook.Port(80), "hook")
}

// clashingLAN has a node's subnet turn out to be a LAN of the near node's.
func (s *twoLANs) clashingLAN() {
	const url = "http://10.244.3.2:9642/metrics"
	kubeMust(s.t, s.api.Send(http.MethodPost, "/api/v1/nodes", `{"metadata": {"name": "clashing"}, "spec": {"podCIDR": "10.244.3.0/24"},
		"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.77"}]}}`))
	s.near.AwaitPage("/metrics", `gangway_agent_routes{via="link"} 1`)
	printer := s.lan.Client("printer")
	printer.Sh("ip addr add 10.244.3.3/24 dev eth0")
	s.near.Sh("ip addr add 10.244.3.2/24 dev eth0")
	refused := func() error {
		if page := printer.Try("curl", "-sS", "--noproxy", "*", "--max-time", "20", url); !strings.Contains(page.Stdout, "outside the cluster") {
			return fmt.Errorf("the LAN reads the metrics: %.200s", page.Stdout+page.Stderr)
		}
		return nil
	}
	s.near.AwaitPage("/metrics", `gangway_agent_unreachable_node{node="clashing",cause="subnet-clash"} 1`)
	rig.Eventually(s.t, 10*time.Second, refused)
	s.job.Run("curl", "-fsS", "--noproxy", "*", "--max-time", "20", fmt.Sprintf("http://%s:9642/metrics", s.near.IPv4))
	kubeMust(s.t, s.api.Send(http.MethodDelete, "/api/v1/nodes/clashing", ""))
	s.near.Sh("ip addr del 10.244.3.2/24 dev eth0")
}

// wantLost checks that the near node names the far one, and stays ready.
func (s *twoLANs) wantLost(cause, remedy string) rig.Finding {
	s.t.Helper()
	s.near.AwaitPage("/metrics", fmt.Sprintf(`gangway_agent_unreachable_node{node="far",cause=%q} 1`, cause))
	s.near.AwaitPage("/readyz", "ok\n")
	if log := s.near.AgentLog(); !strings.Contains(log, "cause="+cause) {
		s.t.Errorf("the log does not name the cause %s:\n%s", cause, log)
	}
	return s.near.Diagnose().Want("fault", "node-probe", "node far", remedy)
}

func (s *twoLANs) wantInReach() {
	s.t.Helper()
	s.job.ReachesAll(s.hook.Port(80), "hook")
	s.hook.ReachesAll(s.job.Port(80), "job")
	s.near.AwaitPage("/metrics", "gangway_agent_unreachable_nodes 0")
}

func (s *twoLANs) behindNAT() {
	s.lan.Router.Run("nft", fmt.Sprintf(`add table ip cloud {
		chain hide { type filter hook prerouting priority -150; ip saddr %[3]s ip daddr %[1]s drop; }
		chain in { type nat hook prerouting priority -100; ip daddr %[2]s dnat to %[1]s; }
		chain out { type nat hook postrouting priority 100; ip saddr %[1]s ip daddr %[3]s snat to %[2]s; }
	}`, s.far.IPv4, farExternalIP, s.near.IPv4))
	s.wantLost("nat", "--node-address")
	s.near.RunAgent("--node-address=external")
	s.far.RunAgent("--node-address=external")
	s.lan.Router.Sh("conntrack -F") // of the flows from before the NAT
	s.wantInReach()
}

func (s *twoLANs) ufw(t *testing.T) {
	if _, err := exec.LookPath("ufw"); err != nil && os.Getenv("GANGWAY_E2E_FIREWALLS") != "1" {
		t.Skip("ufw is not on PATH; to have it fetched, run make with GANGWAY_E2E_FIREWALLS=1")
	}
	s.near.InstallFirewall("ufw")
	// Modules and some sysctls belong to the real machine.
	s.near.Sh(`cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw
		sed -i 's/^IPT_MODULES=.*/IPT_MODULES=""/; s|^IPT_SYSCTL=.*|IPT_SYSCTL=/dev/null|' /etc/default/ufw
		ufw --force enable`)
	s.near.Mend(s.wantLost("tunnel-port", "ufw allow 4789/udp"))
	s.wantInReach()
}

// secondAddress gives node2 a newer address, as SLAAC does, which a masquerade would pick.
func (s *kubeStory) secondAddress() {
	s.node2.Sh("ip addr add 2001:db8:1::5aac/64 dev eth0 nodad; ip addr change %s/64 dev eth0 nodad preferred_lft 0", s.node2.IPv6)
	s.seenAs(s.node2.Node, s.client, s.node2.Port(30080), s.a)
	s.node2.Sh("ip addr change %s/64 dev eth0 nodad preferred_lft forever; ip addr del 2001:db8:1::5aac/64 dev eth0", s.node2.IPv6)
}
