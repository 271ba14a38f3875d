package attach

import (
	"cmp"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func (d *draft) wantAddresses() address.Want {
	return address.Want{Request: d.request, Record: d.record, Network: d.change.Network, Granted: d.grant.Addresses}
}

func claimAddresses(tx *inventory.Tx, d *draft) (conflicts []inventory.Conflict, err error) {
	d.addresses, conflicts, err = address.Claim(tx, d.wantAddresses())
	d.record.Addresses = d.addresses.Addresses
	return conflicts, cmp.Or(err, d.requireSameAddresses())
}

func leaseAddresses(tx *inventory.Tx, d *draft) error {
	return d.addresses.Lease(tx, d.wantAddresses())
}

func giveAddressesBack(h *inventory.Host, m removal) error { return address.GiveBack(h, m.record) }

// releaseLeases shares the record's transaction. Were the lock let go between
// them, an audit would give the dead record its leases back.
func releaseLeases(tx *inventory.Tx, m removal) error {
	if m.resumed != nil {
		return nil
	}
	return address.Release(tx, m.record.LeaseDir, m.record.Key, m.record.Addresses)
}

// ContainerAddresses returns the addresses that a result gives to the
// container's interface, or to no interface in particular.
func ContainerAddresses(result *types100.Result, ifName string) []store.Address {
	return address.InResult(result, ifName)
}
