package kube

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	loop "github.com/gangway-cni/gangway/pkg/internal/node"
)

// The agent's tasks, by the names that the log and the metrics show.
const (
	taskTakeOver   = "takeover"
	taskPlugin     = "plugin"
	taskList       = "list"
	taskModule     = "module"
	taskPolicy     = "policy"
	taskTrust      = "connections"
	taskTopology   = "nodes"
	taskGuard      = "guard"
	taskRoutes     = "routes"
	taskNetwork    = "network"
	taskProxy      = "proxy"
	taskForeign    = "foreign-pods"
	taskPlanStatus = "status"
	taskSendStatus = "send-status"
)

const (
	// resync is how often the agent looks for damage that raises no event.
	resync = time.Minute
	// trustAfter is how long pods' changes collect, to share one walk of conntrack's table.
	trustAfter = time.Second
	// patience is how long the agent waits for the API server before it says so.
	patience = 5 * time.Second
)

// tasks never opens a way before its rules stand: the conflist, which lets the
// runtime start pods, comes last.
func (a *agent) tasks(ctx context.Context) []loop.Task {
	// The first repair brings back lost records, which say whose each veth is.
	begun := []string{taskPlugin, taskList, loop.RepairTask}
	return []loop.Task{
		// The agent would take over the routes of another plugin that runs the node's network.
		{Name: taskTakeOver, Run: func() error { return refuseOtherConflist(a.ConfDir) }, Paths: []string{a.ConfDir}},
		{Name: taskPlugin, Run: a.installPlugin, Needs: []string{taskTakeOver}},
		{Name: taskList, Run: func() error { return a.awaitLists(ctx) }, Background: true},
		{Name: taskModule, Run: a.syncModule, Needs: begun},
		{Name: taskTopology, Run: a.syncTopology, Needs: begun},
		{Name: taskForeign, Run: a.findForeignPods, Needs: begun, Every: resync},
		{Name: taskPolicy, Run: a.syncPolicy, Needs: begun},
		{Name: taskTrust, Run: a.enforcer.trust, Needs: []string{taskPolicy}},
		{Name: taskGuard, Run: a.syncGuard, Needs: []string{taskTopology, taskPolicy}, Every: resync},
		{Name: taskRoutes, Run: a.syncRoutes, Needs: []string{taskGuard}, Every: resync},
		{Name: taskNetwork, Run: a.syncNetwork, Needs: []string{taskGuard}, Every: resync, Paths: []string{a.ConfDir}},
		{Name: taskProxy, Run: a.checkProxy, Needs: []string{taskPolicy}},
		{Name: taskPlanStatus, Run: a.planStatus, Needs: []string{taskNetwork}},
		{Name: taskSendStatus, Run: func() error { return a.sendStatus(ctx) }, Needs: []string{taskPlanStatus}, Background: true},
	}
}

func (a *agent) awaitLists(ctx context.Context) error {
	select {
	case <-a.listed:
		debug.FreeOSMemory() // the lists were the most that the agent will hold
		return nil
	case <-ctx.Done():
	case <-time.After(patience):
	}
	return fmt.Errorf("waiting for the API server at %s to list the cluster", a.API.Host)
}

func (a *agent) syncModule() error {
	if err := link.ModprobeBridgeNetfilter(); err != nil {
		return fmt.Errorf("%w; install the kernel's modules, or pods on this node cannot reach each other through a Service or under a policy", err)
	}
	a.vethsChanged.Store(true)
	a.loop.Request(taskPolicy, taskNetwork)
	return nil
}

func (a *agent) syncPolicy() error {
	e := a.enforcer
	if a.vethsChanged.Swap(false) {
		e.current = false
		a.loop.Request(taskPlanStatus)
	}
	if a.policyTableChanged.Swap(false) {
		e.program = nil
	}
	if e.enforcing != (len(a.cluster.policies) > 0) {
		a.loop.Request(taskNetwork, taskProxy, taskPlanStatus)
	}
	if err := e.sync(); err != nil {
		return err
	}
	a.loop.RequestAfter(trustAfter, taskTrust)
	_ = e.podPolicies().Save() // only ls would miss it
	return nil
}

// ipvsLink is where kube-proxy keeps Services' addresses in its ipvs mode.
const ipvsLink = "kube-ipvs0"

// checkProxy fails if Services get round policy. IPVS sends packets on as the
// node's own, and policy lets those pass.
func (a *agent) checkProxy() error {
	if a.enforcer.enforcing && a.links.Exists(ipvsLink) {
		return fmt.Errorf("the link %s shows kube-proxy in ipvs mode, where Services get round NetworkPolicy; "+
			"run kube-proxy in iptables or nftables mode, and then delete the link", ipvsLink)
	}
	return nil
}

// syncTopology keeps the last topology while this node's own object is missing,
// so that its pods run on.
func (a *agent) syncTopology() error {
	a.cluster.topologyChanged = false
	t, err := a.cluster.topology()
	if err != nil {
		return err
	}
	a.topology = t
	a.mesh.Set(t)
	a.loop.Admit(a.mesh.Admitted())
	if a.enforcer.setGateways(t.Gateways()) {
		a.loop.Request(taskPolicy)
	}
	a.loop.Request(taskGuard, taskRoutes, taskNetwork)
	return nil
}

func (a *agent) syncGuard() error { return a.mesh.SyncGuard(a.tables.Conn) }

func (a *agent) syncRoutes() error {
	networkChanged, err := a.mesh.SyncRoutes(a.tables.Conn)
	a.loop.Admit(a.mesh.Admitted())
	if networkChanged {
		a.loop.Request(taskNetwork)
	}
	return err
}

func (a *agent) syncNetwork() error {
	network, err := a.mesh.Network()
	if err != nil {
		return err
	}
	e := newEntry(a.topology.Self.Subnets, network)
	e.SpoofCheck, e.NeedsAgent = a.NetworkPolicy, a.enforcer.enforcing
	file, err := e.conflist()
	if err != nil {
		return err
	}
	if err := a.restorePlugin(); err != nil {
		return err
	}
	if err := setUp(file); err != nil {
		return cmp.Or(refuseLeftoverLink(a.topology.Self.Subnets), err)
	}
	if err := filterBridge(a.links); err != nil {
		return err
	}
	return a.installConflist(e)
}
