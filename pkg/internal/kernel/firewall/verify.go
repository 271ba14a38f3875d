package firewall

import (
	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Require fails if the host lacks a firewall that n's conflist names. It may
// wait some seconds for firewalld.
func Require(n *kernel.Network) error {
	for _, ipv6 := range []bool{false, true} {
		if n.Firewall.NeedsIptables && len(n.Prefixes(ipv6)) > 0 && !iptables.Installed(ipv6) {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				`%s is not installed, but iptablesAdminChainName or backend "iptables" needs it; install it, or remove the key`, iptables.Flavour{IPv6: ipv6}.Command())
		}
	}
	if n.Firewall.Backend == config.BackendFirewalld {
		return requireFirewalld()
	}
	return nil
}

// Verify compares the host's iptables with what networks need.
//
// What goes wrong for one network is a fault of that network, whose mend fails
// alone. The error says only that the kernel's tables could not be read.
func Verify(reader ruleset.Reader, networks []*kernel.Network, depth Depth) ([]drift.Fault, error) {
	var faults []drift.Fault
	for _, table := range iptables.Tables(reader, "filter") {
		loaded, err := table.Loaded()
		if err != nil {
			return nil, err
		}
		if !loaded && !table.Primary() {
			continue
		}
		found, err := newFilter(table, depth).verify(networks)
		if err != nil {
			return nil, err
		}
		input, err := newFilter(table, depth).verifyInput(networks)
		if err != nil {
			return nil, err
		}
		faults = append(append(faults, found...), input...)
	}
	return faults, nil
}
