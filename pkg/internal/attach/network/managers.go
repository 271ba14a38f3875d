package network

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/managers"
)

// VerifyManagers checks that network managers leave alone the links that gangway
// has made or is about to, and the bridges that it took over from the reference.
//
// A bridge that is to hold no gateway is of use only with an uplink. So one that the
// conflist names is left to the manager, which may be about to set it up as the LAN.
func VerifyManagers(tx *inventory.Tx) ([]drift.Fault, error) {
	var names []string
	for _, n := range tx.Plan.Networks {
		if !n.OwnsLinks() {
			continue
		}
		for _, name := range slices.Compact([]string{n.Bridge, n.HostLink()}) {
			l, err := tx.Links.Link(name)
			if err != nil {
				return nil, err
			}
			made := l == nil && (!n.LAN || name != n.Bridge) || l != nil && link.Made(l)
			tookOver := n.Link.Gateway && name == n.Bridge && n.OnReferenceBridge()
			if tookOver || made && (n.Link.Gateway || n.OnReferenceBridge() || name == config.DefaultBridge(n.Name)) {
				names = append(names, name)
			}
		}
	}
	return managers.Verify(tx.Links.Origin, names), nil
}
