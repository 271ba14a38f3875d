// Package kube is the Kubernetes agent. It installs the plugin on its node, and
// keeps the node's conflist, routes and NetworkPolicy in step with the cluster.
//
// All that it does is left in the kernel and on disk, so packets do not depend
// on it. It changes nothing until it has heard the whole cluster.
package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	watch "github.com/gangway-cni/gangway/pkg/internal/node"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
)

// Options are the agent's settings. Paths are the node's.
type Options struct {
	API  *rest.Config
	Node string
	// Plugin is the gangway program to install in BinDir.
	Plugin, BinDir, ConfDir string
	Mesh                    mesh.Options
	NetworkPolicy           bool
	// Listen is the address of the readiness and metrics endpoints, or empty.
	Listen string
}

const (
	// gather is how long events collect before the agent acts on them.
	gather = 5 * time.Millisecond
	// A task that failed is tried again after a pause that doubles between these.
	shortestPause, longestPause = 100 * time.Millisecond, 5 * time.Second
	// resync is how often the agent looks for damage that raises no event.
	resync = time.Minute
)

// agent's fields belong to its loop, apart from the first group.
type agent struct {
	Options
	status status
	// changes carries the feeds' changes to cluster.
	changes chan func()
	// requested is the tasks that events have asked for. wake says that there are some.
	requested atomic.Uint32
	wake      chan struct{}

	cluster *cluster
	// unlisted has the resources that the API server has not listed yet.
	unlisted map[string]bool
	// succeeded has the tasks that have done so at least once.
	due, succeeded tasks

	links    *link.Host
	tables   *nat.Tables
	enforcer *enforcer
	mesh     *mesh.Mesh
	// topology is the latest in which this node had a place.
	topology mesh.Cluster
}

// Run is the agent's life, which lasts until ctx ends.
func Run(ctx context.Context, options Options) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	a := &agent{
		Options: options, changes: make(chan func(), 1024), wake: make(chan struct{}, 1),
		cluster: newCluster(options.Node), unlisted: map[string]bool{}, due: allTasks,
	}
	a.mesh = mesh.New(options.Mesh)
	a.status.mesh = a.mesh
	a.status.wait("starting")
	if err := a.status.serve(ctx, a.Listen); err != nil {
		return err
	}
	if !a.awaitFreeNode(ctx) {
		return nil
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
	if err := a.installPlugin(); err != nil {
		return err
	}
	if err := errors.Join(a.follow(ctx), a.listen(ctx)); err != nil {
		return err
	}
	go a.mesh.Probe(ctx, func() { a.request(taskRoutes) })
	// The first repair brings back lost records, which say whose each veth is.
	repaired := make(chan struct{})
	go func() { stop(watch.Run(ctx, a.reportRepair, func() { close(repaired) })) }()
	select {
	case <-repaired:
		a.loop(ctx)
	case <-ctx.Done():
	}
	if err := context.Cause(ctx); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

// awaitFreeNode waits while another plugin runs the node's network, whose routes
// the agent would take over. It reports false if ctx ends first.
func (a *agent) awaitFreeNode(ctx context.Context) bool {
	for {
		err := refuseOtherConflist(a.ConfDir)
		if err == nil {
			return true
		}
		a.status.wait(err.Error())
		select {
		case <-ctx.Done():
			return false
		case <-time.After(time.Second):
		}
	}
}

func (a *agent) reportRepair(mended []drift.Fault, err error) {
	a.status.update(func(f *figures) { f.repairs += len(mended) })
	for _, fault := range mended {
		slog.Info("mended", "fault", fault.Text)
	}
	if err != nil {
		slog.Error("repair failed", "err", err)
	}
}

// request may be called from any goroutine.
func (a *agent) request(t tasks) {
	if t == 0 {
		return
	}
	a.requested.Or(uint32(t))
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

func (a *agent) loop(ctx context.Context) {
	resyncs := time.Tick(resync)
	var retry <-chan time.Time
	var pause time.Duration
	var failed tasks
	for started := false; ; {
		if len(a.unlisted) > 0 {
			a.status.wait(fmt.Sprintf("waiting for the API server at %s to list %s", a.API.Host, strings.Join(slices.Sorted(maps.Keys(a.unlisted)), ", ")))
		} else {
			a.due |= tasks(a.requested.Swap(0))
			failed |= a.work()
		}
		if failed != 0 && retry == nil {
			pause = min(max(2*pause, shortestPause), longestPause)
			retry = time.After(pause)
		} else if failed == 0 {
			pause = 0
		}
		if !started && len(a.unlisted) == 0 {
			started = true
			debug.FreeOSMemory() // the lists were the most that the agent will hold
		}

		select {
		case <-ctx.Done():
			return
		case change := <-a.changes:
			change()
		case <-a.wake:
		case <-retry:
			a.due, failed, retry = a.due|failed, 0, nil
		case <-resyncs:
			a.due |= taskGuard | taskRoutes | taskNetwork
		}
		time.Sleep(gather)
		for range len(a.changes) {
			(<-a.changes)()
		}
	}
}
