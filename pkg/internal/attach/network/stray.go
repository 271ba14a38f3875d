package network

import (
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
)

// VerifyStrayLinks finds the ifb links whose veth has gone, and the VLAN links
// that no network has its gateway on.
func VerifyStrayLinks(tx *inventory.Tx) ([]drift.Fault, error) {
	links, err := tx.Links.Links()
	if err != nil {
		return nil, err
	}
	names, err := tx.Links.StrayVLANs(links, tx.Plan.Networks)
	for _, l := range links {
		veth := link.IFBOwner(l.Attrs().Name)
		if veth != "" && l.Type() == "ifb" && !slices.ContainsFunc(links, func(other netlink.Link) bool { return other.Attrs().Name == veth }) {
			names = append(names, l.Attrs().Name)
		}
	}
	var faults []drift.Fault
	for _, name := range names {
		faults = append(faults, drift.Fault{
			Piece: drift.Link, Minor: true, Text: fmt.Sprintf("link %s has no owner", name), Mend: func() error { return tx.Links.Delete(name) },
		})
	}
	return faults, err
}
