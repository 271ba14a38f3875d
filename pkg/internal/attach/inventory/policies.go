package inventory

import (
	"errors"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// reading is some policy files at one moment.
type reading struct {
	sources []files.Source
	digest  string
	// parse does its work once.
	parse func() (model.Policies, error)
}

func newReading(sources []files.Source) *reading {
	digest := files.Digest(sources)
	return &reading{sources, digest, sync.OnceValues(func() (model.Policies, error) {
		set, err := files.Parse(sources)
		if err != nil {
			return model.Policies{}, err
		}
		return model.NewPolicies(set, digest), nil
	})}
}

// withVariables returns r with a member's Variables in place of its own.
func (r *reading) withVariables(m *store.Member) *reading {
	local := slices.DeleteFunc(slices.Clone(r.sources), func(s files.Source) bool { return files.IsVariable(s.Path) })
	return newReading(append(local, VariableSources(m.Policies)...))
}

// ReadAhead has the policy files parsed while the caller gets on with other work.
// It reports whether there are any.
func (h *Host) ReadAhead() bool {
	onDisk := h.readFiles(false)
	if len(onDisk.sources) == 0 {
		return false
	}
	go func() { _, _ = onDisk.parse() }()
	return true
}

// readFiles reads the files on disk, and parses the same ones only once. On a host
// that has no folder for them, that is a few system calls. Those of a cluster's
// Variables come last, and inCluster says that the host must know which they are.
func (h *Host) readFiles(inCluster bool) *reading {
	if now := newReading(append(files.Read(files.Dir), h.readMember(inCluster)...)); h.files == nil || h.files.digest != now.digest {
		h.files = now
	}
	return h.files
}

// policies is what a transaction knows of the policy files.
type policies struct {
	inForce model.Policies
	// source holds the files in force, unless they are lost.
	source *reading
	// edited holds the files on disk, if they are valid and not in force.
	edited *reading
}

// Enforcer returns the enforcer of the policy files, for reading.
func (h *Host) Enforcer() *policy.Enforcer {
	return policy.NewEnforcer(model.PolicyTable, h.Tables.Conn)
}

// Policies returns the policies in force.
func (tx *Tx) Policies() (model.Policies, error) {
	if tx.policies != nil {
		return tx.policies.inForce, nil
	}
	onDisk := tx.readFiles(model.OnCluster(tx.Plan.Networks))
	source, lost, err := tx.filesInForce(onDisk)
	if err != nil {
		return model.Policies{}, err
	}
	p := &policies{inForce: model.Policies{Lost: lost, Digest: tx.Plan.PolicyDigest}, source: source}
	if source != nil {
		if p.inForce, err = source.parse(); err != nil { // only another release can have taken them into force
			p.inForce.Lost, p.source = true, nil
		}
	}
	if _, p.inForce.Invalid = onDisk.parse(); p.inForce.Invalid != nil && p.source != nil && tx.member != nil {
		onDisk = p.source.withVariables(tx.member) // a typo in one client's file holds up no change of the cluster's
	}
	if _, invalid := onDisk.parse(); invalid == nil && (p.source == nil || p.source.digest != onDisk.digest) {
		p.edited = onDisk
	}
	tx.policies = p
	return p.inForce, nil
}

// filesInForce returns the files in force, or reports that there are some and they are lost.
func (tx *Tx) filesInForce(onDisk *reading) (_ *reading, lost bool, _ error) {
	digest := tx.Plan.PolicyDigest
	if known := digest != "" || tx.Plan.Stamp.Release != ""; known && digest == onDisk.digest {
		return onDisk, false, nil
	}
	saved, err := store.LoadPolicyFiles(tx.Plan.Origin)
	var sources []files.Source
	for _, f := range saved {
		sources = append(sources, files.Source{Path: f.Path, Data: []byte(f.Text)})
	}
	switch copied := newReading(sources); {
	case err == nil && (digest == "" || digest == copied.digest):
		return copied, false, nil
	case digest != "", !errors.Is(err, store.ErrMissing):
		return nil, true, nil
	case !tx.HasNftables():
		return copied, false, nil
	}
	if lost, err = tx.Enforcer().Exists(tx.Ruleset); lost || err != nil {
		return nil, lost, err
	}
	return newReading(nil), false, nil
}

// PoliciesEdited reports whether the files on disk are valid, and are not in force.
func (tx *Tx) PoliciesEdited() (bool, error) {
	_, err := tx.Policies()
	return err == nil && tx.policies.edited != nil, err
}

// TakePolicyFiles takes the files on disk into force if they are valid, and reports
// whether that is a change. It keeps a copy of those in force.
func (tx *Tx) TakePolicyFiles() (bool, error) {
	edited, err := tx.PoliciesEdited()
	if err != nil {
		return false, err
	}
	p := tx.policies
	if edited {
		p.source, p.edited = p.edited, nil
		invalid := p.inForce.Invalid
		p.inForce, _ = p.source.parse()
		p.inForce.Invalid = invalid
		tx.ForgetLinks() // whose facts depend on there being a policy
	}
	if p.source == nil {
		return false, nil
	}
	tx.Plan.PolicyDigest = p.source.digest
	var copies []store.PolicyFile
	for _, s := range p.source.sources {
		copies = append(copies, store.PolicyFile{Path: s.Path, Text: string(s.Data)})
	}
	if err := store.SavePolicyFiles(tx.Plan.Origin, copies); err != nil {
		journal.Failure("%v", err) // a full disk is no reason to leave containers open
	}
	return edited, nil
}

// LikelyPolicies is Policies or, where those are lost, the files on disk.
func (tx *Tx) LikelyPolicies() (model.Policies, error) {
	p, err := tx.Policies()
	if p.Lost && tx.policies.edited != nil {
		return tx.policies.edited.parse()
	}
	return p, err
}
