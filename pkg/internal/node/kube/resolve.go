package kube

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// attachment is one of gangway's veths on this node. Its record has a pod's
// addresses well before the API server does. A pod that another plugin attached
// is one with no veth.
type attachment struct {
	veth  string
	addrs []netip.Addr
	pod   key
	// otherNetwork says that it is not on the cluster's, so that no NetworkPolicy covers it.
	otherNetwork bool
}

func (a attachment) name() string { return a.pod.String() + " " + a.veth }

// resolver turns selectors into the compiler's workloads. It keeps only the
// policies that select a pod on this node, and only the pods that those mention.
type resolver struct {
	cluster *cluster
	// enforcing says that the cluster has any policy.
	enforcing bool
	active    []*networkPolicy
	groups    map[string]group
	// groupsIn has the names of the groups that cover each namespace seen so far.
	groupsIn map[string][]string
	// egressPorts has the names of ports that are looked up on a peer.
	egressPorts map[string]bool
	// gateways are the other nodes', and blocksChanged says that they have changed an active policy.
	gateways      map[netip.Addr]netip.Addr
	blocksChanged bool

	local      map[string]policy.Workload
	localAddrs map[netip.Addr]bool
	remote     map[string]policy.Workload
}

// delta is how a resolver's ruleset changed.
type delta struct {
	// policies says that more than the workloads changed.
	policies      bool
	before, after []policy.Workload
	// released are the addresses that have left pods on other nodes. ADD sees to this node's.
	released []netip.Addr
}

// refresh takes in the cluster's news. Unless the policies in force here or a
// namespace changed, it looks only at this node's pods and at those that changed.
func (r *resolver) refresh(attachments []attachment) delta {
	c := r.cluster
	selecting, active := r.selecting(attachments)
	enforcing := len(c.policies) > 0
	d := delta{policies: enforcing != r.enforcing || !slices.Equal(active, r.active) || r.blocksChanged}
	r.blocksChanged = false
	if d.policies || c.namespacesChanged || r.remote == nil {
		r.activate(enforcing, active)
	}

	local, addrs := map[string]policy.Workload{}, map[netip.Addr]bool{}
	for _, a := range attachments {
		if w, known := r.localWorkload(a, selecting[a.name()]); known {
			local[w.Name] = w
		}
		for _, addr := range a.addrs {
			addrs[addr] = true
		}
	}
	for _, name := range unionKeys(r.local, local) {
		d.note(r.local[name], local[name])
	}
	for _, addr := range unionKeys(r.localAddrs, addrs) {
		for _, k := range c.claims[addr] {
			c.changedPods[k] = true
		}
	}
	r.local, r.localAddrs = local, addrs

	for k := range c.changedPods {
		name, w := k.String(), r.remoteWorkload(k)
		d.note(r.remote[name], w)
		for _, addr := range r.remote[name].Addrs {
			if !slices.Contains(c.claims[addr], k) || c.owner(addr) != k {
				d.released = append(d.released, addr)
			}
		}
		r.remote[name] = w
		if w.Name == "" {
			delete(r.remote, name)
		}
	}
	// A map that was cleared still costs its largest size to walk.
	c.changedPods, c.namespacesChanged, c.policiesChanged = map[key]bool{}, false, false
	return d
}

func unionKeys[K comparable, V any](a, b map[K]V) []K {
	keys := slices.Collect(maps.Keys(a))
	for k := range b {
		if _, both := a[k]; !both {
			keys = append(keys, k)
		}
	}
	return keys
}

// note takes a workload with no name for one that is absent.
func (d *delta) note(before, after policy.Workload) {
	if reflect.DeepEqual(before, after) {
		return
	}
	if before.Name != "" {
		d.before = append(d.before, before)
	}
	if after.Name != "" {
		d.after = append(d.after, after)
	}
}

// localPod returns nil until the API server has said that the pod is on this node.
func (r *resolver) localPod(a attachment) *pod {
	if p := r.cluster.pods[a.pod]; p != nil && p.node == r.cluster.self {
		return p
	}
	return nil
}

// selecting returns the names of the policies that select each attachment, and all those policies.
func (r *resolver) selecting(attachments []attachment) (map[string][]string, []*networkPolicy) {
	names, active := map[string][]string{}, map[*networkPolicy]bool{}
	for _, a := range attachments {
		p := r.localPod(a)
		for _, np := range r.cluster.policiesIn[a.pod.Namespace] {
			if p != nil && np.selects.Matches(p.labels) {
				names[a.name()], active[np] = append(names[a.name()], np.Name), true
			}
		}
		slices.Sort(names[a.name()])
	}
	return names, slices.SortedFunc(maps.Keys(active), func(a, b *networkPolicy) int { return cmp.Compare(a.Name, b.Name) })
}

// activate makes these the policies in force, so that every pod needs a new look.
func (r *resolver) activate(enforcing bool, active []*networkPolicy) {
	r.enforcing, r.active = enforcing, active
	r.groups, r.groupsIn, r.egressPorts = map[string]group{}, map[string][]string{}, map[string]bool{}
	for _, np := range active {
		maps.Copy(r.groups, np.groups)
		for _, rule := range np.Rules[policy.Egress] {
			for _, port := range rule.Ports {
				r.egressPorts[port.Name] = true
			}
		}
	}
	if r.remote == nil {
		r.remote = map[string]policy.Workload{}
	}
	for k := range r.cluster.pods {
		r.cluster.changedPods[k] = true
	}
}

func (r *resolver) groupsOf(namespace string, p *pod) []string {
	candidates, seen := r.groupsIn[namespace]
	if !seen {
		for name, g := range r.groups {
			if g.covers(namespace, r.cluster.namespaces[key{Name: namespace}]) {
				candidates = append(candidates, name)
			}
		}
		slices.Sort(candidates)
		r.groupsIn[namespace] = candidates
	}
	var names []string
	for _, name := range candidates {
		if r.groups[name].pods.Matches(p.labels) {
			names = append(names, name)
		}
	}
	return names
}

// localWorkload reports false for a pod whose labels are not known, which then stays closed.
func (r *resolver) localWorkload(a attachment, policies []string) (policy.Workload, bool) {
	if a.otherNetwork {
		return policy.Workload{Name: a.veth, Veth: a.veth}, true
	}
	p := r.localPod(a)
	if p == nil {
		return policy.Workload{}, false
	}
	w := policy.Workload{Name: a.name(), Addrs: a.addrs, Groups: r.groupsOf(a.pod.Namespace, p), Ports: p.ports, Policies: policies, Veth: a.veth}
	if a.veth != "" {
		w.Bridge = bridgeName
	}
	return w, true
}

// remoteWorkload returns the zero value unless the pod is on another node, and a policy here mentions it.
func (r *resolver) remoteWorkload(k key) policy.Workload {
	c := r.cluster
	p := c.pods[k]
	if p == nil || p.node == c.self {
		return policy.Workload{}
	}
	w := policy.Workload{Name: k.String(), Remote: true, Groups: r.groupsOf(k.Namespace, p)}
	for _, port := range p.ports {
		if r.egressPorts[port.Name] {
			w.Ports = append(w.Ports, port)
		}
	}
	for _, addr := range p.addrs {
		if !r.localAddrs[addr] && c.owner(addr) == k {
			w.Addrs = append(w.Addrs, addr)
		}
	}
	if w.Addrs == nil || w.Groups == nil && w.Ports == nil {
		return policy.Workload{}
	}
	return w
}

func (r *resolver) policies() []policy.Policy {
	var policies []policy.Policy
	for _, np := range r.active {
		policies = append(policies, policy.WithGateways(np.Policy, r.gateways))
	}
	return policies
}

// setGateways reports whether the kernel's rules must change for them.
func (r *resolver) setGateways(gateways map[netip.Addr]netip.Addr) bool {
	before := r.policies()
	r.gateways = gateways
	r.blocksChanged = r.blocksChanged || !reflect.DeepEqual(before, r.policies())
	return r.blocksChanged
}

// ruleset returns all that the kernel should enforce.
func (r *resolver) ruleset() policy.Ruleset {
	if !r.enforcing {
		return policy.Ruleset{}
	}
	workloads := slices.AppendSeq(slices.Collect(maps.Values(r.local)), maps.Values(r.remote))
	slices.SortFunc(workloads, func(a, b policy.Workload) int { return cmp.Compare(a.Name, b.Name) })
	return policy.Ruleset{Policies: r.policies(), Workloads: workloads, CloseUnknown: true}
}
