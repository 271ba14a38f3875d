// Package address decides which attachment may have which address, and keeps the
// leases in agreement with the records.
package address

import (
	"net/netip"
	"slices"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Want is what one ADD asks for.
type Want struct {
	Request *config.Request
	// Record has the key and the folder of leases.
	Record *store.Record
	// Network is as the ADD would leave it. It is nil under host-local.
	Network *store.Network
	// Granted is what an IPAM plugin gave.
	Granted []store.Address
}

// Claimed is the addresses that an ADD would take.
type Claimed struct {
	Addresses []store.Address
	// Fresh says that they come straight after the last that were given out.
	Fresh bool

	// whole says that from now on the leases alone can tell which addresses are free.
	whole bool
}

// Prepare mends the folder of leases, unless this ADD can go by it as it is.
func Prepare(tx *inventory.Tx, request *config.Request, r *store.Record) error {
	if r.LeaseDir == "" {
		return nil
	}
	p, err := newPicker(tx, Want{Request: request, Record: r})
	if err != nil {
		return err
	}
	if _, ok := p.byLeases(); ok {
		return nil
	}
	return Audit(tx, r.LeaseDir, r.Network.Name)
}

// Claim picks one address from each range set, or takes those that were granted.
// Beside a conflict it returns addresses too, so that later claims can be heard.
func Claim(tx *inventory.Tx, w Want) (c Claimed, conflicts []inventory.Conflict, err error) {
	c.Addresses = slices.Clone(w.Granted)
	byLeases := false
	if w.Record.LeaseDir != "" {
		p, err := newPicker(tx, w)
		if err != nil {
			return c, nil, err
		}
		if c, byLeases = p.byLeases(); !byLeases {
			if c, conflicts, err = p.byRecords(); err != nil {
				return c, conflicts, err
			}
		}
	}
	if w.Request.Role != config.RoleGangway {
		return c, conflicts, nil
	}
	// Nomad 1.6 takes the first address, whatever it is.
	slices.SortStableFunc(c.Addresses, func(x, y store.Address) int { return x.Prefix.Addr().BitLen() - y.Prefix.Addr().BitLen() })
	if byLeases || len(c.Addresses) == 0 {
		return c, conflicts, nil
	}
	more, err := claimFromNeighbours(tx, w.Record, c.Addresses)
	return c, append(conflicts, more...), err
}

// Lease writes the leases of a record that has c's addresses.
func (c Claimed) Lease(tx *inventory.Tx, w Want) error {
	r := w.Record
	distrustOtherLeases(tx, r)
	if r.LeaseDir == "" {
		return nil
	}
	leases, err := tx.Leases(r.LeaseDir)
	if err != nil {
		return err
	}
	for _, a := range r.Addresses {
		addr := a.Prefix.Addr()
		if err := leases.Put(addr, r.Key); err != nil {
			return err
		}
		if err := leases.Advance(slices.IndexFunc(w.Request.IPAM.Ranges, func(set config.RangeSet) bool { return inSet(set, addr) }), addr); err != nil {
			return err
		}
		// It was an old gateway that nobody uses, and a repair takes it off the bridge.
		if w.Network != nil && w.Network.HasGateway(addr) {
			if err := tx.MarkDirty(); err != nil {
				return err
			}
		}
	}
	if c.whole {
		tx.TrustLeases(r.LeaseDir)
	} else {
		tx.DistrustLeases(r.LeaseDir)
	}
	return nil
}

func inSet(set config.RangeSet, addr netip.Addr) bool {
	_, ok := set.Find(addr)
	return ok
}

// WithGateways gives a gateway to each of an IPAM plugin's addresses that lacks one.
func WithGateways(granted []store.Address) []store.Address {
	addresses := slices.Clone(granted)
	for i, addr := range addresses {
		first := addr.Prefix.Masked().Addr().Next()
		if !addr.Gateway.IsValid() && addr.Prefix.Contains(first) && first != addr.Prefix.Addr() {
			addresses[i].Gateway = first
		}
	}
	return addresses
}

// AllInResult returns the addresses of InResult, and then those of the result's other interfaces.
func AllInResult(result *types100.Result, ifName string) []store.Address {
	if result == nil {
		return nil
	}
	all := InResult(result, ifName)
	for _, a := range ipam.Addresses(result.IPs) {
		if !slices.Contains(all, a) {
			a.OtherLink = true
			all = append(all, a)
		}
	}
	return all
}

// InResult returns the addresses that a result gives to the container's
// interface, or to no interface in particular.
func InResult(result *types100.Result, ifName string) []store.Address {
	if result == nil {
		return nil
	}
	return ipam.Addresses(slices.DeleteFunc(slices.Clone(result.IPs), func(ip *types100.IPConfig) bool {
		if ip == nil || ip.Interface == nil || *ip.Interface < 0 || *ip.Interface >= len(result.Interfaces) {
			return false
		}
		i := result.Interfaces[*ip.Interface]
		return i == nil || i.Name != ifName || i.Sandbox == ""
	}))
}
