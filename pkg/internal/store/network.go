package store

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// Network is a network's latest settings, and every subnet still in use on it.
type Network struct {
	config.Network
	Subnets  []kernel.Subnet `json:"subnets,omitempty"`
	LeaseDir string          `json:"leaseDir,omitzero"`
	// Ranges are where gangway itself allocates.
	Ranges []config.Range `json:"ranges,omitempty"`
	// Retired networks go with their last container.
	Retired bool `json:"retired,omitzero"`

	// LAN says that the bridge had an uplink when it was last there. It counts only
	// while the bridge is missing, which is then not gangway's to make.
	LAN bool `json:"lan,omitzero"`
	// Unused has, for each subnet that is as old as the bridge, the address from
	// which on none has been on the bridge.
	Unused map[netip.Prefix]netip.Addr `json:"unused,omitempty"`
}

// Find returns the one of networks that has want's name and bridge, or nil.
func Find(networks []*Network, want config.Network) *Network {
	for _, n := range networks {
		if n.Name == want.Name && n.Bridge == want.Bridge {
			return n
		}
	}
	return nil
}

// Clone returns a copy of n that can be changed.
func (n *Network) Clone() *Network {
	clone := *n
	clone.Subnets, clone.Unused = slices.Clone(n.Subnets), maps.Clone(n.Unused)
	return &clone
}

// Use notes that addr is on n's bridge, and reports whether that is the first time.
func (n *Network) Use(addr netip.Addr) bool {
	first, known := true, false
	for _, s := range n.Subnets {
		if !s.Prefix.Contains(addr) {
			continue
		}
		known = true
		if unused, ok := n.Unused[s.Prefix]; !ok || addr.Less(unused) {
			first = false
		} else {
			n.Unused[s.Prefix] = cmp.Or(addr.Next(), addr)
		}
	}
	return first && known
}

// NeverUsed reports whether n has subnets, and no container has had an address in any.
func (n *Network) NeverUsed() bool {
	return len(n.Subnets) > 0 && !slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool { return n.Unused[s.Prefix] != s.Prefix.Addr() })
}

// InRanges reports whether gangway could give addr out on n.
func (n *Network) InRanges(addr netip.Addr) bool {
	return slices.ContainsFunc(n.Ranges, func(in config.Range) bool { return in.Contains(addr) && addr != in.Gateway })
}

// HasGateway reports whether addr is a gateway of n, if only an old one.
func (n *Network) HasGateway(addr netip.Addr) bool {
	return slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool { return s.Gateway == addr })
}
