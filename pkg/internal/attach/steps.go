package attach

import (
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/network"
	"github.com/gangway-cni/gangway/pkg/internal/attach/policies"
	"github.com/gangway-cni/gangway/pkg/internal/attach/ports"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// A step is one piece of an attachment. Every verb, doctor and the watcher walk
// these, under every name that the binary has. Any function may be nil.
//
// A function that is given a Tx runs under the host's lock. It starts no program
// and waits for nobody. Whatever does either is given the Host.
type step struct {
	name  string
	scope scope
	// parts are the jobs that need the step. Only a walk of the whole host takes
	// a step that has none.
	parts config.Parts
	// guards says that if the step fails, the later ones would open something
	// that it is there to close.
	guards bool

	// drifted is the cheap look that every ADD takes. True sets off a repair.
	drifted func(*inventory.Tx, *draft) (bool, error)
	// claim puts into the draft what the step would take, and returns what is in
	// the way. It changes nothing.
	claim func(*inventory.Tx, *draft) ([]inventory.Conflict, error)
	// apply runs once no claim has a conflict. A shared step that has none mends
	// what its verify finds, if the plan is dirty.
	apply func(*inventory.Tx, *draft) error
	// finish runs after every apply.
	finish func(*inventory.Host, *draft) error

	// verify compares the host with what gangway has promised. CHECK and doctor
	// report its faults, and repair mends them.
	verify func(*inventory.Tx, subject) ([]drift.Fault, error)
	// tidy is a repair's bookkeeping, after verify's mends.
	tidy func(*inventory.Tx) error
	// verifyOutside is a verify that runs after all the others. It is mended under
	// the firewalls' lock.
	verifyOutside func(*inventory.Host, *store.Plan, subject) ([]drift.Fault, error)

	// undo takes the step away, at DEL and after a failed ADD. It must bear a step
	// that was never applied.
	undo func(*inventory.Host, removal) error
	// forget comes after every undo, in the one transaction that removes the record.
	forget func(*inventory.Tx, removal) error
}

// scope says whom a step serves.
type scope int

const (
	ofAttachment scope = iota
	// The shared steps need no container, and stay when the last one goes.
	ofNetwork
	ofHost
)

// subject is what one call of a verify is about. A step of the host is given a
// record only by CHECK.
type subject struct {
	network *store.Network
	record  *store.Record
}

const (
	linkOrPorts     = config.PartLink | config.PartPorts
	firewallOrPorts = config.PartFirewall | config.PartPorts
)

// steps returns the steps in the order that they are applied. They are undone in
// the reverse order.
//
// The record comes first, so that it describes whatever a kill leaves. The veth comes
// after the rules, so that it carries no packet before they hold. On the way back the
// veth goes first: the kernel's slow work on it overlaps the rest, and an attachment
// that is killed halfway is a dead one, which others reclaim. The address goes only
// when nothing is left that leads to it. Forwarding is the last change to the host,
// being the one that a failed ADD could not safely take back.
func steps() []step {
	return []step{
		{name: "record", scope: ofAttachment, parts: config.AllParts, claim: claimRecord, apply: writeRecord, forget: dropRecord},
		{name: "the agent's rules", scope: ofAttachment, parts: config.PartLink, claim: claimAgent, finish: endInheritedFlows},
		{name: "lost records", scope: ofHost, verify: everywhere((*inventory.Tx).VerifyRecords)},
		{name: "network", scope: ofNetwork, parts: store.Networked, claim: claimNetwork, apply: planNetwork, forget: leaveNetwork},
		{name: "addresses", scope: ofAttachment, parts: config.PartAddress, claim: claimAddresses, apply: leaseAddresses,
			verify: each(address.Verify), undo: giveAddressesBack, forget: releaseLeases},
		{name: "lease folders", scope: ofHost, verify: everywhere(address.VerifyFolders), tidy: address.TidyFolders},
		{name: "policy files", scope: ofHost, verify: everywhere(policies.VerifyFiles)},
		{name: "unused networks", scope: ofHost, verify: everywhere(network.VerifyNeeded), tidy: network.DropExtras},
		{name: "stray links", scope: ofHost, verify: everywhere(network.VerifyStrayLinks)},
		{name: "network managers", scope: ofHost, verify: everywhere(network.VerifyManagers)},
		{name: "bridge", scope: ofNetwork, parts: config.PartLink, drifted: bridgeDrifted, apply: makeBridge, verify: verifyBridge, tidy: noteUnguarded},
		{name: "tables", scope: ofHost, parts: store.Networked, guards: true, drifted: rulesDrifted, verify: verifyTables},
		{name: "bridge netfilter", scope: ofNetwork, parts: config.PartLink, apply: ensureNetfilter, verify: verifyNetfilter},
		{name: "policy tables", scope: ofHost, parts: store.Networked, guards: true, verify: everywhere(policies.VerifyTables)},
		{name: "policy", scope: ofAttachment, parts: store.Networked, apply: applyPolicy, forget: leavePolicy},
		{name: "unowned elements", scope: ofHost, verify: everywhere(ports.VerifyOwners), tidy: ports.ForgetSharing},
		{name: "ports", scope: ofAttachment, parts: linkOrPorts, claim: claimPorts, apply: publishPorts, verify: each(ports.Verify), undo: withdrawPorts},
		{name: "flows", scope: ofHost, tidy: ports.ResumeFlows},
		{name: "veth", scope: ofAttachment, parts: config.PartLink, claim: claimInterface, apply: makeVeth, verify: verifyVeth, undo: deleteVeth},
		{name: "policy allows it", scope: ofAttachment, parts: config.AllParts, drifted: policyDrifted, claim: claimPolicy},
		{name: "policy covers all", scope: ofHost, verify: everywhere(policies.VerifyCoverage)},
		{name: "loopback by the bridge", scope: ofNetwork, parts: store.Networked, verify: verifyLoopback},
		{name: "loopback", scope: ofAttachment, parts: store.Networked, apply: openLoopback, verify: verifyOwnLoopback},
		{name: "reference rules", scope: ofHost, parts: linkOrPorts, claim: claimFromReference, verifyOutside: verifyReference},
		{name: "openings", scope: ofAttachment, parts: firewallOrPorts, apply: openAddresses, tidy: network.TidyOpenings, forget: closeAddresses},
		{name: "firewalls", scope: ofHost, parts: firewallOrPorts, guards: true, verifyOutside: verifyFirewalls},
		{name: "repair outside the lock", scope: ofHost, parts: config.AllParts, finish: finishRepair},
		{name: "forwarding", scope: ofNetwork, parts: store.Networked, finish: startForwarding, verifyOutside: verifyForwarding},
		{name: "first packet", scope: ofAttachment, parts: config.PartLink, finish: awaitVeth},
	}
}

// stepsOf returns the steps that some parts need.
func stepsOf(parts config.Parts) []step {
	return slices.DeleteFunc(steps(), func(s step) bool { return !parts.Has(s.parts) })
}

// in returns those of some steps that have one of the scopes.
func in(some []step, scopes ...scope) []step {
	return slices.DeleteFunc(some, func(s step) bool { return !slices.Contains(scopes, s.scope) })
}

func everywhere(verify func(*inventory.Tx) ([]drift.Fault, error)) func(*inventory.Tx, subject) ([]drift.Fault, error) {
	return func(tx *inventory.Tx, _ subject) ([]drift.Fault, error) { return verify(tx) }
}

func each(verify func(*inventory.Tx, *store.Record) ([]drift.Fault, error)) func(*inventory.Tx, subject) ([]drift.Fault, error) {
	return func(tx *inventory.Tx, s subject) ([]drift.Fault, error) { return verify(tx, s.record) }
}
