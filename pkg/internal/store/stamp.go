package store

import (
	"encoding/json"
	"hash/fnv"
	"strconv"
	"strings"

	cniversion "github.com/containernetworking/cni/pkg/version"
)

// Stamp says that no diff is due. It holds the host as the last full diff found or
// left it, and follows gangway's own changes since. The boot is the plan's Origin.
type Stamp struct {
	// Release made that diff. It is empty if there has been none in this boot.
	Release string `json:"release,omitzero"`
	// Inputs is a digest of the networks and the policies in force.
	Inputs string `json:"inputs,omitzero"`
	// Stale says that a diff has begun and not succeeded, or that one has been seen to be needed.
	Stale bool `json:"stale,omitzero"`

	// Records is the digest of the names in RecordDir.
	Records int64 `json:"records,omitzero"`
	// Leases has the digest of each folder whose leases alone say which addresses are free.
	Leases map[string]int64 `json:"leases,omitempty"`

	// Generation counts the commits to nftables, and Legacy is a digest of iptables-legacy.
	Generation uint32 `json:"generation,omitzero"`
	Legacy     string `json:"legacy,omitzero"`
	// Table is the handle that tells the table that gangway filled from a reloaded copy.
	Table uint64 `json:"table,omitzero"`
	// Policies is the checksum of the policies' tables, which are too large to compare after
	// every commit. It is zero if none has been taken since the last full diff.
	Policies uint64 `json:"policies,omitzero"`

	// The host's firewalls are diffed after the rest, outside the host's lock.
	// FirewallsDue is when they last came to need that, or zero if they have had it.
	FirewallsDue int64 `json:"firewallsDue,omitzero"`
	// Firewalls is a digest of what iptables was last given, and Zones the same for firewalld.
	Firewalls string `json:"firewalls,omitzero"`
	Zones     string `json:"zones,omitzero"`
}

// Due is how much of the host needs a diff. Each value includes those before it.
type Due int

// The extents of a diff.
const (
	Nothing Due = iota
	Firewalls
	// Rules is gangway's tables, after another program's commit.
	Rules
	Everything
)

// Due compares s with the stamp that the host has now.
func (s Stamp) Due(now Stamp) Due {
	switch {
	case s.Stale, s.Release != now.Release, s.Inputs != now.Inputs, s.Records != now.Records:
		return Everything
	case s.Generation != now.Generation, s.Legacy != now.Legacy:
		return Rules
	case s.FirewallsDue != 0:
		return Firewalls
	default:
		return Nothing
	}
}

// Expects reports whether the host is bound to differ from what it should have now,
// since that has changed. Only other differences are damage.
func (s Stamp) Expects(now Stamp) bool {
	return s.Release != "" && (s.Release != now.Release || s.Inputs != now.Inputs)
}

// NewerThan reports whether a later release than the given one wrote s.
func (s Stamp) NewerThan(release string) bool {
	number := func(release string) string {
		number, _, _ := strings.Cut(strings.TrimPrefix(release, "v"), "-")
		return number
	}
	asNew, err := cniversion.GreaterThanOrEqualTo(number(release), number(s.Release))
	return err == nil && s.Release != "" && !asNew
}

// Digest returns a short text that changes whenever the JSON form of values does.
func Digest(values ...any) string {
	hash := fnv.New64a()
	_ = json.NewEncoder(hash).Encode(values) // they hold nothing that could fail
	return strconv.FormatUint(hash.Sum64(), 16)
}
