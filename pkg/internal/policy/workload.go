package policy

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// workloadChain takes a workload's identifier.
func workloadChain(v view, owner string) string {
	return v.name(v.String() + "_of_" + owner)
}

// addWorkload adds all that names w to the inet table and the bridge table.
func (p *Program) addWorkload(inet, bridge *builder, w Workload) {
	for _, addr := range w.Addrs {
		p.addPeer(inet, w, addr)
	}
	if w.Remote {
		return
	}
	var limited, judged [2]bool
	for _, d := range Directions {
		policies := p.Limiting(w.Policies, d)
		// Beside a policy that limits, an audited one could only allow more.
		if limited[d] = len(policies) > 0; !limited[d] {
			policies = p.auditing(w.Policies, d)
		}
		if judged[d] = len(policies) > 0; judged[d] {
			for _, v := range viewsOf(d) {
				inet.addChain(inet.chainOf(w, v, policies, !limited[d]))
			}
		}
	}
	for _, addr := range w.Addrs {
		addAddress(inet, w, addr, judged)
	}
	if w.Veth != "" {
		addVeth(bridge, w, limited)
	}
}

// addPeer puts one of w's addresses in the sets that policies look peers up in.
func (p *Program) addPeer(inet *builder, w Workload, addr netip.Addr) {
	f := nft.FamilyOf(addr)
	for _, group := range w.Groups {
		if p.groups[group] {
			inet.addKey(groupSet(f, group), addr.AsSlice())
		}
	}
	if p.namespaces && w.Namespace != "" {
		inet.addKey(namespaceSet(f, w.Namespace), addr.AsSlice())
	}
	for _, port := range w.Ports {
		if p.namedPorts[port.byName()] {
			inet.addKey(namedPortSet(f, port), addr.AsSlice(), nft.Port(port.First))
		}
	}
}

func addAddress(inet *builder, w Workload, addr netip.Addr, judged [2]bool) {
	f, key := nft.FamilyOf(addr), addr.AsSlice()
	inet.addElement(workloadsSet(f), nft.Element{Key: string(key), Comment: identifier(w.Name)})
	if w.Bridge != "" {
		inet.addKey(pinnedSet(f), key)
		inet.addKey(originsSet(f), nft.Ifname(w.Bridge), key)
	}
	if judged[Ingress] || judged[Egress] {
		inet.addKey(selfSet(f), key, key)
	}
	for _, d := range Directions {
		if !judged[d] {
			continue
		}
		for _, v := range viewsOf(d) {
			inet.addElement(dispatchMap(f, v), nft.Element{Key: string(key), Verdict: expr.Verdict{Kind: expr.VerdictGoto, Chain: workloadChain(v, identifier(w.Name))}})
		}
	}
}

func addVeth(bridge *builder, w Workload, limited [2]bool) {
	veth := nft.Ifname(w.Veth)
	bridge.addKey(vethsSet, veth)
	if w.DHCP {
		bridge.addKey(dhcpSet, veth)
	}
	for _, d := range Directions {
		if limited[d] {
			bridge.addKey(limitedVeths(d), veth)
		}
	}
	for _, addr := range w.Addrs {
		f := nft.FamilyOf(addr)
		bridge.addKey(pinnedSet(f), addr.AsSlice())
		bridge.addKey(originsSet(f), veth, addr.AsSlice())
		if limited[Ingress] {
			bridge.addKey(limitedSet(f), addr.AsSlice())
		}
	}
}

// chainOf judges one workload's connections.
func (t *builder) chainOf(w Workload, v view, policies []*Policy, audit bool) nft.Chain {
	first := commonChain
	if audit {
		first = exemptChain
	}
	rules := []nft.Rule{nft.NewRule("whatever the policies", nft.Jump(first))}
	if w.DHCP {
		rules = append(rules, nft.NewRule("DHCP", nft.IP4.Only(), v.dhcp(), nft.Accept()))
	}
	for _, policy := range policies {
		purpose := fmt.Sprintf("policy %+q", policy.Name)
		for _, rule := range policy.Rules[v.Direction] {
			if w.Namespace == "" || !slices.ContainsFunc(rule.Peers, func(p Peer) bool { return p.Kind == SameNamespace }) {
				continue
			}
			for _, f := range nft.Families {
				// Only the set of a family that w has is sure to exist.
				if slices.ContainsFunc(w.Addrs, func(a netip.Addr) bool { return a.Is6() == f.IPv6 }) {
					rules = append(rules, nft.NewRule(purpose, f.Only(), nft.In(namespaceSet(f, w.Namespace).Name, v.peer(f)), t.allowPorts(v, rule.Ports)))
				}
			}
		}
		if len(policy.Rules[v.Direction]) > 0 {
			rules = append(rules, nft.NewRule(purpose, nft.Jump(allowChain(v, policy.Name))))
		}
	}
	return nft.Chain{Name: workloadChain(v, identifier(w.Name)), Rules: append(rules, t.lastRules(v, audit)...)}
}
