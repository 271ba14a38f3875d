package kube

import (
	"errors"
	"fmt"
)

// tasks is a set of things for the agent to do.
type tasks uint32

const (
	taskTopology tasks = 1 << iota
	taskModule
	taskPolicy
	taskGuard
	taskRoutes
	taskNetwork
	taskProxy
	// These two say what taskPolicy may not take on trust.
	rereadVeths
	rereadPolicy

	allTasks = rereadPolicy<<1 - 1
)

// A task brings one part of the node to what the cluster needs.
type task struct {
	id   tasks
	name string
	run  func(*agent) error
	// needs are the tasks that must have succeeded once before this one may run.
	needs tasks
}

// The order never opens a way before its rules stand: the conflist, which lets
// the runtime start pods, comes last.
var taskTable = []task{
	{taskModule, "module", (*agent).syncModule, 0},
	{taskPolicy, "policy", (*agent).syncPolicy, 0},
	{taskTopology, "nodes", (*agent).syncTopology, 0},
	{taskGuard, "guard", (*agent).syncGuard, taskTopology | taskPolicy},
	{taskRoutes, "routes", (*agent).syncRoutes, taskGuard},
	{taskNetwork, "network", (*agent).syncNetwork, taskGuard},
	{taskProxy, "proxy", (*agent).checkProxy, 0},
}

// work runs the tasks that are due, and returns those that failed.
func (a *agent) work() (failed tasks) {
	c := a.cluster
	if c.topologyChanged {
		a.due |= taskTopology
	}
	if c.policiesChanged || c.namespacesChanged || len(c.changedPods) > 0 {
		a.due |= taskPolicy
	}
	for _, t := range taskTable {
		if a.due&t.id == 0 || a.succeeded&t.needs != t.needs {
			continue
		}
		a.due &^= t.id
		if a.status.run(t.name, func() error { return t.run(a) }) {
			a.succeeded |= t.id
		} else {
			failed |= t.id
		}
	}
	a.status.update(func(f *figures) { f.nodes, f.pods, f.policies = len(c.nodes), len(c.pods), len(c.policies) })
	a.status.wait("")
	return failed
}

func (a *agent) syncModule() error {
	err := loadBridgeNetfilter()
	if err == nil {
		a.due |= taskPolicy | rereadVeths | taskNetwork
	}
	return err
}

func (a *agent) syncPolicy() error {
	e := a.enforcer
	if a.due&rereadVeths != 0 {
		e.current = false
	}
	if a.due&rereadPolicy != 0 {
		e.program = nil
	}
	a.due &^= rereadVeths | rereadPolicy
	if e.enforcing != (len(a.cluster.policies) > 0) {
		a.due |= taskNetwork | taskProxy
	}
	return e.sync()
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
	a.due |= taskGuard | taskRoutes | taskNetwork
	return nil
}

func (a *agent) syncGuard() error { return a.mesh.SyncGuard(a.tables.Conn) }

func (a *agent) syncRoutes() error {
	networkChanged, err := a.mesh.SyncRoutes(a.tables.Conn)
	if networkChanged {
		a.due |= taskNetwork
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
		return err
	}
	if err := filterBridge(a.links); err != nil {
		return err
	}
	return errors.Join(installConflist(file, a.ConfDir), refuseOtherConflist(a.ConfDir))
}
