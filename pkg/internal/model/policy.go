package model

import (
	"fmt"
	"slices"
	"sync"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// PolicyTable names the inet table and the bridge table of the policy files.
const PolicyTable = policy.FilesTable

// PolicyTables are those two tables.
var PolicyTables = policy.TablesCalled(PolicyTable).IDs()

// Policies is the policies in force.
//
// The files on disk and the policies in force are two things. A repair or an ADD takes
// the files into force if they are valid, and everything else goes by what is in force.
// So an edit fails no CHECK, and after a flush a typo does not leave the host open.
type Policies struct {
	// Set is nil for none, and Digest then empty.
	Set    *files.Set
	Digest string
	// Lost says that there are some, and that nothing tells which. The kernel's rules then stay.
	Lost bool
	// InPlace says that their tables are known to be right, so that Render need not describe them.
	InPlace bool
	// Invalid is the fault in the files on disk, if they have one.
	Invalid error

	program func() *policy.Program
	// onlyAudit says that the policies change no verdict.
	onlyAudit bool
}

// NewPolicies returns a set as the policies in force.
func NewPolicies(set *files.Set, digest string) Policies {
	if len(set.Policies) == 0 {
		return Policies{Digest: digest}
	}
	return Policies{Set: set, Digest: digest, onlyAudit: set.OnlyAudits(), program: sync.OnceValue(func() *policy.Program { return policy.Compile(compilable(set)) })}
}

// Active reports whether there is any policy.
func (p Policies) Active() bool { return p.Set != nil || p.Lost }

// enforcing reports whether there is any policy that is not audited.
func (p Policies) enforcing() bool { return p.Active() && !p.onlyAudit }

// Workload returns what the policies make of r. There must be a Set.
func (p Policies) Workload(r *store.Record) policy.Workload { return workload(p.Set, r) }

func (p Policies) part(r *store.Record) []nft.Table {
	if p.Set == nil {
		return nil
	}
	return policy.TablesCalled(PolicyTable).Part(p.program(), p.Workload(r))
}

func policyTables(s State, f Facts, remotes []Remote) []nft.Table {
	tables, set := policy.TablesCalled(PolicyTable), s.Policies.Set
	switch {
	case len(s.Networks) == 0, !s.Policies.Active():
		return tables.Describe(policy.Ruleset{})
	case s.Policies.Lost, s.Policies.InPlace, !s.Whole:
		return nil
	}
	records := slices.DeleteFunc(slices.Clone(s.Records), func(r *store.Record) bool { return !f.alive(r) && !f.Presence[r.Name].Enforced })
	rs := policy.Ruleset{Policies: compilable(set), Workloads: workloads(set, records), CloseUnknown: true, OnlyAudit: s.Policies.onlyAudit}
	for _, r := range records {
		if f.Links[r.Network.Bridge].Unfiltered != "" && s.Policies.Limits(r) {
			rs.Unfiltered = append(rs.Unfiltered, r.Name)
		}
	}
	return tables.Describe(acrossClients(rs, s, remotes))
}

// Limits reports whether a policy limits a link that gangway made for r.
func (p Policies) Limits(r *store.Record) bool {
	return p.Set != nil && r.OwnsLink() && len(limiting(p.Set, r)) > 0
}

// ErrInvalidPolicy words the fault in a policy file.
func ErrInvalidPolicy(fault error) error {
	return cnierr.New(types.ErrInvalidNetworkConfig, "invalid policy file: %w", fault)
}

// admitUnderPolicy refuses a new container while a file is invalid, and any whose
// policies could not be enforced. One that only lost its namespace goes by those in force.
func (a *admission) admitUnderPolicy() []Conflict {
	p, r := a.state.Policies, a.Record
	switch obstacle := a.facts.Links[r.Network.Bridge].Unfiltered; {
	case p.Invalid != nil && (a.request.Resumed == nil || p.Lost):
		return refuse(ErrInvalidPolicy(p.Invalid))
	case p.Set == nil:
		return nil
	case obstacle != "" && p.Limits(r):
		return refuse(cnierr.New(types.ErrPluginNotAvailable, "%s is under a policy, and %s", r, obstacle))
	}
	if err := requireCoverage(p.Set, r); err != nil {
		return refuse(err)
	}
	return nil
}

func requireCoverage(set *files.Set, r *store.Record) error {
	reason := uncovered(r)
	if reason == "" {
		return nil
	}
	names := limiting(set, r)
	if len(names) == 0 {
		return nil
	}
	return cnierr.New(types.ErrInvalidNetworkConfig,
		"policy %q selects %s, and cannot be enforced because %s; narrow the policy's select, or use a network with a plain bridge of gangway's",
		names[0], r, reason)
}

// Uncovered finds the running containers that are not held just as the policies say.
func Uncovered(s State, facts Facts) []drift.Fault {
	set, live := s.Policies.Set, facts.Live(s.Records)
	if set == nil {
		return nil
	}
	var faults []drift.Fault
	for _, r := range live {
		f := drift.Fault{Piece: drift.Policy, Network: r.Network.Name, Attachment: r.Name}
		unnamed := r.Workload.Namespace == "" && (undecided(set, r, policy.Ingress) || undecided(set, r, policy.Egress))
		switch refusal := requireCoverage(set, r); {
		case len(closedDirections(set, r)) > 0 && !r.WorkloadLost:
			f.Text = fmt.Sprintf("%s is closed, since a policy selects a group of its job and gangway cannot tell its group; restart it with `nomad alloc stop`", r)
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
	return faults
}
