package compat

import (
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// followLaterPlugins notes in r what the chain has made of the addresses that
// gangway's bridge gave. The reference's firewall and portmap go by the result alone.
func (a *Addition) followLaterPlugins(r *store.Record) []inventory.Conflict {
	if a.request.Role == config.RoleFirewall {
		r.Later = slices.DeleteFunc(addrsOf(address.AllInResult(a.request.Prev, r.IfName)), r.Holds)
		return nil
	}
	r.Targets = nil
	for _, ipv6 := range []bool{false, true} {
		listed := slices.DeleteFunc(address.InResult(a.request.Prev, r.IfName), func(l store.Address) bool { return l.Prefix.Addr().Is6() != ipv6 })
		own, ok := r.Addr(ipv6)
		if !ok || len(listed) == 0 || slices.Contains(addrsOf(listed), own.Prefix.Addr()) {
			continue
		}
		// A network's conditions and source rewriting cover only its subnets.
		at := slices.IndexFunc(listed, func(l store.Address) bool {
			return slices.ContainsFunc(r.Addresses, func(given store.Address) bool { return given.Prefix.Contains(l.Prefix.Addr()) })
		})
		if at < 0 {
			return []inventory.Conflict{{Standing: inventory.Firm, Refusal: cnierr.New(types.ErrInvalidNetworkConfig,
				"prevResult has %s in place of %s, which bridge gave; to publish ports, keep the address in %s",
				listed[0].Prefix.Addr(), own.Prefix.Addr(), own.Prefix.Masked())}}
		}
		r.Targets = append(r.Targets, listed[at].Prefix.Addr())
	}
	return nil
}
