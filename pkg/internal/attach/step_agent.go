package attach

import (
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
)

// claimAgent keeps a pod from starting open. The conflist outlives a reboot and
// the agent's rules do not, and kubelet starts pods as early as it does the agent.
// The table that it looks for is written after those of policy.
func claimAgent(tx *inventory.Tx, d *draft) ([]inventory.Conflict, error) {
	if !d.request.NeedsAgent {
		return nil, nil
	}
	table, err := tx.Ruleset.Table(overlay.GuardTable)
	if err == nil && !table.Exists {
		err = cnierr.New(types.ErrTryAgainLater, "network %s has needsAgent, and gangway-agent has not put its NetworkPolicy rules on this node yet; "+
			"if this lasts, read the log of the node's pod in the DaemonSet kube-system/gangway", d.request.Network.Name)
	}
	return nil, err
}

// endInheritedFlows ends the flows of an address's last pod, since known flows
// pass every policy. The agent may have been down when that pod went.
func endInheritedFlows(h *inventory.Host, d *draft) error {
	if !d.request.NeedsAgent || !d.announce {
		return nil
	}
	var addrs []netip.Addr
	for _, held := range d.record.Addresses {
		addrs = append(addrs, held.Prefix.Addr())
	}
	return h.Tables.ForgetAddresses(addrs)
}
