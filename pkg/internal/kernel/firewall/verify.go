package firewall

import (
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Require fails if the host lacks a firewall that n's conflist names. It may
// wait some seconds for firewalld.
func Require(n *store.Network) error {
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

// Verify compares every firewall on the host with what plan's networks need.
// Its mends note in plan what they add to firewalld.
//
// What goes wrong for one network is a fault of that network, whose mend fails
// alone. The error says only that the kernel's tables could not be read.
func Verify(reader ruleset.Reader, plan *store.Plan, depth Depth) ([]drift.Fault, error) {
	var faults []drift.Fault
	for _, table := range iptables.Tables(reader, "filter") {
		loaded, err := table.Loaded()
		if err != nil {
			return nil, err
		}
		if !loaded && !table.Primary() {
			continue
		}
		found, err := newFilter(table, depth).verify(plan.Networks)
		if err != nil {
			return nil, err
		}
		faults = append(faults, found...)
	}
	return append(faults, verifyFirewalld(reader, plan)...), nil
}

// StandingAdminChain returns the admin chain that the host's rules send n's
// traffic to, or "" if none can be read.
func StandingAdminChain(reader ruleset.Reader, n config.Network) string {
	comments := []string{rule{network: n.Name, match: []string{"-i", n.HostLink()}}.comment(), rule{network: n.Name}.comment()}
	for _, table := range iptables.Tables(reader, "filter") {
		chain, _ := table.Chain(AdminChain)
		if at := slices.IndexFunc(chain.Rules, func(r ruleset.Rule) bool { return r.Jumps && slices.Contains(comments, r.Comment) }); at >= 0 {
			return chain.Rules[at].Target
		}
	}
	return ""
}
