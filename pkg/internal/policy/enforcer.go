package policy

import (
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Enforcer keeps one ruleset in the kernel. It is for one goroutine.
type Enforcer struct {
	Tables
	conn *nft.Conn
}

// NewEnforcer returns the enforcer of the named tables.
func NewEnforcer(name string, conn *nft.Conn) *Enforcer { return &Enforcer{TablesCalled(name), conn} }

// Exists reports whether the kernel has the tables.
func (e *Enforcer) Exists(reader ruleset.Reader) (bool, error) {
	table, err := reader.Table(e.inet)
	return table.Exists, err
}

// Sync brings the kernel to rs, in one transaction, and cuts the open connections
// that rs forbids. So rs must be whole: never what is known so far of a cluster.
func (e *Enforcer) Sync(rs Ruleset) error { return e.conn.Apply(e.Describe(rs)...) }

// Update replaces some workloads with others, in one transaction, at a cost that
// does not depend on the rest. Either list may be empty. p must be that of the
// last Sync. After an error, Sync puts things right.
//
// It refuses an address that the kernel has for another workload than these. A new
// owner would inherit that one's groups, and an old one would take its rules away.
//
// If a workload loses anything, every packet is judged until Trust or Sync. That is spared for
// one that leaves its veth, and for any other whose addresses are among released:
// ending the flows of an address that changes hands is up to ADD, and to the caller.
func (e *Enforcer) Update(p *Program, before, after []Workload, released ...netip.Addr) error {
	d, err := e.diffWorkloads(p, before, after, released)
	if err != nil {
		return err
	}
	return d.Write()
}

func (e *Enforcer) diffWorkloads(p *Program, before, after []Workload, released []netip.Addr) (nft.Difference, error) {
	inet, bridge := e.part(p, after)
	if anyLivesOn(before, after, released) {
		inet.addAllowedChains()
	}
	return e.conn.DiffPart(e.Part(p, before...), []nft.Table{inet.Table, bridge.Table})
}

// Trust lets allowed connections pass unjudged again, if an Update has stopped
// that. It then costs a walk of conntrack's table.
func (e *Enforcer) Trust() error {
	inet, _ := e.part(nil, nil)
	inet.addAllowedChains()
	d, err := e.conn.DiffPart(nil, []nft.Table{inet.Table})
	if err != nil {
		return err
	}
	return d.Mend()
}

// Rejudge cuts the open connections that the kernel's rules forbid. It is for a
// caller that may have failed to end the flows of an address that it released.
func (e *Enforcer) Rejudge() error { return e.conn.Unlabel(e.labels[:]...) }

// anyLivesOn reports whether one of before may still have connections.
func anyLivesOn(before, after []Workload, released []netip.Addr) bool {
	stays, gone := map[string]bool{}, map[netip.Addr]bool{}
	for _, w := range after {
		stays[w.Name] = true
	}
	for _, addr := range released {
		gone[addr] = true
	}
	return slices.ContainsFunc(before, func(w Workload) bool {
		// A remote workload is left out once no policy mentions it. Only a veth is closed when its workload goes.
		return stays[w.Name] || w.Veth == "" && slices.ContainsFunc(w.Addrs, func(addr netip.Addr) bool { return !gone[addr] })
	})
}

// Has reports whether the kernel has rules for w, a workload on this host.
func (e *Enforcer) Has(w Workload) (bool, error) {
	if w.Veth != "" {
		held, err := e.conn.Find(e.bridge, vethsSet.Name, []string{string(nft.Ifname(w.Veth))})
		return len(held) > 0, err
	}
	owners, err := e.owners(w.Addrs)
	return owners[identifier(w.Name)], err
}
