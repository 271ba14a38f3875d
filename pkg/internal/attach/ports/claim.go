// Package ports decides which attachment may have which host port, and keeps each
// attachment's elements in gangway's tables.
package ports

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Claimed is what a claim learned of the ports' slots.
type Claimed struct {
	// vacant says that they were all empty, so that Publish need not look again.
	vacant bool
}

// Claim returns a conflict for each other container that has one of r's ports.
// It fails for a port that a host process listens on.
func Claim(tx *inventory.Tx, request *config.Request, r *store.Record) (Claimed, []inventory.Conflict, error) {
	if len(request.Ports) == 0 {
		return Claimed{vacant: true}, nil, nil
	}
	if request.Role == config.RoleGangway {
		if err := requireFamilies(r); err != nil {
			return Claimed{}, nil, err
		}
	}
	want := nat.PortElements(r)
	taken, err := tx.Tables.Conflicts(want)
	if err != nil {
		return Claimed{}, nil, err
	}
	var conflicts []inventory.Conflict
	lowest := lowestByOwner(taken)
	delete(lowest, r.Name) // those of its previous record are replaced
	for _, owner := range slices.Sorted(maps.Keys(lowest)) {
		holder, err := tx.Search(owner)
		if err != nil {
			return Claimed{}, conflicts, err
		}
		what := fmt.Sprintf("host port %s is published by", lowest[owner].Port())
		switch {
		case holder == nil || holder.ContainerID == "" && tx.Life(holder) != inventory.Alive:
			conflicts = append(conflicts, inventory.Conflict{
				Standing: inventory.Ended, Refusal: fmt.Errorf("%s an element that keeps coming back; run `gangway doctor`", what),
				Evict: func() error {
					return tx.Update(func(tx *inventory.Tx) error { return drift.Ensure(VerifyOwners(tx)) })
				},
			})
		case holder.ContainerID != r.ContainerID || tx.Life(holder) != inventory.Alive:
			conflicts = append(conflicts, tx.HeldBy(holder, what, "pick another port"))
		}
	}
	if !request.TakeOverHostPorts {
		err = refuseListeners(r, want)
	}
	return Claimed{vacant: len(taken) == 0}, conflicts, err
}

// lowestByOwner returns one port of each owner, to name in a refusal.
func lowestByOwner(elements map[nat.Slot]nat.Element) map[string]nat.Binding {
	lowest := map[string]nat.Binding{}
	for _, e := range elements {
		b, _ := e.Binding()
		if first, ok := lowest[e.Owner]; !ok || cmp.Or(b.Host.Compare(first.Host), cmp.Compare(b.Protocol, first.Protocol)) < 0 {
			lowest[e.Owner] = b
		}
	}
	return lowest
}

// requireFamilies refuses a port that could lead nowhere.
func requireFamilies(r *store.Record) error {
	for _, run := range r.Ports {
		if len(r.Addresses) == 0 {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"portMappings: network %s gives no address to publish port %d to; add an ipam range, or remove the capability", r.Network.Name, run.HostPort)
		}
		if _, ok := r.Addr(run.HostIP.Is6()); !ok && run.HostIP.IsValid() && !run.HostIP.IsUnspecified() {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"portMappings: hostIP %q: network %s has no range of that family; add one, or publish on another address", run.HostIP, r.Network.Name)
		}
	}
	return nil
}
