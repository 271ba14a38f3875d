package attach

import (
	"errors"
	"maps"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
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

// InForce is the policies that hold on a host.
type InForce struct {
	// BySource has their names, by the file or other place that they came from.
	BySource map[string][]string
	// Audited is BySource for those that change no verdict, which that leaves out.
	Audited map[string][]string
	// Problem says why the files on disk are not the ones in force, or is empty.
	Problem string
}

// PoliciesInForce returns the policies of the files, and the NetworkPolicies that select this node's pods.
// It takes no lock.
func (h *Host) PoliciesInForce() (InForce, error) {
	found := InForce{BySource: map[string][]string{}, Audited: map[string][]string{}}
	err := h.inv.Peek(func(tx *inventory.Tx) error {
		policies, err := tx.Policies()
		switch edited, _ := tx.PoliciesEdited(); { // Policies has read the files
		case policies.Invalid != nil:
			found.Problem = model.ErrInvalidPolicy(policies.Invalid).Error()
		case edited:
			found.Problem = "the files in " + files.Dir + " have changed, and take effect at the next ADD or `gangway repair`"
		}
		if policies.Set != nil {
			for _, p := range policies.Set.Policies {
				into := found.BySource
				if p.Audited() {
					into = found.Audited
				}
				into[p.File] = append(into[p.File], p.Name)
			}
		}
		return err
	})
	ofPods, podsErr := daemon.LoadPodPolicies()
	if names := slices.Concat(slices.Collect(maps.Values(ofPods))...); len(names) > 0 {
		found.BySource["NetworkPolicy"] = slices.Compact(slices.Sorted(slices.Values(names)))
	}
	return found, errors.Join(err, podsErr)
}
