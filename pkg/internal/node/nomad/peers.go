package nomad

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/node"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// load takes up the cluster as it was last stored, so that the client works with no servers.
func (a *agent) load() error {
	host, err := attach.Open()
	if err != nil {
		return err
	}
	defer host.Close()
	stored, err := host.Cluster()
	if errors.Is(err, store.ErrNewer) {
		return err
	} else if stored.Member == nil {
		return nil //nolint:nilerr // a file that cannot be read is written again
	}
	a.member, a.clients = *stored.Member, stored.Clients
	if copied, err := host.Copied(a.member.Claim); copied || err != nil {
		return err // its subnet may be another's, so the servers must decide
	}
	if a.member.Subnets != nil {
		a.claim.Store(&stored.Member.Claim)
	}
	return nil
}

// saveMember writes the member if it has changed or been deleted, and has the plugin's rules follow.
func (a *agent) saveMember() error {
	a.member.Format, a.member.TunnelPort = store.Format, a.Mesh.TunnelPort
	onDisk, _ := store.LoadMember()
	if store.Digest(onDisk) == store.Digest(a.member) {
		return nil
	}
	if onDisk == nil { // the other clients' files may have gone with it
		a.applied = nil
		a.loop.Request(taskPeers)
	}
	if err := a.member.Save(); err != nil {
		return err
	}
	a.loop.Request(node.RepairTask)
	return nil
}

// syncPeers stores the other clients and their allocations, and has the routes follow.
func (a *agent) syncPeers() error {
	cluster, claim := a.heard.now(), a.claim.Load()
	a.figures.count(cluster)
	a.loop.Warn("variables", warnOfUnreadable(cluster.unreadable))
	a.member.Claim = *claim
	if claim.Subnets == nil {
		return errors.Join(errors.New("this client has lost its subnet"), a.saveMember())
	}
	if cluster.whole {
		if err := a.storePeers(cluster, pathOf(*claim)); err != nil {
			return err
		}
	}
	if err := a.saveMember(); err != nil {
		return err
	}
	a.syncNodes()
	a.loop.Request(taskNames)
	if a.judged {
		return nil
	}
	// SetPeers may have failed, or its agent died, between the rules and the flows.
	err := onHost((*attach.Host).Rejudge)
	a.judged = err == nil
	return err
}

func (a *agent) storePeers(cluster view, own string) error {
	if cluster.clients[own] != a.self {
		a.self = cluster.clients[own]
		a.loop.Request(taskClaim) // an operator or a copy may have changed it
	}
	var clients []store.Client
	applied, changed := map[*client]bool{}, map[string][]store.Allocation{}
	ranges := a.member.Ranges
	if a.accepted.Load() {
		ranges = a.Ranges
	}
	ranges = slices.Concat(ranges, a.member.Subnets)
	for _, c := range cluster.others(own) {
		clients, ranges, applied[c] = append(clients, c.Client), append(ranges, c.Subnets...), true
		if !a.applied[c] {
			changed[c.Key()] = c.allocations
		}
	}
	a.member.Ranges = ipconv.Merge(ranges) // a client keeps a subnet of earlier cidrs until it is drained
	if a.applied != nil && maps.Equal(applied, a.applied) {
		return nil
	}
	a.applied = nil
	if err := onHost(func(h *attach.Host) error { return h.SetPeers(clients, changed) }); err != nil {
		a.judged = false
		return err
	}
	a.clients, a.applied = clients, applied
	return nil
}

// syncNodes gives the mesh the clients, if they have changed.
func (a *agent) syncNodes() {
	nodes := model.Cluster{Member: &a.member, Clients: a.clients}.Nodes()
	nodes.Self.Name, nodes.Bridges, nodes.AddressSetting = a.Name, []string{model.ClusterBridge}, addressSetting
	nodes.Strays = a.strays
	digest := store.Digest(nodes, a.member.Ranges)
	if digest == a.nodes {
		return
	}
	a.nodes = digest
	a.mesh.Set(nodes)
	a.loop.Admit(a.mesh.Admitted())
	a.loop.Request(taskGuard, taskRoutes, taskNetwork)
}

func warnOfUnreadable(unreadable map[string]error) *daemon.Warning {
	if len(unreadable) == 0 {
		return nil
	}
	path := slices.Min(slices.Collect(maps.Keys(unreadable)))
	return &daemon.Warning{
		Message: fmt.Sprintf("the Variable %s cannot be read: %v", path, unreadable[path]),
		Effect:  "the client that has that subnet is out of reach",
		Remedy:  "upgrade this agent or, if no client wrote it, run `nomad var purge -namespace gangway " + path + "`",
	}
}

// onHost opens the host for one call, which writes nothing once a later release has.
func onHost(f func(*attach.Host) error) error {
	_, err := attach.With(func(h *attach.Host) (any, error) { return nil, f(h.Resident()) })
	return err
}

// earlierSubnets returns those of the mode = "bridge" jobs from before they joined the cluster.
func earlierSubnets(view attach.View) (subnets []netip.Prefix) {
	for _, n := range view.Networks {
		running := slices.ContainsFunc(view.On(n), func(a attach.Attachment) bool { return a.Life != attach.Dead })
		if n.Name == model.NomadNetwork && n.Bridge != model.ClusterBridge && running {
			subnets = slices.Concat(subnets, n.Prefixes(false), n.Prefixes(true))
		}
	}
	return subnets
}
