package inventory

import (
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// State returns the state with only the given records, and its facts. While the
// stamp is stale, only a whole state can be trusted, and it returns that.
func (tx *Tx) State(records ...*store.Record) (model.State, model.Facts, error) {
	if tx.Stale() {
		return tx.WholeState()
	}
	return tx.read(model.State{Records: records})
}

// WholeState returns the state with every record, and its facts.
func (tx *Tx) WholeState() (model.State, model.Facts, error) {
	all, err := tx.All()
	if err != nil {
		return model.State{}, model.Facts{}, err
	}
	return tx.read(model.State{Records: all, Whole: true, Newer: tx.Newer()})
}

// StateOfRules is State with as many more records as Render needs for the networks' rules.
func (tx *Tx) StateOfRules(records ...*store.Record) (model.State, model.Facts, error) {
	s, f, err := tx.State(records...)
	if err == nil && !s.Whole && model.NeedsRecords(s, f) {
		return tx.WholeState()
	}
	return s, f, err
}

func (tx *Tx) read(s model.State) (_ model.State, f model.Facts, err error) {
	s.Networks, s.Undo = tx.Plan.Networks, tx.Plan.Undo
	if s.Policies, err = tx.Policies(); err != nil {
		return s, f, err
	}
	if s.Cluster, err = tx.cluster(s.Whole); err != nil {
		return s, f, err
	}
	f = model.Facts{Links: tx.links, Presence: make(map[string]model.Presence, len(s.Records)), Ruled: map[string]bool{}}
	if f.Transit4, err = link.ReadTransit(false, s.Whole); err != nil {
		return s, f, err
	}
	if f.Transit6, err = link.ReadTransit(true, s.Whole); err != nil {
		return s, f, err
	}
	for _, n := range s.Networks {
		if err := tx.readLinks(n.Network, s.Policies); err != nil {
			return s, f, err
		}
		if n.Lost == 0 {
			continue
		}
		if f.Ruled[n.Name], err = tx.Tables.HasRules(n.Name); err != nil {
			return s, f, err
		}
	}
	for _, r := range s.Records {
		if f.Presence[r.Name], err = tx.presence(r, s.Policies); err != nil {
			return s, f, err
		}
	}
	return s, f, nil
}

// readLinks reads n's bridge and its link on a VLAN, unless the transaction has.
func (tx *Tx) readLinks(n config.Network, policies model.Policies) error {
	for _, name := range []string{n.Bridge, n.HostLink()} {
		if _, known := tx.links[name]; known || name == "" {
			continue
		}
		found, err := tx.readLink(name)
		if err != nil {
			return err
		}
		if policies.Active() && name == n.Bridge {
			faults, err := tx.Links.VerifyNetfilter(name, found.Uplink != "")
			if err != nil {
				return err
			}
			if len(faults) > 0 && faults[0].Mend == nil {
				found.Unfiltered = faults[0].Text
			}
		}
		tx.links[name] = found
	}
	return nil
}

func (tx *Tx) readLink(name string) (model.Link, error) {
	found := model.Link{Unguarded: link.Unguarded(name)}
	l, err := tx.Links.Link(name)
	if l == nil {
		return found, err
	}
	if found.Type, found.Made = l.Type(), link.Made(l); found.Made {
		return found, nil
	}
	addresses, err := tx.Links.Addresses(l.Attrs().Index)
	for _, a := range addresses {
		found.Addresses = append(found.Addresses, a.Prefix)
		if !a.Secondary() {
			found.Primary = append(found.Primary, a.Prefix)
		}
	}
	if err != nil || found.Type != "bridge" {
		return found, err
	}
	uplink, err := tx.Links.Uplink(l)
	if uplink != nil {
		found.Uplink = uplink.Attrs().Name
	}
	return found, err
}

// ForgetLinks has the links read again, after one was made.
func (tx *Tx) ForgetLinks() { tx.links = map[string]model.Link{} }

func (tx *Tx) presence(r *store.Record, policies model.Policies) (p model.Presence, err error) {
	p = model.Presence{Life: tx.Life(r), Busy: store.Busy(r.Name), Mounted: link.Mounted(r.Sandbox), InUseElsewhere: tx.RefuseElsewhere(r) != nil}
	if addr, ipv4 := r.Addr(false); ipv4 && r.Network.Bridge == "" && len(r.Ports) > 0 {
		if by := tx.Links.LinkTo(addr.Prefix.Addr()); by != nil {
			p.Link = by.Attrs().Name
		}
	}
	// The rules of a dead one are no fault, though a repair need not wait for its DEL.
	if p.Life == model.Dead && policies.Set != nil && (p.Busy || !tx.Mending) {
		p.Enforced, err = tx.Enforcer().Has(policies.Workload(r))
	}
	return p, err
}
