//go:build bench

package bench

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// podPaths lead from one node's pod to a pod on the same LAN, and to one beyond the router.
type podPaths struct{ route, tunnel path }

func newPodPaths(t *testing.T, hosts []*rig.Host, pods []*rig.Container) podPaths {
	to := func(i int) path {
		(&station{t: t, host: hosts[i]}).discard(&box{Container: pods[i]})
		return path{pods[0].Node, net.TCPAddrFromAddrPort(netip.AddrPortFrom(pods[i].IPv4, 80))}
	}
	return podPaths{to(1), to(2)}
}

// threeNodes have br_netfilter on, as Services need it.
func threeNodes(lan *rig.LAN) []*rig.Host {
	hosts := []*rig.Host{lan.Host("n0"), lan.Host("n1"), lan.RemoteHost("n2")}
	for _, host := range hosts {
		host.SetSysctl("bridge/bridge-nf-call-iptables", "1")
	}
	return hosts
}

func agentPaths(t *testing.T) podPaths {
	lan := rig.NewLAN(t)
	control, hosts := lan.Host("control"), threeNodes(lan)
	var daemons []*rig.Process
	api := control.StartAPIServer(func(argv ...string) { daemons = append(daemons, control.Start(exec.Command(argv[0], argv[1:]...))) },
		"--disable-admission-plugins", "ServiceAccount")
	var nodes []*rig.KubeNode
	for i, host := range hosts {
		nodes = append(nodes, api.Register(host, i))
	}
	var pods []*rig.Container
	for _, node := range nodes {
		node.RunAgent()
		pods = append(pods, node.AddPod("pod-"+node.Name))
	}
	for _, daemon := range daemons { // which would take CPU from the streams
		daemon.Kill()
	}
	return newPodPaths(t, hosts, pods)
}

// handMadePaths joins the reference's bridges by the same routes and VXLAN, with the least that masquerades egress.
func handMadePaths(t *testing.T) podPaths {
	hosts := threeNodes(rig.NewLAN(t))
	var pods []*rig.Container
	for i, host := range hosts {
		pod := host.Container("pod")
		pod.MustAdd(rig.Chain("1.0.0", "pods", fmt.Sprintf(
			`{"type": "bridge", "isDefaultGateway": true, "mtu": 1450, "ipam": {"type": "host-local", "subnet": "10.244.%d.0/24"}}`, i)))
		host.Run("nft", "add table ip nat { chain postrouting { type nat hook postrouting priority 100; ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade; }; }")
		pods = append(pods, pod)
	}
	for _, ends := range [][2]int{{0, 1}, {1, 0}} {
		hosts[ends[0]].Sh("ip route add 10.244.%d.0/24 via %s", ends[1], hosts[ends[1]].IPv4)
	}
	for _, ends := range [][2]int{{0, 2}, {2, 0}} {
		hosts[ends[0]].Sh(`ip link add vx address 02:00:00:00:01:0%[1]d mtu 1450 up type vxlan id 1 dstport 4789 local %[3]s nolearning udpcsum
			ip neigh add 10.244.%[2]d.0 lladdr 02:00:00:00:01:0%[2]d dev vx
			bridge fdb add 02:00:00:00:01:0%[2]d dev vx dst %[4]s
			ip route add 10.244.%[2]d.0/24 via 10.244.%[2]d.0 dev vx onlink`, ends[0], ends[1], hosts[ends[0]].IPv4, hosts[ends[1]].IPv4)
	}
	return newPodPaths(t, hosts, pods)
}

func TestPodToPod(t *testing.T) {
	agent, byHand := agentPaths(t), handMadePaths(t)
	compare := func(title string, paths ...path) {
		var rates [2]samples
		for round := range 3 * *rounds {
			for turn := range paths {
				i := (round + turn) % len(paths)
				rates[i] = append(rates[i], paths[i].bytes()*8/1e9)
			}
		}
		got, theirs := rates[0].median(), rates[1].median()
		report(title, fmt.Sprintf("%.1f Gbit/s", got), fmt.Sprintf("%.1f Gbit/s", theirs)).atLeast(0.97, got/theirs, "one made by hand")
	}
	compare("TCP between pods on two nodes, by a route", agent.route, byHand.route)
	compare("TCP between pods on two nodes, by the tunnel", agent.tunnel, byHand.tunnel)
}
