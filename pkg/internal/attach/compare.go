package attach

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/managers"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// The comparisons of the host with what Render gives. CHECK, doctor, repair and the
// watcher all make these, and so cannot disagree.

// compareState compares gangway's own files with each other and with the kernel.
func (d *diff) compareState(tx *inventory.Tx) bool {
	live, err := tx.Live()
	if !d.require(nil, err) {
		return false
	}
	d.take(tx.VerifyRecords())
	for _, r := range live {
		d.take(tx.VerifyLeases(r))
	}
	d.take(tx.VerifyFolders())
	return true
}

// compareHost compares everything that the host's lock guards in the kernel. What
// restricts traffic comes before what lets it flow.
func (d *diff) compareHost(tx *inventory.Tx, want model.Host, state model.State, facts model.Facts) {
	if !store.Announcing() { // or else the managers' files are ahead of the plan, and that ADD sees to them
		unmanaged := managers.Verify(tx.Links.Origin, model.Unmanaged(state.Networks, facts))
		tx.ManagersDue = tx.ManagersDue || d.mend && len(unmanaged) > 0
		d.take(unmanaged, nil)
	}
	if len(state.Newer) == 0 {
		d.take(verifyStrayLinks(tx, want))
	}
	d.compareBridges(tx, want.Networks)
	if !d.compareTables(tx, want) {
		return
	}
	d.compareNetfilter(tx, want, state.Policies)
	d.compareParts(tx, want.Parts)
	d.take(want.Denied, nil)
	d.take(model.Uncovered(state, facts), nil)
	if invalid := state.Policies.Invalid; invalid != nil {
		d.take([]drift.Fault{{Piece: drift.Policy, Text: model.ErrInvalidPolicy(invalid).Error() + " (no container can start until it is mended)"}}, nil)
	}
}

func (d *diff) compareBridges(tx *inventory.Tx, networks []*kernel.Network) {
	for _, n := range networks {
		if n.OwnsLinks() {
			d.take(tx.Links.VerifyBridge(n))
			d.take(tx.Links.VerifySubnetRoutes(n))
		}
	}
}

// compareTables reports whether gangway's tables could be read and, in a repair, are now right.
func (d *diff) compareTables(tx *inventory.Tx, want model.Host) bool {
	if len(want.Networks) == 0 && !tx.HasNftables() {
		return true
	}
	faults, err := tx.Tables.Verify(want.Tables, want.Attachments())
	if !d.require(foldPolicyFaults(faults), err) {
		return false
	}
	if !d.mend || len(want.Networks) == 0 {
		return true
	}
	// Flows that began while the table or its common rules were missing lack their NAT.
	handle, err := tx.NewTable()
	if handle != 0 || slices.ContainsFunc(faults, func(f drift.Fault) bool { return f.Piece == drift.NAT && f.Network == "" && !f.Minor }) {
		if err = tx.Tables.Resume(want.Networks); err == nil {
			tx.Plan.Stamp.Table = cmp.Or(handle, tx.Plan.Stamp.Table)
		}
	}
	d.take(nil, err)
	if slices.ContainsFunc(faults, func(f drift.Fault) bool { return f.Piece == drift.Policy && f.Flushed }) {
		var addrs []netip.Addr
		for _, part := range want.Parts {
			addrs = append(addrs, kernel.Addrs(part.Record.Addresses)...)
		}
		d.take(nil, tx.Tables.ForgetGuesses(addrs))
	}
	return true
}

// foldPolicyFaults makes one fault of the policies' tables, which may have hundreds.
func foldPolicyFaults(faults []drift.Fault) (folded []drift.Fault) {
	var ofPolicy []drift.Fault
	for _, f := range faults {
		if f.Piece == drift.Policy {
			ofPolicy = append(ofPolicy, f)
		} else {
			folded = append(folded, f)
		}
	}
	if len(ofPolicy) < 2 {
		return append(folded, ofPolicy...)
	}
	summary := ofPolicy[0]
	summary.Done = "restored the rules of the policies"
	summary.Text += fmt.Sprintf(" (the first of %d differences from the policies)", len(ofPolicy))
	summary.Minor = !slices.ContainsFunc(ofPolicy, func(f drift.Fault) bool { return !f.Minor })
	return append(folded, summary)
}

// compareNetfilter checks that the traffic within the bridges meets the policies.
// What the operator must mend is minor while it keeps no container from anything.
func (d *diff) compareNetfilter(tx *inventory.Tx, want model.Host, policies model.Policies) {
	for _, n := range want.Networks {
		if !want.Netfilter || !n.OwnsLinks() {
			continue
		}
		faults, err := tx.Links.VerifyNetfilter(n.Bridge, n.LAN())
		for i := range faults {
			limited := slices.ContainsFunc(want.Parts, func(p model.Part) bool { return p.Network == n && policies.Limits(p.Record) })
			faults[i].Piece, faults[i].Network, faults[i].Minor = drift.Policy, n.Name, faults[i].Mend == nil && !limited && !policies.Lost
		}
		d.take(faults, err)
	}
}

// compareParts compares the links and sysctls of some attachments. Their elements are in the tables.
func (d *diff) compareParts(tx *inventory.Tx, parts []model.Part) {
	opened := map[string]bool{}
	for _, part := range parts {
		if r := part.Record; r.OwnsLink() {
			faults, err := tx.Links.VerifyPort(&r.Attachment, part.Network)
			for i := range faults {
				faults[i].Attachment = r.Name
			}
			if err == nil || tx.Links.Exists(r.Name) { // or else its container has just gone
				d.take(faults, err)
			}
		}
		if len(part.Loopback) > 0 && !opened[part.Loopback[0]] {
			opened[part.Loopback[0]] = true
			d.take(verifyLoopback(tx, part), nil)
		}
	}
}

// compareOutside compares what other programs have a hand in, which may take long. No
// transaction may be open, and a repair holds the firewalls' lock. only is the one
// attachment whose ports matter, or nil for all.
func (d *diff) compareOutside(want model.Host, plan *store.Plan, only *store.Record, depth firewall.Depth) {
	d.compareZones(want, plan, depth)
	d.compareIptables(want, plan, only, depth)
}

func (d *diff) compareZones(want model.Host, plan *store.Plan, depth firewall.Depth) {
	d.require(firewall.VerifyFirewalld(d.host.Ruleset, want.Networks, &plan.Undo.Zoned, depth), nil)
}

// compareIptables ends with forwarding, which a network gets only once its firewalls are right.
func (d *diff) compareIptables(want model.Host, plan *store.Plan, only *store.Record, depth firewall.Depth) {
	if len(want.Networks) == 0 && !d.host.HasNftables() {
		return
	}
	d.take(compat.Verify(d.host, plan, only))
	d.require(firewall.Verify(d.host.Ruleset, want.Networks, depth))
	for _, n := range want.Networks {
		if d.blocking(n.Name) == nil {
			d.take(link.VerifyRouting(n), nil)
		}
	}
}

// rulesDiffer compares the rules that all networks share, after another program's commit.
func rulesDiffer(tx *inventory.Tx) bool {
	state, facts, err := tx.StateOfRules()
	var sum uint64
	if err == nil && state.Policies.Active() {
		if sum, state.Policies.InPlace = tx.PolicyChecksum(); !state.Policies.InPlace && !state.Whole {
			state, facts, err = tx.WholeState()
		}
	}
	if err != nil {
		return true
	}
	look := &diff{host: tx.Host}
	look.compareTables(tx, model.Render(state, facts))
	handle, err := tx.NewTable()
	if look.differs() || handle != 0 || err != nil {
		return true
	}
	tx.Plan.Stamp.Policies = sum
	return false
}
