// Package nomad is the Nomad agent. Nomad's Variables are its only store: one for
// each client's subnet, with that client's addresses and allocations, and some for policy.
//
// It is only a source. It copies what it hears to disk, where the plugin enforces it,
// and keeps the routes to the other clients. It changes nothing by a cluster that it
// has heard in part, and goes by the stored one until it has heard the whole.
package nomad

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/node"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
	"github.com/gangway-cni/gangway/pkg/internal/node/monitor"
	"github.com/gangway-cni/gangway/pkg/internal/node/names"
	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Options are the agent's settings.
type Options struct {
	API *api.Config
	// Socket is the Task API's, if that is what API leads to.
	Socket string
	// Name and NomadVersion are the client's. Address is the one for other clients to use, or zero.
	Name, NomadVersion string
	Address            netip.Addr
	Ranges             Ranges
	// Bridge has mode = "bridge" jobs join the cluster.
	Bridge bool
	// DNS has the agent serve the names of Nomad's services.
	DNS bool
	// Program is the agent's own, and BinDir and ConfDir are Nomad's cni_path and cni_config_dir.
	Program, BinDir, ConfDir string
	Mesh                     mesh.Options
	// Listen is the address of the readiness and metrics endpoints, or empty.
	Listen string
}

// agent's fields belong to the loop, apart from the first group.
type agent struct {
	Options
	loop    *monitor.Loop
	servers servers
	heard   *heard
	// claim is nil until this machine is known to have made one.
	claim   atomic.Pointer[store.Claim]
	valid   atomic.Pointer[validPolicies]
	figures figures
	names   *names.Server
	// accepted says that Ranges have been found to hide no network of this client's, and no other client.
	accepted atomic.Bool

	member store.Member
	// clients are the others as stored, and applied has the Variables that those came from.
	clients []store.Client
	applied map[*client]bool
	// judged says that no flow can be left of an allocation that was stored as gone.
	judged bool
	// self is this client's Variable as last heard.
	self *client
	// nodes is a digest of what the mesh was last given.
	nodes string
	// strays are the subnets of this client's jobs that may reach the cluster's, and are not in it.
	strays []netip.Prefix
	// unannounced says that Nomad has not been told of the network.
	unannounced bool
	tables      *nft.Conn
	mesh        *mesh.Mesh
}

// The agent's tasks, by the names that the log and the metrics show.
const (
	taskProgram  = "program"
	taskPlugin   = "plugin"
	taskServers  = "servers"
	taskList     = "list"
	taskPolicy   = "policy"
	taskCopies   = "policy-copies"
	taskClaim    = "subnet"
	taskPeers    = "clients"
	taskGuard    = "guard"
	taskRoutes   = "routes"
	taskNetwork  = "network"
	taskAnnounce = "announce"
)

// resync is how often the agent looks for damage that raises no event.
const resync = time.Minute

// Run is the agent's life, which lasts until ctx ends.
func Run(ctx context.Context, options Options) (err error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	a := &agent{Options: options, loop: monitor.New(daemon.Nomad), heard: newHeard(), mesh: mesh.New(options.Mesh)}
	if a.servers, err = connect(a.API); err != nil {
		return err
	}
	if a.NomadVersion == "" {
		a.NomadVersion = a.servers.nomadRelease(ctx)
	}
	if err := errors.Join(requireNomad(a.NomadVersion), a.load()); err != nil {
		return err
	}
	reader, err := ruleset.Open()
	if err != nil {
		return err
	}
	defer reader.Close()
	a.tables = nft.New(reader)
	defer a.tables.Close()

	if a.names, err = names.New(ctx, a.servers.Client, a.blockingQueries()); err != nil {
		return err
	}
	defer a.names.Close()

	a.loop.Add(a.tasks(ctx, stop)...)
	a.loop.Add(a.namesTasks(ctx)...)
	a.loop.ResumeDockerJobs()
	a.loop.Listen(a.note)
	if err := a.loop.Serve(ctx, monitor.Server{Address: a.Listen, Collect: a.collect}); err != nil {
		return err
	}
	a.follow(ctx)
	go a.mesh.Probe(ctx, func() { a.loop.Request(taskRoutes) })
	if err := a.loop.Run(ctx); !errors.Is(context.Cause(ctx), ErrReplaced) {
		return err
	}
	return ErrReplaced
}

// tasks never opens a way before its rules stand: the conflist, which lets Nomad
// start jobs, comes after the policies and the guard.
func (a *agent) tasks(ctx context.Context, stop func(error)) []node.Task {
	c := &claimant{agent: a, held: a.member.Claim, resumed: a.claim.Load() != nil}
	// The first repair brings back lost records, which say what this client has.
	begun := []string{taskPlugin, taskList, node.RepairTask}
	return []node.Task{
		{Name: taskProgram, Paths: []string{a.Program}, Run: func() error {
			if replaced(a.Program) {
				stop(ErrReplaced)
			}
			return nil
		}},
		{Name: taskPlugin, Run: func() error { return a.checkPlugin(ctx) }, Paths: []string{a.BinDir}, Background: true},
		{Name: taskList, Run: func() error { return a.awaitCluster(ctx) }, Background: true},
		{Name: taskServers, Run: a.reportServers},
		{Name: taskClaim, Run: func() error { return c.sync(ctx) }, Needs: begun, Every: resync, Background: true},
		{Name: taskPolicy, Run: a.syncPolicy, Needs: begun},
		{Name: taskPeers, Run: a.syncPeers, Needs: []string{taskPolicy, taskClaim}, Every: resync, Paths: []string{store.MemberPath}},
		{Name: taskCopies, Run: func() error { return a.syncCopies(ctx) }, Background: true},
		{Name: taskGuard, Run: func() error { return a.mesh.SyncGuard(a.tables) }, Needs: []string{taskPeers}, Every: resync},
		{Name: taskRoutes, Run: a.syncRoutes, Needs: []string{taskGuard}, Every: resync},
		{Name: taskNetwork, Run: a.syncNetwork, Needs: []string{taskRoutes, taskResolvers}, Every: resync, Paths: []string{a.ConfDir}},
		{Name: taskAnnounce, Run: a.announce, Needs: []string{taskNetwork}},
	}
}

func (a *agent) syncRoutes() error {
	networkChanged, err := a.mesh.SyncRoutes(a.tables)
	a.loop.Admit(a.mesh.Admitted())
	if networkChanged {
		a.loop.Request(taskNetwork)
	}
	return err
}

// note requests the tasks that an event of the kernel may concern.
func (a *agent) note(event node.Event) {
	switch e := event.(type) {
	case node.Lost:
		a.loop.Request(taskClaim, taskGuard, taskRoutes, taskNetwork)
	case node.Commit:
		if len(e.Owners) > 0 { // a chain publishes its ports after it has made the veth
			a.loop.Request(taskClaim)
		}
		if !e.Own && e.Changed(overlay.GuardTable.Name) {
			a.loop.Request(taskGuard)
		}
	case node.Link:
		a.noteLink(e)
	case node.Address:
		a.noteAddress(e)
	case node.Route:
		if mesh.Concerns(e.Protocol, e.Removed) {
			a.loop.Request(taskClaim, taskRoutes)
		}
	}
}

func (a *agent) noteAddress(e node.Address) {
	if e.Scope != unix.RT_SCOPE_UNIVERSE {
		return
	}
	if e.Removed && a.Socket == "" {
		a.servers.reconnect()
	}
	a.loop.Request(taskClaim, taskRoutes)
}

func (a *agent) noteLink(l node.Link) {
	switch {
	case kernel.IsName(l.Name):
		a.loop.Request(taskClaim)
		a.loop.RequestAfter(time.Second, taskNetwork) // Nomad may have made that ADD with the conflist before the latest
	case l.Name == model.ClusterBridge:
		a.loop.Request(taskNetwork)
	case l.Kind != "ifb" && l.Kind != "veth" || l.FlagsChanged:
		a.loop.Request(taskRoutes)
	}
}

// figures are set by the loop, and read by whoever asks for metrics.
type figures struct {
	clients, allocations atomic.Int64
	invalid              atomic.Bool
}

func (f *figures) count(cluster view) {
	allocations := 0
	for _, c := range cluster.clients {
		allocations += len(c.allocations)
	}
	f.clients.Store(int64(len(cluster.clients)))
	f.allocations.Store(int64(allocations))
}

func (a *agent) collect(page *metrics.Page) {
	objects := page.Metric("agent_objects", metrics.Gauge, "Objects that the agent holds.")
	objects.Add(float64(a.figures.clients.Load()), "kind", "node")
	objects.Add(float64(a.figures.allocations.Load()), "kind", "allocation")
	invalid := 0.0
	if a.figures.invalid.Load() {
		invalid = 1
	}
	page.Metric("agent_policy_invalid", metrics.Gauge, "Whether a Variable of policy is invalid.").Add(invalid)
	a.mesh.Collect(page)
	a.names.Collect(page)
}
