package firewall

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
)

// maxRounds bounds how often a mend starts over. A jump that is still out of
// place then is moved by the next ADD or repair.
const maxRounds = 8

// filter is the filter table of one flavour of iptables.
type filter struct {
	table *iptables.Table
	// read is the table's Chain. Decisions go by it alone.
	read chainReader
	// readAhead reads the chains that packets pass before gangway's accepts. It is read, or skim.
	readAhead chainReader
}

func newFilter(table *iptables.Table, depth Depth) filter {
	f := filter{table, table.Chain, table.Chain}
	if depth == Quick {
		f.readAhead = f.skim
	}
	return f
}

type chainReader func(name string) (iptables.Chain, error)

// An edit is a difference in a filter table, a call that ends one, or both.
type edit struct {
	network string
	address netip.Addr
	text    string
	minor   bool
	apply   func() error
}

func (f filter) verify(networks []*kernel.Network) ([]drift.Fault, error) {
	if f.table.Legacy && f.table.Program() == "" {
		return f.unreadable(networks, wanted(networks, f.table.IPv6, nil))
	}
	lost, err := f.lostRules(networks)
	if err != nil {
		return nil, err
	}
	apart, err := f.keepApart(networks)
	if err != nil {
		return nil, err
	}
	want := wanted(networks, f.table.IPv6, lost)
	want[AdminChain] = append(apart, want[AdminChain]...)
	edits, err := f.edits(want)
	if err != nil || len(edits) == 0 {
		return nil, err
	}
	if lack := f.lack(want); lack != nil {
		return f.unwritable(networks, edits, lack)
	}
	harmless, err := f.dispensable()
	if err != nil {
		return nil, err
	}

	// The edits count on each other's order, so they are one mend.
	mend := sync.OnceValue(func() failures { return f.mend(want, edits) })
	var faults []drift.Fault
	for _, e := range edits {
		if e.text != "" {
			faults = append(faults, drift.Fault{
				Piece: drift.Firewall, Place: f.table.String(), Network: e.network, Address: e.address, Text: fmt.Sprintf("%s: %s", f.table.Flavour, e.text),
				Done: "rewrote gangway's rules in " + f.table.String(), Minor: e.minor || harmless, Mend: func() error { return mend().of(e.network) },
			})
		}
	}
	return faults, nil
}

// dispensable reports whether containers do without the table: it is not the
// host's own, gangway has never written in it, and it drops nothing by default.
func (f filter) dispensable() (bool, error) {
	if written, err := f.table.Has(ForwardChain); written || err != nil || f.table.Primary() {
		return false, err
	}
	use, err := f.survey()
	return !use.closed, err
}

func (f filter) edits(want rules) ([]edit, error) {
	chains, err := f.editChains(want)
	if err != nil {
		return nil, err
	}
	jumps, err := f.editJumps(want)
	return append(chains, jumps...), err
}

// failures holds why a network's rules could not be written, and under "" why no network's could.
type failures map[string]error

func (f failures) of(network string) error { return cmp.Or(f[""], f[network]) }

// mend applies edits. If iptables refuses them, as it does an admin chain that
// jumps back to FORWARD's, it writes each network's rules on their own.
func (f filter) mend(want rules, edits []edit) failures {
	err := f.converge(edits, func() ([]edit, error) { return f.edits(want) })
	if err == nil || !slices.ContainsFunc(edits, func(e edit) bool { return e.network != "" }) {
		return failures{"": err}
	}
	// The jumps go first: the kernel finds a loop only in chains that a packet can reach.
	plan := func() ([]edit, error) { return f.editJumps(want) }
	err = f.clearChains(want)
	if err == nil {
		edits, err = plan()
	}
	if err == nil {
		err = f.converge(edits, plan)
	}
	failed := failures{"": err}
	for _, network := range want.networks() {
		if err == nil {
			failed[network] = f.addRules(want, network)
		}
	}
	return failed
}

// converge applies edits. iptables places a rule by number, so if another program
// changed FORWARD meanwhile, as kube-proxy and Docker do when they start, a jump
// may have been misplaced or refused, and plan works the edits out again.
func (f filter) converge(edits []edit, plan func() ([]edit, error)) error {
	before, err := f.otherTargets()
	for round := 1; err == nil; round++ {
		failed := apply(edits)
		var after []string
		after, err = f.otherTargets()
		if err != nil || round == maxRounds || slices.Equal(before, after) {
			return cmp.Or(failed, err)
		}
		before = after
		edits, err = plan()
	}
	return err
}

func apply(edits []edit) error {
	for _, e := range edits {
		if e.apply == nil {
			continue
		}
		if err := e.apply(); err != nil {
			return err
		}
	}
	return nil
}

// otherTargets returns the targets of other programs' rules in FORWARD.
func (f filter) otherTargets() ([]string, error) {
	forward, err := f.read("FORWARD")
	var targets []string
	for _, r := range forward.Rules {
		if r.Target != AdminChain && r.Target != ForwardChain {
			targets = append(targets, r.Target)
		}
	}
	return targets, err
}
