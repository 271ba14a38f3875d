package kube

import (
	"net"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	netutils "k8s.io/utils/net"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// The agent keeps only these few fields of each object, which is what lets it
// hold a large cluster. A value never changes once it is made.

type key = types.NamespacedName

type node struct {
	// addrs has those of the preferred type first.
	addrs   []netip.Addr
	subnets []netip.Prefix
	created time.Time
	// status is set only on the way to the cluster, which keeps it apart.
	status *nodeStatus
}

func (o Options) readNode(n *corev1.Node) *node {
	out := node{created: n.CreationTimestamp.Time, status: readNodeStatus(n)}
	kinds := []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP}
	if o.PreferExternal {
		slices.Reverse(kinds)
	}
	for _, kind := range kinds {
		for _, a := range n.Status.Addresses {
			if addr := parseAddr(a.Address); a.Type == kind && addr.IsValid() {
				out.addrs = append(out.addrs, addr)
			}
		}
	}
	for _, text := range n.Spec.PodCIDRs {
		if subnet := parsePrefix(text); subnet.IsValid() {
			out.subnets = append(out.subnets, subnet)
		}
	}
	return &out
}

func (n *node) routable() bool { return n != nil && len(n.addrs) > 0 && len(n.subnets) > 0 }

func (n *node) holds(addr netip.Addr) bool {
	return ipconv.Contains(n.subnets, addr)
}

type pod struct {
	node    string
	created time.Time
	labels  labels.Set
	addrs   []netip.Addr
	// ports are those with a name.
	ports []policy.Port
	hook  *hook
}

var protocols = map[corev1.Protocol]policy.Protocol{corev1.ProtocolTCP: policy.TCP, corev1.ProtocolUDP: policy.UDP, corev1.ProtocolSCTP: policy.SCTP}

// readPod returns nil for a pod that has no place on the pods' network.
func readPod(p *corev1.Pod) *pod {
	if p.Spec.HostNetwork || p.Spec.NodeName == "" || p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed {
		return nil
	}
	out := pod{node: p.Spec.NodeName, created: p.CreationTimestamp.Time, labels: p.Labels}
	for _, ip := range p.Status.PodIPs {
		if addr := parseAddr(ip.IP); addr.IsValid() {
			out.addrs = append(out.addrs, addr)
		}
	}
	out.hook = readHook(p, out.addrs)
	for _, container := range slices.Concat(p.Spec.Containers, p.Spec.InitContainers) {
		for _, port := range container.Ports {
			if number := uint16(port.ContainerPort); port.Name != "" {
				out.ports = append(out.ports, policy.Port{Protocol: protocols[port.Protocol], First: number, Last: number, Name: port.Name})
			}
		}
	}
	return &out
}

type namespace struct{ labels labels.Set }

func readNamespace(n *corev1.Namespace) *namespace { return &namespace{n.Labels} }

// parseAddr and parsePrefix accept what the API server does, leading zeros
// included. They return the zero value for anything else.
func parseAddr(text string) netip.Addr { return ipconv.Addr(netutils.ParseIPSloppy(text)) }

func parsePrefix(text string) netip.Prefix {
	_, network, err := netutils.ParseCIDRSloppy(text)
	if err != nil {
		return netip.Prefix{}
	}
	// Kubernetes reads ::ffff:192.0.2.0/120 as 192.0.2.0/24.
	if network.IP.To4() != nil {
		network.Mask = network.Mask[len(network.Mask)-net.IPv4len:]
	}
	return ipconv.Prefix(*network)
}
