package policies

import (
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// VerifyTables compares the kernel's rules with the policies in force. While
// those are not known, whatever the kernel has stays.
func VerifyTables(tx *inventory.Tx) ([]drift.Fault, error) {
	set := InForce(tx)
	if set == nil && len(tx.Plan.Networks) > 0 {
		return nil, nil
	}
	var rs policy.Ruleset
	if len(tx.Plan.Networks) > 0 && len(set.Policies) > 0 {
		records, err := expected(tx, set)
		if err != nil {
			return nil, err
		}
		rs = policy.Ruleset{Policies: model(set), Workloads: workloads(set, records), CloseUnknown: true}
		if rs.Unfiltered, err = unfiltered(tx, set, records); err != nil {
			return nil, err
		}
	}
	tx.Plan.Policy.Unfiltered = len(rs.Unfiltered) > 0
	faults, err := enforcer(tx).Verify(rs)
	if len(faults) < 2 {
		return faults, err
	}
	// One edit of a file can make hundreds, and they have one mend.
	summary := faults[0]
	summary.Text += fmt.Sprintf(" (the first of %d differences from the policies)", len(faults))
	summary.Minor = !slices.ContainsFunc(faults, func(f drift.Fault) bool { return !f.Minor })
	return []drift.Fault{summary}, err
}

// expected returns the attachments that should have rules. Those of a dead one
// are no fault, though a repair need not wait for its DEL.
func expected(tx *inventory.Tx, set *files.Set) ([]*store.Record, error) {
	all, err := tx.All()
	var records []*store.Record
	for _, r := range all {
		keep := tx.Life(r) == inventory.Alive
		if !keep && tx.ReadOnly() {
			if keep, err = enforcer(tx).Has(workload(set, r)); err != nil {
				return nil, err
			}
		}
		if keep {
			records = append(records, r)
		}
	}
	return records, err
}

// unfiltered returns the veths of the limited containers whose bridge gangway
// cannot make pass its traffic to netfilter.
func unfiltered(tx *inventory.Tx, set *files.Set, records []*store.Record) (veths []string, err error) {
	for _, n := range tx.Plan.Networks {
		obstacle, err := netfilterObstacle(tx, n)
		if err != nil {
			return nil, err
		}
		if obstacle != "" {
			veths = append(veths, limitedVeths(set, n, records)...)
		}
	}
	return veths, nil
}

// netfilterObstacle returns what only the operator can mend, or "".
func netfilterObstacle(tx *inventory.Tx, n *store.Network) (string, error) {
	faults, err := netfilterFaults(tx, n)
	if len(faults) == 0 || faults[0].Mend != nil {
		return "", err
	}
	return faults[0].Text, err
}

func netfilterFaults(tx *inventory.Tx, n *store.Network) ([]drift.Fault, error) {
	if !tx.Plan.Policy.Active || n == nil || !n.OwnsLinks() {
		return nil, nil
	}
	faults, err := tx.Links.VerifyNetfilter(n.Bridge, n.LAN)
	for i := range faults {
		faults[i].Piece, faults[i].Network = drift.Policy, n.Name
	}
	return faults, err
}

// VerifyNetfilter checks that the traffic within n's bridge meets the policies.
// What the operator must mend is minor while it keeps no container from anything.
func VerifyNetfilter(tx *inventory.Tx, n *store.Network) ([]drift.Fault, error) {
	faults, err := netfilterFaults(tx, n)
	if len(faults) == 0 || faults[0].Mend != nil {
		return faults, err
	}
	live, err := tx.Live()
	if set := InForce(tx); set != nil {
		faults[0].Minor = len(limitedVeths(set, n, live)) == 0
	}
	return faults, err
}

func limitedVeths(set *files.Set, n *store.Network, records []*store.Record) (veths []string) {
	for _, r := range records {
		if r.On(n) && r.OwnsLink() && len(limiting(set, r)) > 0 {
			veths = append(veths, r.Name)
		}
	}
	return veths
}

// VerifyCoverage finds the running containers that are not held just as the policies say.
func VerifyCoverage(tx *inventory.Tx) ([]drift.Fault, error) {
	if !tx.Plan.Policy.Active {
		return nil, nil
	}
	set := InForce(tx)
	live, err := tx.Live()
	if set == nil {
		return nil, err
	}
	var faults []drift.Fault
	for _, r := range live {
		f := drift.Fault{Piece: drift.Policy, Network: r.Network.Name, Attachment: r.Name}
		unnamed := r.Workload.Namespace == "" && (undecided(set, r, policy.Ingress) || undecided(set, r, policy.Egress))
		switch refusal := requireCoverage(set, r); {
		case len(closedDirections(set, r)) > 0:
			f.Text = fmt.Sprintf("%s is closed, since its record was lost and gangway cannot tell its job; restart it", r)
		case r.Adopted && (unnamed || refusal != nil):
			// Its lease is all that gangway knows of it, and may have outlived it.
			f.Text, f.Minor = fmt.Sprintf("%s is open whatever the policies say, since it was attached before the switch to gangway; restart it", r), true
		case refusal != nil:
			f.Text = refusal.Error()
		case unnamed:
			f.Text, f.Minor = fmt.Sprintf("%s has no namespace, so no policy that names one selects it; use Nomad 1.9.4 or later, or select it by network", r), true
		default:
			continue
		}
		faults = append(faults, f)
	}
	return faults, err
}

// Status is what the policies in force make of one attachment.
type Status struct {
	// Selecting holds the policies that select it.
	Selecting []files.Policy
	Drops     policy.Drops
}

// Statuses returns those of records, by name. It is empty on a host with no policy.
func Statuses(tx *inventory.Tx, records []*store.Record) (map[string]Status, error) {
	statuses := map[string]Status{}
	set := InForce(tx)
	if set == nil && tx.HasNftables() {
		if active, err := inKernel(tx); err != nil {
			return nil, err
		} else if active { // the files are the best guess at what it has
			set, _ = Read().parse()
		}
	}
	if set == nil || len(set.Policies) == 0 {
		return statuses, nil
	}
	for _, r := range records {
		drops, err := enforcer(tx).Drops(r.Name)
		if err != nil {
			return nil, err
		}
		statuses[r.Name] = Status{set.Selecting(Identity(r)), drops}
	}
	return statuses, nil
}
