package attach

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Withdraw undoes SetUp for each network that has had no container, and that now
// overlaps an address of the host. At boot, SetUp comes before DHCP, VPNs and Docker
// have given the host theirs. It returns the networks' names.
func (h *Host) Withdraw() (names []string, err error) {
	some := false
	err = h.inv.Peek(func(tx *inventory.Tx) error {
		some = slices.ContainsFunc(tx.Plan.Networks, (*store.Network).NeverUsed)
		return nil
	})
	if !some {
		return nil, err
	}
	uses, err := h.inv.Links.Uses() // outside the lock, as the host may have many routes
	if err != nil {
		return nil, err
	}
	err = update(h.inv, func(tx *inventory.Tx) error {
		_, facts, err := tx.State()
		if err != nil {
			return err
		}
		facts.Uses = uses
		for _, n := range tx.Plan.Networks {
			if n.NeverUsed() && !n.Retired && model.Overlaps(n, facts) {
				n.Retired, names = true, append(names, n.Name)
			}
		}
		if len(names) == 0 {
			return nil
		}
		return tx.AskForDiff()
	})
	return names, err
}
