package kube

import (
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	loop "github.com/gangway-cni/gangway/pkg/internal/node"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
)

// note requests the tasks that an event of the kernel may concern.
func (a *agent) note(event loop.Event) {
	switch e := event.(type) {
	case loop.Lost:
		a.vethsChanged.Store(true)
		a.policyTableChanged.Store(true)
		a.loop.Request(taskPolicy, taskGuard, taskRoutes, taskNetwork, taskProxy)
	case loop.Commit:
		if !e.Own { // each of the agent's own would cost a reading of every set
			a.noteCommit(e)
		}
	case loop.Link:
		a.noteLink(e)
	case loop.Address:
		if e.Scope == unix.RT_SCOPE_UNIVERSE {
			a.loop.Request(taskRoutes)
		}
	case loop.Route:
		if mesh.Concerns(e.Protocol, e.Removed) {
			a.loop.Request(taskRoutes)
		}
	}
}

func (a *agent) noteCommit(c loop.Commit) {
	if c.Changed(overlay.PolicyTable) {
		a.policyTableChanged.Store(true)
		a.loop.Request(taskPolicy)
	}
	if c.Changed(overlay.GuardTable.Name) {
		a.loop.Request(taskGuard)
	}
}

// noteLink keeps a pod's coming and going from costing a reading of every route.
func (a *agent) noteLink(l loop.Link) {
	switch {
	case kernel.IsName(l.Name):
		a.vethsChanged.Store(true)
		// The runtime may have made that ADD with the conflist before the latest.
		a.loop.Request(taskPolicy, taskNetwork)
	case l.Name == bridgeName:
		a.loop.Request(taskNetwork)
	case l.Name == ipvsLink:
		a.loop.Request(taskProxy)
	case l.Kind != "ifb":
		a.loop.Request(taskForeign, taskRoutes)
	}
}

// noteCluster requests the tasks that the API server's news concern.
func (a *agent) noteCluster() {
	c := a.cluster
	a.figures.count(c)
	if c.localChanged {
		c.localChanged = false
		a.loop.Request(taskForeign, taskPlanStatus)
	}
	if c.topologyChanged {
		a.loop.Request(taskTopology)
	}
	if c.policiesChanged || c.namespacesChanged || len(c.changedPods) > 0 {
		a.loop.Request(taskPolicy)
	}
}
