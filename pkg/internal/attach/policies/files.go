// Package policies puts a host's containers under its policy files.
//
// The files on disk and the policies in force are two things. A repair takes the
// files into force if they are valid, and everything else goes by what is in force.
// So an edit fails no CHECK, and after a flush a typo does not leave the host open.
package policies

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Table names the inet table and the bridge table of the policy files.
const Table = "gangway_policy"

func enforcer(tx *inventory.Tx) *policy.Enforcer { return policy.NewEnforcer(Table, tx.Tables.Conn) }

// Reading is the files at one moment.
type Reading struct {
	sources []files.Source
	digest  string
	// parse and program do their work once. program is nil if parse fails.
	parse   func() (*files.Set, error)
	program func() *policy.Program
}

// Read reads the files. On a host that has no folder for them, that is a few system calls.
func Read() Reading { return newReading(files.Read(files.Dir)) }

func newReading(sources []files.Source) Reading {
	parse := sync.OnceValues(func() (*files.Set, error) { return files.Parse(sources) })
	return Reading{sources, files.Digest(sources), parse, sync.OnceValue(func() *policy.Program {
		set, err := parse()
		if err != nil {
			return nil
		}
		return policy.Compile(model(set))
	})}
}

// ReadAhead is Read, and has the files parsed and compiled while the caller gets
// on with other work.
func ReadAhead() Reading {
	reading := Read()
	if len(reading.sources) > 0 {
		go reading.program()
	}
	return reading
}

// Current returns reading if it is of the files in force, and otherwise reads
// them again. reading may be zero.
func (reading Reading) Current(plan *store.Plan) Reading {
	if reading.parse != nil && reading.InForce(plan) {
		return reading
	}
	return Read()
}

// InForce reports whether the files are the ones that the plan goes by.
func (reading Reading) InForce(plan *store.Plan) bool { return reading.digest == plan.Policy.Digest }

// Valid reports whether a repair could take the files into force.
func (reading Reading) Valid() bool {
	_, err := reading.parse()
	return err == nil
}

// InForce returns the policies in force. It returns nil if they are not known,
// as when the files have changed and /run was emptied.
func InForce(tx *inventory.Tx) *files.Set {
	reading := Read()
	if !reading.InForce(tx.Plan) && tx.Plan.Policy.Digest != "" {
		saved, _ := store.LoadPolicyCopy(tx.Plan.Origin) // the digest tells whether it is whole
		var sources []files.Source
		for _, f := range saved.Files {
			sources = append(sources, files.Source{Path: f.Path, Data: []byte(f.Text)})
		}
		reading = newReading(sources)
	}
	if !reading.InForce(tx.Plan) {
		return nil
	}
	set, _ := reading.parse() // only another release can have taken invalid files into force
	return set
}

// VerifyFiles finds files that are invalid, or are not yet in force.
func VerifyFiles(tx *inventory.Tx) ([]drift.Fault, error) {
	reading := Read()
	set, err := reading.parse()
	switch {
	case err != nil:
		return []drift.Fault{{Piece: drift.Policy, Text: invalid(err).Error() + " (no container can start until it is mended)"}}, keepSpoofChecks(tx)
	case reading.InForce(tx.Plan):
		return nil, nil
	}
	return []drift.Fault{{Piece: drift.Policy, Text: "the files in " + files.Dir + " are not the policies in force", Mend: func() error {
		var saved store.PolicyCopy
		for _, s := range reading.sources {
			saved.Files = append(saved.Files, store.PolicyFile{Path: s.Path, Text: string(s.Data)})
		}
		if err := saved.Save(tx.Plan.Origin); err != nil {
			journal.Failure("%v", err) // a full /run is no reason to leave containers open
		}
		tx.Plan.Policy.Digest = reading.digest
		activate(tx.Plan, len(set.Policies) > 0)
		return nil
	}}}, nil
}

// keepSpoofChecks serves a plan that was lost while a file is invalid. The kernel's
// policies stay, and they rest on ipspoofchk.
func keepSpoofChecks(tx *inventory.Tx) error {
	if tx.Plan.Policy.Digest != "" || !tx.HasNftables() {
		return nil
	}
	active, err := inKernel(tx)
	activate(tx.Plan, active)
	return err
}

// inKernel reports whether the kernel has policies, whatever the plan knows of them.
func inKernel(tx *inventory.Tx) (bool, error) {
	table, err := tx.Ruleset.Table(ruleset.Table{Family: unix.NFPROTO_INET, Name: Table})
	return table.Exists, err
}

func activate(plan *store.Plan, active bool) {
	plan.Policy.Active = active
	for _, n := range plan.Networks {
		n.SpoofCheck = n.SpoofCheck || active && n.OwnsLinks()
	}
}
