package network

import (
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// refuseAbsentSNAT fails if a new address in snatAddresses is not the host's. One
// that goes later, as a floating address does, keeps no container from starting.
func (c *Change) refuseAbsentSNAT(tx *inventory.Tx) error {
	for _, addr := range c.Network.Egress.SNATAddresses {
		if c.before != nil && slices.Contains(c.before.Egress.SNATAddresses, addr) {
			continue
		}
		have, err := tx.Links.Addresses(0)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(have, func(a link.Address) bool { return a.Prefix.Addr() == addr }) {
			return cnierr.New(types.ErrInvalidNetworkConfig, "snatAddresses has %s, which the host does not have; add it to a link, or use one that `ip addr` lists", addr)
		}
	}
	return nil
}

// verifyShared checks that the plan knows whose n's bridge is. A plan of release
// 0.1.0 does not, and a bridge can be made anew by someone else.
func verifyShared(tx *inventory.Tx, n *store.Network) ([]drift.Fault, error) {
	bridge, err := tx.Links.Link(n.Bridge)
	if err != nil {
		return nil, err
	}
	shared := bridge != nil && !link.Own(bridge)
	if shared == n.Shared {
		return nil, nil
	}
	text := "bridge %s is no longer another program's, so its rules can cover its whole subnets"
	if shared {
		text = "bridge %s is another program's, so its rules should cover only gangway's containers"
	}
	return []drift.Fault{{Piece: drift.NAT, Network: n.Name, Minor: true, Text: fmt.Sprintf(text, n.Bridge), Mend: func() error {
		n.Shared = shared
		live, err := tx.Live()
		if err != nil {
			return err
		}
		return tx.Tables.PrepareMembers(n, live)
	}}}, nil
}
