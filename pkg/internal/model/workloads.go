package model

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// lostJob holds, by direction, the policy of a container that some policy may
// select by a name that is lost. No file can give a name a control character.
var lostJob = [2]policy.Policy{
	policy.Ingress: {Name: "lost job\tingress", Limits: [2]bool{policy.Ingress: true}},
	policy.Egress:  {Name: "lost job\tegress", Limits: [2]bool{policy.Egress: true}},
}

func compilable(set *files.Set) []policy.Policy { return append(set.Model(), lostJob[:]...) }

// Identity returns what selectors see of r.
func Identity(r *store.Record) files.Identity {
	return files.Identity{Network: r.Network.Name, Namespace: r.Workload.Namespace, Job: r.Workload.Name, Group: r.Workload.Group}
}

// uncovered says why policy cannot see all of r's traffic, or is empty if it can.
func uncovered(r *store.Record) string {
	switch {
	case !r.OwnsLink():
		return "another plugin makes its link"
	case r.VLANs.Native != 0 || len(r.VLANs.Trunk) > 0:
		return "it is on a VLAN"
	}
	return ""
}

// closedDirections returns the directions in which r is closed because its job or its group is not known.
func closedDirections(set *files.Set, r *store.Record) (closed []policy.Direction) {
	for _, d := range policy.Directions {
		if r.WorkloadLost && undecided(set, r, d) || needsGroup(set, r, d) {
			closed = append(closed, d)
		}
	}
	return closed
}

// needsGroup reports whether r's group is not known, and a policy limits direction d of some group of its job.
func needsGroup(set *files.Set, r *store.Record, d policy.Direction) bool {
	return r.Workload.Group == "" && slices.ContainsFunc(set.Policies, func(p files.Policy) bool {
		job := p.Select
		job.Group = ""
		return p.Limits[d] && job != p.Select && job.Matches(Identity(r))
	})
}

// undecided reports whether a policy that does not select r might, if r had other
// names for its job, and would then limit direction d.
func undecided(set *files.Set, r *store.Record, d policy.Direction) bool {
	return slices.ContainsFunc(set.Policies, func(p files.Policy) bool {
		network := r.Network.Name == "" || files.Matches(p.Select.Network, r.Network.Name)
		return p.Limits[d] && network && !p.Select.Matches(Identity(r))
	})
}

// limiting returns the names of the policies that limit r.
func limiting(set *files.Set, r *store.Record) []string {
	var names []string
	for _, p := range set.Selecting(Identity(r)) {
		if p.Limits != [2]bool{} {
			names = append(names, p.Name)
		}
	}
	for _, d := range closedDirections(set, r) {
		names = append(names, lostJob[d].Name)
	}
	return names
}

func workload(set *files.Set, r *store.Record) policy.Workload {
	w := policy.Workload{Name: r.Name, Addrs: kernel.Addrs(r.Addresses), Policies: limiting(set, r), DHCP: r.Delegate != nil && r.Delegate.Type == "dhcp"}
	for _, p := range set.Selecting(Identity(r)) {
		if p.Audited() {
			w.Policies = append(w.Policies, p.Name)
		}
	}
	if r.OwnsLink() {
		w.Veth = r.Name
	}
	// An address that others could use must open nothing.
	if uncovered(r) == "" {
		w.Bridge, w.Namespace, w.Groups = r.Network.Bridge, r.Workload.Namespace, set.Groups(Identity(r))
	}
	return w
}

// workloads gives each address to one workload. gangway's own veths come first,
// since the record of another plugin's link may have outlived its container.
func workloads(set *files.Set, records []*store.Record) []policy.Workload {
	var all []policy.Workload
	taken := map[netip.Addr]bool{}
	for _, own := range []bool{true, false} {
		for _, r := range slices.Backward(records) {
			if !r.IsNetworked() || r.OwnsLink() != own {
				continue
			}
			w := workload(set, r)
			w.Addrs = slices.DeleteFunc(w.Addrs, func(addr netip.Addr) bool { return taken[addr] })
			for _, addr := range w.Addrs {
				taken[addr] = true
			}
			all = append(all, w)
		}
	}
	return all
}
