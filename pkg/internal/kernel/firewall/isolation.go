package firewall

import (
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// The reference's firewall plugin keeps its ingressPolicy in two chains, which stay
// after the switch. FORWARD jumps to the first. The second has a drop for each closed bridge.
const (
	referenceIsolation = "CNI-ISOLATION-STAGE-1"
	referenceClosed    = "CNI-ISOLATION-STAGE-2"
)

// keepApart returns the rules by which the reference's ingressPolicy holds beside
// networks. They go first, as no accept may undo them.
func (f filter) keepApart(networks []*kernel.Network) ([]rule, error) {
	closed, err := f.closedBridges(networks)
	if err != nil {
		return nil, err
	}
	isolates, err := f.table.Has(referenceIsolation)
	var all []rule
	for _, n := range networks {
		if n.Bridge == "" || n.Lost != 0 || !n.Firewall.Policy.Restricts() {
			continue
		}
		drop := func(from, to string) {
			all = append(all, rule{network: n.Name, match: ctstate("INVALID,NEW,UNTRACKED", "-i", from, "-o", to), target: "DROP"})
		}
		for _, bridge := range closed {
			drop(n.HostLink(), bridge)
			if n.Closed() {
				drop(bridge, n.HostLink())
			}
		}
		// Accepts at the head of FORWARD would let the reference's isolated containers reach each other.
		if isolates && n.Closed() && n.Firewall.AcceptFirst && usesIptables(n, f.table.IPv6) {
			for _, side := range sides(n, f.table.IPv6) {
				all = append(all, rule{network: n.Name, match: side.from, target: referenceIsolation})
			}
		}
	}
	return all, err
}

// closedBridges returns the bridges that the reference has closed, less those of
// networks, whose policies are in gangway's own table.
func (f filter) closedBridges(networks []*kernel.Network) ([]string, error) {
	chain, err := f.read(referenceClosed)
	var bridges []string
	for _, r := range chain.Rules {
		served := slices.ContainsFunc(networks, func(n *kernel.Network) bool { return n.Bridge == r.Out && n.Firewall.Policy != "" })
		// iptables-restore would take a quote in a name for its own.
		if r.Target == "DROP" && r.Out != "" && !served && !strings.ContainsAny(r.Out, " \n\"'\\") {
			bridges = append(bridges, r.Out)
		}
	}
	slices.Sort(bridges)
	return slices.Compact(bridges), err
}
