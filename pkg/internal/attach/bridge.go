package attach

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// makeBridge gives a network that is new or changed its bridge and gateways.
func makeBridge(tx *inventory.Tx, planned *store.Network) error {
	state, facts, err := tx.WholeState()
	if err != nil {
		return err
	}
	n := model.Describe(planned, facts)
	if err := takeOverBridge(tx, n, state, facts); err != nil {
		return err
	}
	if err := drift.Ensure(tx.Links.VerifyBridge(n)); err != nil || !link.ReadOnly() {
		return err
	}
	return ensureOrWarn(tx.Links.VerifyBridge(n))
}

// takeOverBridge readies a bridge that another program made, such as the
// reference plugin's cni0, unless it is the LAN.
func takeOverBridge(tx *inventory.Tx, n *kernel.Network, state model.State, facts model.Facts) error {
	bridge, err := tx.Links.Link(n.Bridge)
	if bridge == nil || n.LAN() || !n.Link.Gateway {
		return err
	}
	if n.Shared() {
		if err := tx.Links.PinMAC(bridge); err != nil {
			return err
		}
	}
	routed, err := tx.Links.Link(n.HostLink())
	if routed == nil || !n.Link.ForceAddress {
		return err
	}
	have, err := tx.Links.Addresses(routed.Attrs().Index)
	if err != nil {
		return err
	}
	var used []netip.Addr
	for _, r := range facts.Live(state.Records) {
		if r.Name != tx.Pending {
			used = append(used, kernel.Addrs(r.Addresses)...)
		}
	}
	want := model.Render(state, facts)
	for _, addr := range have {
		if !addr.Prefix.Addr().IsGlobalUnicast() || slices.ContainsFunc(used, addr.Prefix.Contains) || want.HasGateway(n.HostLink(), addr.Prefix) {
			continue
		}
		if err := tx.Links.RemoveAddress(routed, addr.Prefix); err != nil {
			return err
		}
	}
	return nil
}

// ensureOrWarn is drift.Ensure that also names the minor faults that have no mend.
func ensureOrWarn(faults []drift.Fault, err error) error {
	for _, f := range faults {
		if f.Minor && f.Mend == nil {
			warn("%s", f.Text)
		}
	}
	return drift.Ensure(faults, err)
}
