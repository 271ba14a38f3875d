package attach

import (
	"fmt"
	"slices"
	"strings"
)

// shortestPrefix keeps a short word, such as db, from passing for the start of an ID.
const shortestPrefix = 4

// Identify returns the attachments of the one container that an operator's word names:
// by its ID, the start of that, or a host veth. It returns none if no container fits, and
// refuses a word that could also mean another container.
func (v View) Identify(word string) ([]Attachment, error) {
	matching := func(match func(Attachment) bool) []Attachment {
		return slices.DeleteFunc(slices.Clone(v.Attachments), func(a Attachment) bool { return word == "" || !match(a) })
	}
	found := matching(func(a Attachment) bool { return a.ContainerID == word || a.Name == word })
	exact := len(found) > 0
	if !exact {
		found = matching(func(a Attachment) bool { return strings.HasPrefix(a.ContainerID, word) })
	}
	if len(found) == 0 {
		return nil, nil
	}
	first := found[0]
	for _, a := range v.Attachments {
		called := a.Workload.Name == word
		if !exact {
			called = slices.Contains(namesOf(a), word)
		}
		if called && a.ContainerID != first.ContainerID {
			return nil, fmt.Errorf("%q could mean %s or %s; give the container's whole ID, or its host veth", word, a, first)
		}
	}
	for _, a := range found {
		if a.ContainerID != first.ContainerID {
			return nil, fmt.Errorf("%q begins both %s and %s; give more of the ID", word, first.ContainerID, a.ContainerID)
		}
	}
	if !exact && len(word) < shortestPrefix {
		return nil, fmt.Errorf("%q could be a name, or begin the ID of %s; give at least %d characters of an ID", word, first, shortestPrefix)
	}
	return found, nil
}

// namesOf returns the words by which an operator may know a. A run of the periodic
// job backup is called backup/periodic-1700000000.
func namesOf(a Attachment) []string {
	job, _, _ := strings.Cut(a.Workload.Name, "/")
	return []string{job, a.Workload.Group, a.Workload.Namespace}
}
