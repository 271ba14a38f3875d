package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// isCalled reports whether text is r's workload, or that and its group, as in team-a/shop/db.
func isCalled(r *store.Record, text string) bool {
	name := attach.WorkloadName(r)
	return text == name || r.Workload.Group != "" && text == name+"/"+r.Workload.Group
}

// withGroup names r and its group.
func withGroup(r *store.Record) string {
	if r.Workload.Group == "" {
		return r.String()
	}
	return fmt.Sprintf("group %q of %s", r.Workload.Group, r)
}

func describeRemote(r *model.Remote) string { return withGroup(r.Record()) + " on client " + r.Client }

// remoteAt returns the allocation on another client that has an address, or nil.
func remoteAt(remotes []model.Remote, addr netip.Addr) *model.Remote {
	if at := slices.IndexFunc(remotes, func(r model.Remote) bool { return slices.Contains(r.Addrs, addr) }); at >= 0 {
		return &remotes[at]
	}
	return nil
}

// remoteEnds returns the allocations on other clients that text names. The start of an ID counts only if byPrefix.
func remoteEnds(remotes []model.Remote, text string, byPrefix bool) (ends []end) {
	for i, r := range remotes {
		if isCalled(r.Record(), text) || byPrefix && text != "" && strings.HasPrefix(r.ID, text) {
			ends = append(ends, end{remote: &remotes[i]})
		}
	}
	return ends
}

// beyondClient says that the rest of a connection's way is on another client.
func (c *connection) beyondClient(r *model.Remote, dst netip.AddrPort) Finding {
	return unjudged("beyond", fmt.Sprintf("it goes on to %s", describeRemote(r)), "that client judges what the server lets in",
		fmt.Sprintf("on %s, run `gangway doctor --from %s --to %s`", r.Client, c.first.Src.Addr(), dst))
}

// stoppedNomadAgent finds a cluster's client that hears of no change.
func (e *exam) stoppedNomadAgent() []Finding {
	if member, _ := store.LoadMember(); member == nil { // the diff reports one that cannot be read
		return nil
	}
	if status, err := daemon.Find(daemon.Nomad); status != nil || err != nil {
		return nil
	}
	return []Finding{{
		Check: "agent", Severity: Fault, Message: "this client is in a Nomad cluster, and gangway-agent does not run",
		Effect: "jobs keep their policy, and changes do not pass between this client and the others",
		Remedy: "see `nomad job status -namespace gangway gangway`; Nomad starts no agent on a client that is ineligible",
	}}
}
