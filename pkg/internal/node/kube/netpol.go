package kube

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// networkPolicy is a NetworkPolicy in the compiler's terms, with the selectors
// that the compiler leaves to its front ends.
type networkPolicy struct {
	policy.Policy
	selects labels.Selector
	// groups has those that the rules mention, by name.
	groups map[string]group
}

// group is the pods that one peer selects.
type group struct {
	// namespaces is nil for the pods of the one namespace.
	namespaces labels.Selector
	namespace  string
	pods       labels.Selector
}

// name is the same for peers that select the same pods, which so share a set.
func (g group) name() string {
	if g.namespaces == nil {
		return fmt.Sprintf("pods {%s} in %s", g.pods, g.namespace)
	}
	return fmt.Sprintf("pods {%s} in {%s}", g.pods, g.namespaces)
}

// covers is false for a namespace whose labels are not known yet, which a
// selector with NotIn would otherwise match.
func (g group) covers(name string, n *namespace) bool {
	if g.namespaces == nil {
		return name == g.namespace
	}
	return n != nil && g.namespaces.Matches(n.labels)
}

// readPolicy never fails open. A peer or a port that it cannot read allows nothing,
// and the rest of the policy holds. With such a podSelector, the policy selects its
// whole namespace and allows nothing.
func readPolicy(np *networkingv1.NetworkPolicy) *networkPolicy {
	p := &networkPolicy{groups: map[string]group{}}
	p.Name = keyOf(np).String()
	p.Limits[policy.Ingress] = slices.Contains(np.Spec.PolicyTypes, networkingv1.PolicyTypeIngress)
	p.Limits[policy.Egress] = slices.Contains(np.Spec.PolicyTypes, networkingv1.PolicyTypeEgress)
	var err error
	if p.selects, err = metav1.LabelSelectorAsSelector(&np.Spec.PodSelector); err != nil {
		slog.Error("a NetworkPolicy is invalid, and allows nothing until it is corrected", "policy", p.Name, "err", err)
		p.selects = labels.Everything()
		return p
	}
	for _, rule := range np.Spec.Ingress {
		err = errors.Join(err, p.addRule(policy.Ingress, np.Namespace, rule.From, rule.Ports))
	}
	for _, rule := range np.Spec.Egress {
		err = errors.Join(err, p.addRule(policy.Egress, np.Namespace, rule.To, rule.Ports))
	}
	if err != nil {
		slog.Error("part of a NetworkPolicy is invalid, and that part allows nothing", "policy", p.Name, "err", err)
	}
	return p
}

func (p *networkPolicy) addRule(d policy.Direction, namespace string, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) (errs error) {
	if !p.Limits[d] {
		return nil
	}
	var rule policy.Rule
	for _, peer := range peers {
		read, err := p.readPeer(namespace, peer)
		rule.Peers, errs = append(rule.Peers, read...), errors.Join(errs, err)
	}
	for _, port := range ports {
		read, err := readPort(port)
		rule.Ports, errs = append(rule.Ports, read...), errors.Join(errs, err)
	}
	// A rule whose list has become empty would allow all.
	lostPeers, lostPorts := len(peers) > 0 && rule.Peers == nil, len(ports) > 0 && rule.Ports == nil
	if !lostPeers && !lostPorts {
		p.Rules[d] = append(p.Rules[d], rule)
	}
	return errs
}

func (p *networkPolicy) readPeer(namespace string, peer networkingv1.NetworkPolicyPeer) ([]policy.Peer, error) {
	if peer.IPBlock != nil {
		block, err := readBlock(peer.IPBlock)
		if err != nil {
			return nil, err
		}
		// An ipBlock goes by the address alone, so it covers the node too.
		host := block
		host.Kind = policy.Host
		return []policy.Peer{block, host}, nil
	}
	g, err := readGroup(namespace, peer)
	if err != nil {
		return nil, err
	}
	p.groups[g.name()] = g
	return []policy.Peer{{Kind: policy.Group, Group: g.name()}}, nil
}

func readPort(port networkingv1.NetworkPolicyPort) ([]policy.Port, error) {
	name := ptr.Deref(port.Protocol, corev1.ProtocolTCP)
	out := policy.Port{Protocol: protocols[name]}
	switch {
	case out.Protocol == 0:
		return nil, fmt.Errorf("protocol %q is unknown", name)
	case port.Port == nil:
	case port.Port.Type == intstr.String:
		out.Name = port.Port.StrVal
	default:
		out.First, out.Last = uint16(port.Port.IntVal), uint16(ptr.Deref(port.EndPort, port.Port.IntVal))
	}
	return []policy.Port{out}, nil
}

func readBlock(block *networkingv1.IPBlock) (policy.Peer, error) {
	var prefixes []netip.Prefix
	for _, text := range append([]string{block.CIDR}, block.Except...) {
		prefix := parsePrefix(text)
		if !prefix.IsValid() {
			return policy.Peer{}, fmt.Errorf("ipBlock has %q, which is no CIDR", text)
		}
		prefixes = append(prefixes, prefix)
	}
	return policy.Peer{Kind: policy.Block, CIDR: prefixes[0], Except: prefixes[1:]}, nil
}

func readGroup(namespace string, peer networkingv1.NetworkPolicyPeer) (g group, err error) {
	if peer.PodSelector == nil && peer.NamespaceSelector == nil {
		return g, fmt.Errorf("a peer is of a kind that this release does not know")
	}
	g.pods, err = metav1.LabelSelectorAsSelector(cmp.Or(peer.PodSelector, &metav1.LabelSelector{}))
	if err != nil || peer.NamespaceSelector == nil {
		g.namespace = namespace
		return g, err
	}
	g.namespaces, err = metav1.LabelSelectorAsSelector(peer.NamespaceSelector)
	return g, err
}
