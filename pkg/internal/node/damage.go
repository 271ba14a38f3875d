package node

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
)

var (
	ownTables = []string{nat.Inet.Name, model.PolicyTable, nat.ClusterTable.Name, nat.NamesTable.Name}
	// hostTables are others' tables that gangway depends on, unlike kube-proxy's.
	// firewalld's changes with its zones, so a reload shows there.
	hostTables = []string{"filter", "firewalld"}
)

// suspects is what events may have damaged.
type suspects struct {
	attach.Changes
	// everything says that events were lost, or that only a repair can judge them.
	everything bool
}

// note adds what an event names, and reports whether it names anything.
func (s *suspects) note(event Event) bool {
	switch e := event.(type) {
	case Lost:
		s.everything = true
		return true
	case LegacyCommit:
		s.Firewalls = true
		return true
	case Commit:
		for owner := range e.Owners {
			s.noteOwner(owner)
		}
		rules, firewalls := slices.ContainsFunc(ownTables, e.Changed), slices.ContainsFunc(hostTables, e.Changed)
		s.Rules, s.Firewalls = s.Rules || rules, s.Firewalls || firewalls
		return rules || firewalls || len(e.Owners) > 0
	case Link:
		if veth := cmp.Or(link.IFBOwner(e.Name), e.Name); kernel.IsName(veth) {
			s.noteOwner(veth)
			return true
		}
	}
	links := concernsBridges(event)
	s.Links = s.Links || links
	return links
}

func (s *suspects) noteOwner(name string) {
	if !kernel.IsName(name) {
		s.everything = true
		return
	}
	if s.Attachments == nil {
		s.Attachments = map[string]bool{}
	}
	s.Attachments[name] = true
}

func concernsBridges(event Event) bool {
	switch e := event.(type) {
	case Link:
		return e.isNetworkLink() && (e.Removed || e.FlagsChanged)
	case Address:
		return e.Removed && e.Scope != unix.RT_SCOPE_LINK
	case Route: // a gateway's is the kernel's own, unlike a routing daemon's many
		return e.Removed && e.Protocol == unix.RTPROT_KERNEL && e.Table == unix.RT_TABLE_MAIN
	case Sysctl:
		return true
	}
	return false
}

func (l Link) isNetworkLink() bool { return l.Kind == "bridge" || l.Kind == "vlan" }

// isFlush reports whether an event took one of gangway's tables away, which leaves the host open.
func isFlush(event Event) bool {
	commit, _ := event.(Commit)
	return slices.ContainsFunc(ownTables, func(table string) bool { return commit.Tables[table] })
}
