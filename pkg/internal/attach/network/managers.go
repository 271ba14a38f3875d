package network

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/managers"
)

// referenceBridges are the names that the reference plugin and Nomad give their
// bridges. Any other that gangway did not make may be a network manager's own.
var referenceBridges = []string{"cni0", "nomad"}

// VerifyManagers checks that network managers leave alone the links that gangway
// has made or is about to, and the bridges that it took over from the reference.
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
			makes := l == nil && (!n.LAN || name != n.Bridge)
			tookOver := !n.LAN && n.Link.Gateway && slices.Contains(referenceBridges, name)
			if makes || tookOver || l != nil && link.Made(l) {
				names = append(names, name)
			}
		}
	}
	return managers.Verify(tx.Links.Origin, names), nil
}
