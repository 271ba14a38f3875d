package ipam

import (
	"slices"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// WithGateways gives a gateway to each of an IPAM plugin's addresses that lacks one.
func WithGateways(granted []kernel.Address) []kernel.Address {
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
func AllInResult(result *types100.Result, ifName string) []kernel.Address {
	if result == nil {
		return nil
	}
	all := InResult(result, ifName)
	for _, a := range Addresses(result.IPs) {
		if !slices.Contains(all, a) {
			a.OtherLink = true
			all = append(all, a)
		}
	}
	return all
}

// InResult returns the addresses that a result gives to the container's
// interface, or to no interface in particular.
func InResult(result *types100.Result, ifName string) []kernel.Address {
	if result == nil {
		return nil
	}
	return Addresses(slices.DeleteFunc(slices.Clone(result.IPs), func(ip *types100.IPConfig) bool {
		if ip == nil || ip.Interface == nil || *ip.Interface < 0 || *ip.Interface >= len(result.Interfaces) {
			return false
		}
		i := result.Interfaces[*ip.Interface]
		return i == nil || i.Name != ifName || i.Sandbox == ""
	}))
}
