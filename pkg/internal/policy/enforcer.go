package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Enforcer keeps one ruleset in the kernel, in an inet table and a bridge table
// of the same name. It is for one goroutine.
type Enforcer struct {
	conn         *nft.Conn
	inet, bridge ruleset.Table
}

// NewEnforcer returns the enforcer of the named tables.
func NewEnforcer(name string, conn *nft.Conn) *Enforcer {
	return &Enforcer{conn, ruleset.Table{Family: unix.NFPROTO_INET, Name: name}, ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: name}}
}

// Verify compares the kernel with rs. The faults share one mend, which writes
// the difference in one transaction. An empty ruleset wants no tables.
func (e *Enforcer) Verify(rs Ruleset) ([]drift.Fault, error) {
	faults, err := e.conn.Verify(e.tables(rs)...)
	for i := range faults {
		faults[i].Piece = drift.Policy
	}
	return faults, err
}

// Sync brings the kernel to rs, in one transaction.
func (e *Enforcer) Sync(rs Ruleset) error { return e.conn.Apply(e.tables(rs)...) }

func (e *Enforcer) tables(rs Ruleset) []nft.Table {
	if len(rs.Policies) == 0 && !rs.CloseUnknown {
		return []nft.Table{{ID: e.inet}, {ID: e.bridge}}
	}
	p := Compile(rs.Policies)
	inet, bridge := e.part(p, rs.Workloads)
	inet.Provides, bridge.Provides = "every policy", "the guard against ways round policy"
	inet.addInetChains()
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
	return []nft.Table{inet.Table, bridge.Table}
}

func comparePorts(a, b Port) int {
	return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Protocol, b.Protocol))
}

// part returns what workloads add to the two tables.
func (e *Enforcer) part(p *Program, workloads []Workload) (inet, bridge *builder) {
	inet, bridge = newBuilder(nft.Table{ID: e.inet}), newBuilder(nft.Table{ID: e.bridge})
	for _, w := range workloads {
		p.addWorkload(inet, bridge, w)
	}
	return inet, bridge
}

// Update replaces some workloads with others, in one transaction, at a cost that
// does not depend on the rest. Either list may be empty. p must be that of the
// last Sync. After an error nothing has changed, and Sync puts things right.
func (e *Enforcer) Update(p *Program, before, after []Workload) error {
	oldInet, oldBridge := e.part(p, before)
	inet, bridge := e.part(p, after)
	if err := e.requireOwners(slices.Concat(before, after)); err != nil {
		return err
	}
	return e.conn.Amend(amendment(oldInet, inet), amendment(oldBridge, bridge))
}

func amendment(before, after *builder) nft.Amendment {
	for _, set := range before.Sets {
		if !before.transient[set.Name] {
			set.Elements = nil
			after.set(set)
		}
	}
	return nft.Amendment{Before: before.Table, After: after.Table}
}

// requireOwners refuses an address that the kernel has for another workload than
// these. A new owner would inherit that one's groups, and an old one would take
// that one's rules away.
func (e *Enforcer) requireOwners(workloads []Workload) error {
	owners, err := e.owners(workloads)
	for _, w := range workloads {
		delete(owners, identifier(w.Name))
	}
	for owner := range owners {
		return fmt.Errorf("table %s gives the address to %s: %w", e.inet, owner, nft.ErrChanged)
	}
	return err
}

// owners returns the identifiers of whoever has the addresses of workloads in the kernel.
func (e *Enforcer) owners(workloads []Workload) (map[string]bool, error) {
	keys := map[bool][]string{}
	for _, w := range workloads {
		for _, addr := range w.Addrs {
			keys[addr.Is6()] = append(keys[addr.Is6()], string(addr.AsSlice()))
		}
	}
	owners := map[string]bool{}
	for _, f := range nft.Families {
		held, err := e.conn.Find(e.inet, workloadsSet(f).Name, keys[f.IPv6])
		if err != nil {
			return nil, err
		}
		for _, element := range held {
			owners[element.Comment] = true
		}
	}
	return owners, nil
}

// Has reports whether the kernel has rules for w, a workload on this host.
func (e *Enforcer) Has(w Workload) (bool, error) {
	if w.Veth != "" {
		held, err := e.conn.Find(e.bridge, vethsSet.Name, []string{string(nft.Ifname(w.Veth))})
		return len(held) > 0, err
	}
	owners, err := e.owners([]Workload{w})
	return owners[identifier(w.Name)], err
}

// Drops returns what the named workload's policies have refused. The counts
// start again when the policies that select it change.
func (e *Enforcer) Drops(workload string) (drops Drops, err error) {
	for _, d := range Directions {
		if drops[d], err = e.conn.Counted(e.inet, workloadChain(d, workload)); err != nil {
			return Drops{}, err
		}
	}
	return drops, nil
}
