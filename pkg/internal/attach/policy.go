package attach

import (
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
)

// PolicyStatus is what the policies in force make of one attachment.
type PolicyStatus struct {
	// Selecting holds the policies that select it.
	Selecting []files.Policy
	// NetworkPolicies names those of Kubernetes that select it.
	NetworkPolicies []string
	Drops           policy.Drops
}

// Policies returns what the policies in force, and NetworkPolicy, make of attachments,
// by their names. It is empty on a host with no policy.
func (h *Host) Policies(attachments ...Attachment) (map[string]PolicyStatus, error) {
	statuses := map[string]PolicyStatus{}
	err := h.inv.Read(func(tx *inventory.Tx) error {
		policies, err := tx.LikelyPolicies()
		if policies.Set == nil {
			return err
		}
		for _, a := range attachments {
			drops, err := tx.Enforcer().Drops(a.Name)
			if err != nil {
				return err
			}
			statuses[a.Name] = PolicyStatus{Selecting: policies.Set.Selecting(model.Identity(a.Record)), Drops: drops}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return statuses, addNetworkPolicies(h.inv, statuses, attachments)
}
