package attach

import (
	"errors"
	"net/netip"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Holders says whose each address is, and which policies select it.
type Holders struct {
	// ByAddress has the live attachments.
	ByAddress map[netip.Addr]*store.Record

	policies *files.Set
	ofPods   daemon.PodPolicies
}

// Holders takes no lock. With an error, it returns as much as it could read.
func (h *Host) Holders() (Holders, error) {
	found := Holders{ByAddress: map[netip.Addr]*store.Record{}}
	err := h.inv.Peek(func(tx *inventory.Tx) error {
		state, facts, err := tx.WholeState()
		found.policies = state.Policies.Set
		for _, r := range facts.Live(state.Records) {
			for _, held := range r.Addresses {
				found.ByAddress[held.Prefix.Addr()] = r
			}
		}
		return err
	})
	var podsErr error
	found.ofPods, podsErr = daemon.LoadPodPolicies()
	return found, errors.Join(err, podsErr)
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
