package kube

import (
	"errors"
	"log/slog"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// enforcer keeps the kernel in step with a resolver.
type enforcer struct {
	resolver
	kernel *policy.Enforcer
	links  *link.Host
	flows  *nat.Tables
	// program is that of the last Sync, and nil while the kernel's tables are not known to be right.
	program *policy.Program
	// attachments is as last read. current says that no veth has come or gone since.
	attachments []attachment
	current     bool
	// foreign has the pods that another plugin attached.
	foreign []attachment
	// flowsEnded says that no deleted pod has a flow left that passes unjudged.
	// It starts false, as the last agent may have died before it ended them.
	flowsEnded bool
}

func newEnforcer(c *cluster, tables *nat.Tables, links *link.Host) *enforcer {
	return &enforcer{resolver: resolver{cluster: c}, kernel: policy.NewEnforcer(overlay.PolicyTable, tables.Conn), links: links, flows: tables}
}

func (e *enforcer) sync() error {
	if !e.current && len(e.cluster.policies) > 0 {
		// An ADD may have made the bridge anew, and its pod is about to be opened.
		if err := errors.Join(filterBridge(e.links), e.readAttachments()); err != nil {
			return err
		}
	}
	d := e.refresh(withForeign(e.attachments, e.foreign))
	err := e.write(d)
	// Flows that were allowed pass unjudged, so an address's next owner must not find any.
	// Under the old rules, a busy one would be allowed again at once.
	if err := e.flows.ForgetAddresses(d.released); err != nil {
		slog.Error("could not end the flows of pods that have gone", "err", err)
		e.flowsEnded = false
	}
	return err
}

// write writes only the workloads that have changed, if it can.
func (e *enforcer) write(d delta) error {
	if e.program != nil && !d.policies {
		if !e.enforcing || len(d.before)+len(d.after) == 0 {
			return nil
		}
		err := e.kernel.Update(e.program, d.before, d.after, d.released...)
		if err == nil {
			return nil
		}
		slog.Warn("could not change a few pods' rules, so writing all", "err", err)
	}
	e.program = nil
	rules, filtered := e.ruleset(), link.HasBridgeNetfilter()
	if !filtered {
		for _, a := range e.attachments {
			rules.Unfiltered = append(rules.Unfiltered, a.veth)
		}
	}
	if err := e.kernel.Sync(rules); err != nil {
		return err
	}
	if filtered { // Update knows nothing of Unfiltered
		e.program = policy.Compile(rules.Policies)
	}
	return nil
}

// trust does the walks of conntrack's table that sync puts off. It leaves tables
// that are not known to be right to the next sync.
func (e *enforcer) trust() error {
	if !e.enforcing {
		return nil
	}
	if !e.flowsEnded {
		if err := e.kernel.Rejudge(); err != nil {
			return err
		}
		e.flowsEnded = true
	}
	if e.program == nil {
		return nil
	}
	if err := e.kernel.Trust(); !errors.Is(err, nft.ErrChanged) {
		return err
	}
	return nil // the other program's commit leads to a sync
}

func (e *enforcer) podPolicies() daemon.PodPolicies {
	all := daemon.PodPolicies{}
	for _, w := range e.local {
		if e.enforcing && w.Bridge != "" {
			all[w.Veth] = w.Policies
		}
	}
	return all
}

// readAttachments takes no lock, as ADD writes a record before it makes the veth.
func (e *enforcer) readAttachments() error {
	links, err := e.links.Links()
	if err != nil {
		return err
	}
	var all []attachment
	for _, l := range links {
		name := l.Attrs().Name
		if !kernel.IsName(name) {
			continue
		}
		record, err := store.Load(name)
		if err == nil {
			all = append(all, attachmentOf(record))
			continue
		}
		// Losing a record must not cut a running pod off.
		if at := slices.IndexFunc(e.attachments, func(a attachment) bool { return a.veth == name }); at >= 0 {
			all = append(all, e.attachments[at])
		}
	}
	e.attachments, e.current = all, true
	return nil
}

func attachmentOf(r *store.Record) attachment {
	a := attachment{veth: r.Name, otherNetwork: r.Network.Bridge != bridgeName}
	if a.otherNetwork {
		return a
	}
	if r.Workload.Kind == "pod" {
		a.pod = key{Namespace: r.Workload.Namespace, Name: r.Workload.Name}
	}
	for _, held := range r.Addresses {
		a.addrs = append(a.addrs, held.Prefix.Addr())
	}
	return a
}

// filterBridge sends the traffic between this node's pods through netfilter, if the kernel can.
func filterBridge(links *link.Host) error {
	if !link.HasBridgeNetfilter() {
		return nil
	}
	faults, err := links.VerifyNetfilter(bridgeName, false)
	if err != nil {
		return err
	}
	_, err = drift.Mend(faults)
	return err
}
