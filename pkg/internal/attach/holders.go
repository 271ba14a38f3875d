package attach

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Holders says whose each address is, and which policies select it.
type Holders struct {
	// ByAddress has the live attachments, and the allocations on a Nomad cluster's other clients.
	ByAddress map[netip.Addr]*store.Record

	policies *files.Set
	ofPods   daemon.PodPolicies
}

// Holders has at least those of addrs. It takes no lock. With an error, it returns as much as it could read.
func (h *Host) Holders(addrs []netip.Addr) (Holders, error) {
	found := Holders{ByAddress: map[netip.Addr]*store.Record{}}
	err := h.inv.Peek(func(tx *inventory.Tx) error {
		state, facts, err := tx.WholeState()
		found.policies = state.Policies.Set
		for _, r := range facts.Live(state.Records) {
			for _, held := range r.Addresses {
				found.ByAddress[held.Prefix.Addr()] = r
			}
		}
		return errors.Join(err, found.addRemote(state.Cluster, addrs))
	})
	var podsErr error
	found.ofPods, podsErr = daemon.LoadPodPolicies()
	return found, errors.Join(err, podsErr)
}

// addRemote reads the allocations of only those clients that have one of addrs.
func (h Holders) addRemote(cluster model.Cluster, addrs []netip.Addr) (err error) {
	wanted := func(subnet netip.Prefix) bool { return slices.ContainsFunc(addrs, subnet.Contains) }
	clients := slices.DeleteFunc(slices.Clone(cluster.Clients), func(c store.Client) bool { return !slices.ContainsFunc(c.Subnets, wanted) })
	cluster.Allocations, err = inventory.LoadAllocations(clients)
	for _, remote := range cluster.Remotes() {
		for _, addr := range remote.Addrs {
			h.ByAddress[addr] = remote.Record()
		}
	}
	return err
}

// Policies names the policies that had a say in a report about the holder of addr.
// Of NetworkPolicies, only the names are known here, so it gives all that select the pod.
func (h Holders) Policies(addr netip.Addr, report policy.Report) []string {
	names, r := []string{}, h.ByAddress[addr]
	if r == nil {
		return names
	}
	if h.policies != nil {
		for _, p := range h.policies.Selecting(model.Identity(r)) {
			directions := p.Limits
			if report.Audit {
				directions = p.Audits
			}
			if directions[report.Direction] {
				names = append(names, p.Name)
			}
		}
	}
	if report.Audit {
		return names
	}
	return append(names, h.ofPods[r.Name]...)
}
