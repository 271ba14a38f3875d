package inventory

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// VariableSources returns the policy files that some Variables hold.
func VariableSources(variables map[string]store.PolicyVariable) (sources []files.Source) {
	for _, path := range slices.Sorted(maps.Keys(variables)) {
		items := variables[path].Items
		for _, item := range slices.Sorted(maps.Keys(items)) {
			sources = append(sources, files.Source{Path: files.VariablePrefix + path + ":" + item, Data: []byte(items[item])})
		}
	}
	return sources
}

// lostMember stands for the cluster's policies while nothing tells which they are.
// It is invalid, so those in force stay.
func lostMember(cause error) files.Source {
	return files.Source{Path: files.VariablePrefix + "gangway/policy", Err: fmt.Errorf(
		"this client has lost its copy of the cluster (%s), which the job gangway writes again", cause.Error())}
}

var errNoMember = errors.New(store.MemberPath + " is missing")

// Member returns the member as the policy files were last read with it, or nil.
func (h *Host) Member() *store.Member { return h.member }

// readMember reads the member, and returns its policy files.
func (h *Host) readMember(expected bool) []files.Source {
	var err error
	switch h.member, err = store.LoadMember(); {
	case err != nil:
		return []files.Source{lostMember(err)}
	case h.member != nil:
		return VariableSources(h.member.Policies)
	case expected:
		return []files.Source{lostMember(errNoMember)}
	default:
		return nil
	}
}

// cluster reads the other clients only for a whole state. Policies has read the member.
func (tx *Tx) cluster(whole bool) (c model.Cluster, err error) {
	if c.Member = tx.member; c.Member != nil && whole {
		c.Clients, err = store.LoadClients()
	}
	return c, err
}

// StateOfAll is WholeState with the allocations of a cluster's other clients.
func (tx *Tx) StateOfAll() (model.State, model.Facts, error) {
	s, f, err := tx.WholeState()
	if err == nil {
		s.Cluster.Allocations, err = LoadAllocations(s.Cluster.Clients)
	}
	return s, f, err
}

// LoadAllocations reads those of some clients, by key.
func LoadAllocations(clients []store.Client) (all map[string][]store.Allocation, err error) {
	all = map[string][]store.Allocation{}
	for _, c := range clients {
		if all[c.Key()], err = store.LoadAllocations(c.Key()); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// Copied reports whether a claim was made by another machine than this one.
func (h *Host) Copied(c store.Claim) (bool, error) {
	if c.Origin == h.Links.Origin {
		return false, nil
	}
	same, err := h.Links.HasEither(c.MAC, c.Addrs)
	return !same, err
}

// readCluster reads what bears on an ADD to the cluster's bridge.
func (tx *Tx) readCluster(near *model.Vicinity) error {
	if _, err := tx.Policies(); err != nil || tx.member == nil {
		return err
	}
	freed, err := store.LoadFreed()
	if err != nil {
		return err
	}
	near.Freed = model.StillFreed(freed, time.Now())
	near.Copied, err = tx.Copied(tx.member.Claim)
	return err
}

// noteFreed keeps the addresses of a record that goes from other workloads.
func noteFreed(r *store.Record) {
	if r.Network.Bridge != model.ClusterBridge {
		return
	}
	freed, err := store.LoadFreed()
	if err == nil {
		err = store.SaveFreed(model.Free(freed, r, time.Now().UTC()))
	}
	if err != nil {
		journal.Failure("note the freed addresses of %s: %v", r, err) // a DEL goes on with a full disk
	}
}
