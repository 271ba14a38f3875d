package compat

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat/reference"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Addition is the part of an ADD that concerns the reference plugins.
type Addition struct {
	// Name is that of the record to write.
	Name string

	host    *inventory.Host
	request *config.Request
	// rules are the reference's port rules, if the ADD has ports.
	rules []reference.Group
}

// Add reads what an ADD must know of the reference's rules. That can take another
// program, so it comes before the host's lock. name is from Lock.
func Add(h *inventory.Host, call inventory.Call, name string, request *config.Request) *Addition {
	a := &Addition{Name: name, host: h, request: request}
	if dir := request.IPAM.LeaseDir; call.Role == config.RoleHostLocal {
		// The key's own record can be replaced only if its attachment has ended.
		switch r, err := store.Load(name); {
		case err != nil:
		case isExtra(call, r, dir) && (r.Delegate != nil || h.Life(r) == model.Alive):
			a.Name = store.ExtraName(call.Key, dir)
		case h.Life(r) == model.Alive:
			a.Name = nameForRanges(r, request.IPAM.Ranges)
		}
	}
	a.readPortRules()
	return a
}

func (a *Addition) readPortRules() {
	if len(a.request.Ports) > 0 {
		a.rules = findRules(a.host, config.PartPorts)
	}
}

// Follow returns the record to ask for. That is draft, which the call alone tells, but
// for firewall and portmap: they make no link, and come after a plugin that did.
func (a *Addition) Follow(tx *inventory.Tx, draft *store.Record) (*store.Record, error) {
	if draft.Parts.Has(config.PartAddress) {
		return draft, nil
	}
	r := draft
	live, err := tx.Find(draft.Name)
	switch {
	case err != nil:
		return nil, err
	case live == nil || tx.Life(live) != model.Alive:
	case a.hasOnlyExtraLeases(live):
		if err := moveAside(tx, live); err != nil {
			return nil, err
		}
	default: // each plugin of the chain adds its part to the same record
		r = new(*live)
		r.Parts, r.Network = r.Parts|draft.Parts, live.Network.Merge(draft.Network)
		if draft.Parts.Has(config.PartPorts) {
			r.Ports = draft.Ports
		}
	}
	if r.OwnsLink() {
		return r, a.followLaterPlugins(r)
	}
	r.Addresses = ipam.InResult(a.request.Prev, r.IfName)
	if r.Network.Parts.Has(config.PartFirewall) {
		r.Addresses = ipam.AllInResult(a.request.Prev, r.IfName)
	}
	if len(r.Addresses) > 0 {
		if by := a.host.Links.LinkTo(r.Addresses[0].Prefix.Addr()); by != nil && by.Type() == "bridge" {
			r.Network.Bridge = by.Attrs().Name
		}
	}
	return r, nil
}

// hasOnlyExtraLeases reports whether r has only leases, which the chain's result shows
// not to be the interface's. A host-local that comes first cannot tell.
func (a *Addition) hasOnlyExtraLeases(r *store.Record) bool {
	if r.Parts != config.PartAddress || r.LeaseDir == "" {
		return false
	}
	result := kernel.Attachment{Addresses: ipam.InResult(a.request.Prev, r.IfName)}
	return slices.ContainsFunc(r.Addresses, func(addr kernel.Address) bool { return !result.Holds(addr.Prefix.Addr()) })
}

// moveAside gives a record of leases its extra name. A kill halfway leaves leases
// with no record, which DEL finds.
func moveAside(tx *inventory.Tx, r *store.Record) error {
	extra := *r
	extra.Name = store.ExtraName(r.Key, r.LeaseDir)
	if err := tx.Drop(r, config.AllParts); err != nil {
		return err
	}
	return tx.Save(&extra)
}

// Conflicts returns a conflict for each container of the reference's whose rules would
// take the traffic of one of the admitted ports, or lead into a network.
func (a *Addition) Conflicts(tx *inventory.Tx, admitted model.Admission) ([]inventory.Conflict, error) {
	found, err := judge(tx.Host, a.rules, admitted.Networks, []*store.Record{admitted.Record})
	if err != nil {
		return nil, err
	}
	var conflicts []inventory.Conflict
	if dead := found.dead(); len(dead) > 0 {
		conflicts = append(conflicts, inventory.Conflict{
			Conflict: model.Conflict{Action: model.Evict, Refusal: errors.New(dead[0].text() + "; run `gangway repair`")},
			Clear: func() error {
				drift.Log(dead.faults(nil))
				return a.remove(dead)
			},
		})
	}
	for _, f := range found {
		if f.life == model.Dead {
			continue
		}
		// gangway knows no path to its namespace, which may be on its way out.
		c := inventory.Conflict{Conflict: model.Conflict{Action: model.Wait, Refusal: refusal(tx, f)}}
		if f.veth != nil {
			c.Holder, c.Veth, c.Clear = holderOf(f.Group), f.veth, func() error { return a.remove(findings{f}) }
		}
		conflicts = append(conflicts, c)
	}
	return conflicts, nil
}

func (a *Addition) remove(found findings) error {
	defer a.readPortRules()
	return removeRules(a.host, config.PartPorts, func(all []reference.Group, _ []link.Peer) []reference.Group { return found.pick(all) })
}

func refusal(tx *inventory.Tx, f finding) error {
	text := fmt.Sprintf("host port %s is published by %s; pick another port", f.port, describeHolder(f.Group))
	all, _ := tx.All() // only the advice depends on it
	if slices.ContainsFunc(all, func(r *store.Record) bool { return r.Adopted && r.ContainerID == f.ContainerID }) {
		text += fmt.Sprintf(", or run `gangway detach %s` if it has ended", holderOf(f.Group).ShortID())
	}
	return errors.New(text)
}
