package compat

import (
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// followLaterPlugins notes in r what the chain has made of the addresses that
// gangway's bridge gave. The reference's firewall and portmap go by the result alone.
func (a *Addition) followLaterPlugins(r *store.Record) error {
	if a.request.Role == config.RoleFirewall {
		r.Later = slices.DeleteFunc(kernel.Addrs(ipam.AllInResult(a.request.Prev, r.IfName)), r.Holds)
		return nil
	}
	r.Targets = nil
	for _, ipv6 := range []bool{false, true} {
		listed := slices.DeleteFunc(ipam.InResult(a.request.Prev, r.IfName), func(l kernel.Address) bool { return l.Prefix.Addr().Is6() != ipv6 })
		own, ok := r.Addr(ipv6)
		if !ok || len(listed) == 0 || slices.Contains(kernel.Addrs(listed), own.Prefix.Addr()) {
			continue
		}
		// A network's conditions and source rewriting cover only its subnets.
		at := slices.IndexFunc(listed, func(l kernel.Address) bool {
			return slices.ContainsFunc(r.Addresses, func(given kernel.Address) bool { return given.Prefix.Contains(l.Prefix.Addr()) })
		})
		if at < 0 {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"prevResult has %s in place of %s, which bridge gave; to publish ports, keep the address in %s",
				listed[0].Prefix.Addr(), own.Prefix.Addr(), own.Prefix.Masked())
		}
		r.Targets = append(r.Targets, listed[at].Prefix.Addr())
	}
	return nil
}
