package policy

import (
	"cmp"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Tables is the inet table and the bridge table that hold one ruleset.
type Tables struct {
	inet, bridge ruleset.Table
	labels       labels
}

// FilesTable names the tables of the policy files. A host may have one other pair, which is an agent's.
const FilesTable = "gangway_policy"

// TablesCalled returns the two tables of a name.
func TablesCalled(name string) Tables {
	own := labels{116, 117}
	if name == FilesTable {
		own = labels{114, 115}
	}
	return Tables{ruleset.Table{Family: unix.NFPROTO_INET, Name: name}, ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: name}, own}
}

// IDs names the two tables.
func (t Tables) IDs() []ruleset.Table { return []ruleset.Table{t.inet, t.bridge} }

// Part returns what some workloads add to the tables.
func (t Tables) Part(p *Program, workloads ...Workload) []nft.Table {
	inet, bridge := t.part(p, workloads)
	return []nft.Table{inet.Table, bridge.Table}
}

// Describe returns both tables, whole. An empty ruleset wants neither.
func (t Tables) Describe(rs Ruleset) []nft.Table {
	if len(rs.Policies) == 0 && !rs.CloseUnknown {
		return []nft.Table{{ID: t.inet, Piece: drift.Policy}, {ID: t.bridge, Piece: drift.Policy}}
	}
	p := Compile(rs.Policies)
	inet, bridge := t.part(p, rs.Workloads)
	inet.Provides, bridge.Provides = "every policy", "the guard against ways round policy"
	inet.addInetChains(rs.Exempt)
	inet.addReportChains(p.audits)
	bridge.addBridgeChains(rs)
	for _, policy := range p.policies {
		inet.addPolicy(policy)
	}
	for _, f := range nft.Families {
		// A workload must not be the first to make a set that lasts.
		for _, group := range slices.Sorted(maps.Keys(p.groups)) {
			inet.set(groupSet(f, group))
		}
		for _, port := range slices.SortedFunc(maps.Keys(p.namedPorts), comparePorts) {
			inet.set(namedPortSet(f, port))
		}
	}
	if rs.MoreRemote {
		spareRemote(&inet.Table)
	}
	return []nft.Table{inet.Table, bridge.Table}
}

func comparePorts(a, b Port) int {
	return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Protocol, b.Protocol))
}

// part returns what workloads add to the two tables.
func (t Tables) part(p *Program, workloads []Workload) (inet, bridge *builder) {
	inet, bridge = newBuilder(nft.Table{ID: t.inet, Piece: drift.Policy}), newBuilder(nft.Table{ID: t.bridge, Piece: drift.Policy})
	inet.labels = t.labels
	for _, w := range workloads {
		p.addWorkload(inet, bridge, w)
	}
	return inet, bridge
}
