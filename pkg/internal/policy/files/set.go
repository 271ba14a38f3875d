package files

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// Set is the policies of a host.
type Set struct {
	Policies []Policy
	// groups holds each selector that is a peer, under its group's name.
	groups map[string]Selector
}

// Policy is a policy with the workloads that it is for.
type Policy struct {
	policy.Policy
	Select Selector
	// File is the path that it was read from.
	File string
}

// Identity is what selectors see of a workload. All but Network are empty
// where the runtime did not say. Group is the job's task group.
type Identity struct{ Network, Namespace, Job, Group string }

// Selector holds a pattern for each part of an Identity, or "" for any.
type Selector Identity

// Matches reports whether each pattern of s matches.
func (s Selector) Matches(id Identity) bool {
	return Matches(s.Network, id.Network) && Matches(s.Namespace, id.Namespace) && Matches(s.Job, id.Job) && Matches(s.Group, id.Group)
}

// Matches reports whether name fits pattern, in which * stands for any text.
// Only the empty pattern fits a name that is not known.
func Matches(pattern, name string) bool {
	if pattern == "" || name == "" {
		return pattern == ""
	}
	first, rest, wild := strings.Cut(pattern, "*")
	if !wild {
		return pattern == name
	}
	name, ok := strings.CutPrefix(name, first)
	for ok {
		var part string
		part, rest, wild = strings.Cut(rest, "*")
		if !wild {
			return strings.HasSuffix(name, part)
		}
		_, name, ok = strings.Cut(name, part)
	}
	return false
}

// group names the workloads that s selects, in words that an operator can read.
func (s Selector) group() string {
	var words []string
	for _, part := range [][2]string{{"group", s.Group}, {"job", s.Job}, {"namespace", s.Namespace}, {"network", s.Network}} {
		if part[1] != "" {
			words = append(words, part[0]+" "+strconv.Quote(part[1]))
		}
	}
	return cmp.Or(strings.Join(words, " in "), "every container")
}

// Model returns the policies without their selectors.
func (s *Set) Model() []policy.Policy {
	model := make([]policy.Policy, len(s.Policies))
	for i, p := range s.Policies {
		model[i] = p.Policy
	}
	return model
}

// OnlyAudits reports whether every policy is audited.
func (s *Set) OnlyAudits() bool {
	return !slices.ContainsFunc(s.Policies, func(p Policy) bool { return !p.Audited() })
}

// Selecting returns the policies that select id.
func (s *Set) Selecting(id Identity) []Policy {
	var selecting []Policy
	for _, p := range s.Policies {
		if p.Select.Matches(id) {
			selecting = append(selecting, p)
		}
	}
	return selecting
}

// Groups returns the groups of peers that id is in, in no order.
func (s *Set) Groups(id Identity) []string {
	var names []string
	for name, selector := range s.groups {
		if selector.Matches(id) {
			names = append(names, name)
		}
	}
	return names
}
