package kube

import (
	"cmp"
	"net/netip"
	"reflect"
	"slices"
)

// cluster is what the API server has said, and what of that is news.
type cluster struct {
	self       string
	nodes      map[key]*node
	pods       map[key]*pod
	namespaces map[key]*namespace
	policies   map[key]*networkPolicy

	// statuses has those of the nodes that have one, and localPods the pods on this node.
	statuses  map[key]*nodeStatus
	localPods map[key]bool
	// departed holds the addresses of deleted nodes while they have pods. A node
	// gets a new pod CIDR by being deleted and registered again.
	departed map[string]*node
	// claims lists the pods whose status has each address. There are two when
	// the address is reused before its last pod is deleted.
	claims map[netip.Addr][]key
	// policiesIn indexes policies by namespace, and then by name.
	policiesIn map[string]map[string]*networkPolicy

	// Whoever acts on the news clears it.
	topologyChanged, namespacesChanged, policiesChanged bool
	// localChanged is about this node's status and pods.
	localChanged bool
	changedPods  map[key]bool
}

func newCluster(self string) *cluster {
	return &cluster{
		self: self, nodes: map[key]*node{}, pods: map[key]*pod{}, namespaces: map[key]*namespace{}, policies: map[key]*networkPolicy{},
		statuses: map[key]*nodeStatus{}, localPods: map[key]bool{},
		departed: map[string]*node{}, claims: map[netip.Addr][]key{}, policiesIn: map[string]map[string]*networkPolicy{}, changedPods: map[key]bool{},
	}
}

// put stores value, or deletes for nil, and reports whether that is a change.
func put[T any](objects map[key]*T, k key, value *T) bool {
	if reflect.DeepEqual(objects[k], value) {
		return false
	}
	if value == nil {
		delete(objects, k)
	} else {
		objects[k] = value
	}
	return true
}

func (c *cluster) node(name string) *node { return c.nodes[key{Name: name}] }

func (c *cluster) setNode(k key, n *node) {
	old := c.nodes[k]
	if !put(c.nodes, k, n) {
		return
	}
	c.topologyChanged = true
	if n.routable() {
		delete(c.departed, k.Name)
	} else if old.routable() {
		c.departed[k.Name] = &node{addrs: old.addrs}
	}
}

func (c *cluster) setPod(k key, p *pod) {
	old := c.pods[k]
	if !put(c.pods, k, p) {
		return
	}
	c.changedPods[k] = true
	if c.localPods[k] {
		delete(c.localPods, k)
		c.localChanged = true
	}
	if p != nil && p.node == c.self {
		c.localPods[k], c.localChanged = true, true
	}
	if old != nil && p != nil && old.node == p.node && old.created.Equal(p.created) && slices.Equal(old.addrs, p.addrs) {
		return
	}
	if old != nil {
		for _, addr := range old.addrs {
			c.claims[addr] = slices.DeleteFunc(c.claims[addr], func(other key) bool { return other == k })
			if len(c.claims[addr]) == 0 {
				delete(c.claims, addr)
			}
			c.addressChanged(addr, old.node)
		}
	}
	if p != nil {
		for _, addr := range p.addrs {
			c.claims[addr] = append(c.claims[addr], k)
			c.addressChanged(addr, p.node)
		}
	}
}

// addressChanged notes that a pod on a node took addr or gave it up.
func (c *cluster) addressChanged(addr netip.Addr, node string) {
	c.topologyChanged = c.topologyChanged || c.isStray(addr, node)
	for _, k := range c.claims[addr] {
		c.changedPods[k] = true
		c.topologyChanged = c.topologyChanged || c.isStray(addr, c.pods[k].node)
	}
}

// isStray reports whether a pod's address lies outside its node's CIDRs. The pods
// of a node that never had one are on some other network.
func (c *cluster) isStray(addr netip.Addr, name string) bool {
	n := c.node(name)
	return c.departed[name] != nil || n.routable() && !n.holds(addr)
}

// owner returns the newest of the pods that claim addr.
func (c *cluster) owner(addr netip.Addr) key {
	return slices.MaxFunc(c.claims[addr], func(a, b key) int {
		return cmp.Or(c.pods[a].created.Compare(c.pods[b].created), cmp.Compare(a.String(), b.String()))
	})
}

func (c *cluster) setNamespace(k key, n *namespace) {
	if put(c.namespaces, k, n) {
		c.namespacesChanged = true
	}
}

func (c *cluster) setPolicy(k key, p *networkPolicy) {
	if !put(c.policies, k, p) {
		return
	}
	c.policiesChanged = true
	if c.policiesIn[k.Namespace] == nil {
		c.policiesIn[k.Namespace] = map[string]*networkPolicy{}
	}
	in := c.policiesIn[k.Namespace]
	in[k.Name] = p
	if p == nil {
		delete(in, k.Name)
	}
	if len(in) == 0 {
		delete(c.policiesIn, k.Namespace)
	}
}
