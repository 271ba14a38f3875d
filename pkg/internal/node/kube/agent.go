// Package kube is the Kubernetes agent. It installs the plugin on its node, and
// keeps the node's conflist, routes and NetworkPolicy in step with the cluster.
//
// All that it does is left in the kernel and on disk, so packets do not depend
// on it. It changes nothing until it has heard the whole cluster.
package kube

import (
	"context"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
	"github.com/gangway-cni/gangway/pkg/internal/node/monitor"
)

// Options are the agent's settings. Paths are the node's.
type Options struct {
	API  *rest.Config
	Node string
	// Plugin is the gangway program to install in BinDir.
	Plugin, BinDir, ConfDir string
	Mesh                    mesh.Options
	NetworkPolicy           bool
	// PreferExternal has nodes reach each other at their ExternalIP.
	PreferExternal bool
	// Listen is the address of the readiness and metrics endpoints, or empty.
	Listen string
}

// agent's fields belong to the loop, apart from the first group.
type agent struct {
	Options
	loop             *monitor.Loop
	core, networking *rest.RESTClient
	statusPatch      atomic.Pointer[statusPatch]
	// listed is closed once the API server has listed every resource.
	listed chan struct{}
	// These two say what the policy task may not take on trust.
	vethsChanged, policyTableChanged atomic.Bool
	figures                          figures

	cluster *cluster
	// unlisted has the resources that the API server has not listed yet.
	unlisted map[string]bool

	links    *link.Host
	tables   *nat.Tables
	enforcer *enforcer
	mesh     *mesh.Mesh
	// topology is the latest in which this node had a place.
	topology mesh.Cluster
	// conflist is the file as the ledger last saw it.
	conflist []byte
}

// Run is the agent's life, which lasts until ctx ends.
func Run(ctx context.Context, options Options) error {
	a := &agent{
		Options: options, loop: monitor.New(daemon.Kubernetes), listed: make(chan struct{}),
		cluster: newCluster(options.Node), unlisted: map[string]bool{}, mesh: mesh.New(options.Mesh),
	}
	reader, err := ruleset.Open()
	if err != nil {
		return err
	}
	defer reader.Close()
	if a.links, err = link.Open(); err != nil {
		return err
	}
	defer a.links.Close()
	a.tables = nat.New(reader)
	defer a.tables.Close()
	a.enforcer = newEnforcer(a.cluster, a.tables, a.links)

	a.loop.Add(a.tasks(ctx)...)
	a.loop.Listen(a.note)
	if err := a.loop.Serve(ctx, monitor.Server{Address: a.Listen, Collect: a.collect}); err != nil {
		return err
	}
	if err := a.connect(); err != nil {
		return err
	}
	a.follow(ctx)
	go a.mesh.Probe(ctx, func() { a.loop.Request(taskRoutes) })
	return a.loop.Run(ctx)
}
