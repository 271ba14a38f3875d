package store

import "fmt"

// Policy is what the plan knows of the policy files.
type Policy struct {
	// Digest is that of the files that are in force. It is empty for none.
	Digest string `json:"digest,omitzero"`
	// Active says that they hold at least one policy.
	Active bool `json:"active,omitzero"`
	// Unfiltered says that the kernel cannot enforce them on some bridge.
	Unfiltered bool `json:"unfiltered,omitzero"`
}

// UnderPolicy returns r as it is enforced: with ipspoofchk while any policy exists.
func (p *Plan) UnderPolicy(r *Record) *Record {
	if !p.Policy.Active {
		return r
	}
	checked := *r
	checked.IPSpoofCheck = true
	return &checked
}

// PolicyCopy is the policy files as they were when they were last valid.
type PolicyCopy struct {
	Format int          `json:"format"`
	Files  []PolicyFile `json:"files"`
}

// PolicyFile is one file of a PolicyCopy.
type PolicyFile struct {
	Path string `json:"path"`
	Text string `json:"text"`
}

func policyPath(origin Origin) string { return fmt.Sprintf("%s/policy-%d.json", RunDir, origin.Netns) }

// LoadPolicyCopy reads origin's copy.
func LoadPolicyCopy(origin Origin) (PolicyCopy, error) {
	var c PolicyCopy
	err := readJSON(policyPath(origin), &c, &c.Format)
	return c, err
}

// Save replaces origin's copy in one step.
func (c PolicyCopy) Save(origin Origin) error {
	c.Format = Format
	if err := writeJSON(policyPath(origin), c); err != nil {
		return fmt.Errorf("keep a copy of the policy files: %w", err)
	}
	return nil
}
