package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// resolvers reports the containers that have no name server within reach.
func (e *exam) resolvers() (found []Finding) {
	tasks := nomad.Tasks()
	for _, a := range e.view.Attachments {
		if a.Life != attach.Alive {
			continue
		}
		cause := ""
		if a.NoResolver != "" {
			cause = fmt.Sprintf("got no name server, since ipam.resolvConf %s listed none that a container can reach", a.NoResolver)
		} else if a.IsAllocation() && len(a.Addresses) > 0 {
			cause = e.lacksResolver(a.Record, tasks[a.Sandbox.Inode])
		}
		if cause != "" {
			found = append(found, Finding{
				Check: "dns", Severity: Note, Network: a.Network.Name, Message: a.String() + " " + cause,
				Effect: "addresses work in it, and names may not",
				Remedy: "name a server with dns in the job's network block, " + remedyFor(e.networkOf(a.Record).Network, "or with dns.nameservers or ipam.resolvConf in the conflist, ", "") +
					"and start the job again; Nomad 1.6 heeds only the job, and a raw_exec task reads the host's own file",
			})
		}
	}
	return fold(found)
}

// lacksResolver says why one of tasks has no name server, or returns "". Nomad,
// Docker and the job each have a say, so only the task's own file tells.
func (e *exam) lacksResolver(r *store.Record, tasks []procs.Process) string {
	for _, task := range tasks {
		dns, err := ipam.ReadResolvConfIn(task.Path("root"))
		usable := func(server string) bool {
			addr, _ := netip.ParseAddr(server)
			_, hasFamily := r.Addr(addr.Is6())
			return hasFamily && !ipam.HostOnly(server)
		}
		switch {
		case err != nil || slices.ContainsFunc(dns.Nameservers, usable) || e.listens(r, config.UDP, dnsPort): // it can ask its own server on loopback
		case len(dns.Nameservers) == 0:
			return "has a task with no name server in its " + ipam.HostResolvConf
		default:
			return fmt.Sprintf("has a task whose %s lists only %s, which it cannot reach", ipam.HostResolvConf, strings.Join(dns.Nameservers, ", "))
		}
	}
	return ""
}
