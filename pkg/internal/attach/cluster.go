package attach

import (
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// joinCluster moves a call for Nomad's own bridge network to the cluster's, if it belongs there.
func (a *addition) joinCluster() error {
	if a.request.Network.Name != model.NomadNetwork || a.request.Role == config.RoleGangway {
		return nil
	}
	var prev []kernel.Address
	if a.request.Prev != nil {
		prev = ipam.InResult(a.request.Prev, a.call.Key.IfName)
	}
	member := a.host.Member()
	if !model.Joins(member, a.request, prev, a.resumed) {
		return nil
	}
	cluster, err := config.Parse(config.RoleGangway, member.Entry, "")
	if err != nil {
		return fmt.Errorf("read the cluster's network from %s: %w", store.MemberPath, err)
	}
	a.request = model.Join(a.request, cluster)
	return nil
}

// readInputs reads the policy files and the cluster's member, before the host's lock.
// On a cluster's client, it also loads the module that those policies need.
func readInputs(h *inventory.Host) {
	if hasPolicies := h.ReadAhead(); !hasPolicies || h.Member() == nil {
		return
	}
	if err := link.LoadBridgeNetfilter(); err != nil {
		journal.Failure("%v", err) // the diff keeps closed what needs it
	}
}

// SetPeers takes the other clients of a cluster into force, with the allocations of
// those that may have changed, by key. It costs a full diff only if the clients differ.
func (h *Host) SetPeers(clients []store.Client, changed map[string][]store.Allocation) error {
	var before, after []model.Remote
	var member *store.Member
	err := update(h.inv, func(tx *inventory.Tx) error {
		state, _, err := tx.State()
		if err != nil {
			return err
		}
		member = state.Cluster.Member
		old, now := model.Cluster{Member: member}, model.Cluster{Member: member, Clients: clients, Allocations: changed}
		if old.Clients, err = store.LoadClients(); err != nil {
			return err
		}
		replaced := slices.DeleteFunc(slices.Clone(old.Clients), func(c store.Client) bool {
			_, named := changed[c.Key()]
			return !named && slices.ContainsFunc(clients, func(stays store.Client) bool { return stays.Subnets[0] == c.Subnets[0] })
		})
		if old.Allocations, err = inventory.LoadAllocations(replaced); err != nil {
			return err
		}
		before, after = old.Remotes(), now.Remotes()
		return replacePeers(tx, old, now, func() error {
			d, err := tx.Tables.DiffPart(model.RemotePart(state, before), model.RemotePart(state, after))
			if err != nil {
				return err
			}
			return d.Mend()
		})
	})
	if err != nil || member == nil {
		return err
	}
	gone, ports := model.Outdated(before, after)
	return h.inv.Tables.ForgetRemote(gone, ports, member.Subnets)
}

// Rejudge has each open connection meet the policies again, if there are any.
func (h *Host) Rejudge() error {
	if exists, err := h.inv.Enforcer().Exists(h.inv.Ruleset); !exists {
		return err
	}
	return h.inv.Enforcer().Rejudge()
}

// replacePeers stores now in place of old. It leaves a full diff due unless applyPart can do its work.
func replacePeers(tx *inventory.Tx, old, now model.Cluster, applyPart func() error) error {
	stamp := tx.Plan.Stamp
	if err := tx.AskForDiff(); err != nil {
		return err
	}
	for key, allocations := range now.Allocations {
		if store.Digest(allocations) == store.Digest(old.Allocations[key]) {
			continue
		}
		if err := store.SaveAllocations(key, allocations); err != nil {
			return err
		}
	}
	if store.Digest(old.Clients) != store.Digest(now.Clients) {
		return store.SaveClients(now.Clients)
	}
	if !stamp.Stale && applyPart() == nil {
		tx.Plan.Stamp.Stale, tx.Plan.Stamp.Inputs = false, stamp.Inputs
	}
	return nil
}

// Cluster returns a Nomad cluster as last heard. Its Member is nil on a host that is in none.
func (h *Host) Cluster() (c model.Cluster, err error) {
	if c.Member, err = store.LoadMember(); c.Member == nil {
		return c, err
	}
	if c.Clients, err = store.LoadClients(); err != nil {
		return c, err
	}
	c.Allocations, err = inventory.LoadAllocations(c.Clients)
	return c, err
}

// Copied reports whether a claim was made by another machine than this one.
func (h *Host) Copied(c store.Claim) (bool, error) { return h.inv.Copied(c) }
