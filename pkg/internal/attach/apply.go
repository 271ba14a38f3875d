package attach

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// apply gives the host what was admitted. previous is the key's record, or nil.
//
// The record comes first, so that it describes whatever a kill leaves. The veth comes
// after the rules, so that it carries no packet before they hold.
func (a *addition) apply(tx *inventory.Tx, asked model.Request, admitted model.Admission, previous *store.Record) error {
	if asked.Reserved {
		previous = nil
	}
	if a.Record == nil {
		a.earlier, a.earlierNetwork = cmp.Or(a.resumed, previous), store.Find(tx.Plan.Networks, asked.Record.Network)
	}
	a.Admission, a.changedNetwork = admitted, a.changedNetwork || admitted.Changed
	r := a.Record

	if r.Name != "" {
		if err := a.writeRecord(tx, asked, previous); err != nil {
			return err
		}
	}
	if !asked.Network.Parts.Has(store.Networked) {
		return requireExclusive(tx)
	}
	if err := a.writeNetwork(tx, asked); err != nil {
		return err
	}
	if err := a.writePart(tx, asked, previous); err != nil {
		return err
	}
	if a.sandbox != nil {
		if err := a.makeVeth(tx, previous); err != nil {
			return err
		}
	}
	return requireExclusive(tx)
}

// requireExclusive fails if someone has deleted the host's lock, and so let others in.
func requireExclusive(tx *inventory.Tx) error {
	if !tx.Exclusive() {
		return store.ErrChanged
	}
	return nil
}

// writeRecord replaces the previous record, after what only that one describes, and writes the leases.
func (a *addition) writeRecord(tx *inventory.Tx, asked model.Request, previous *store.Record) error {
	r, takesAddresses := a.Record, asked.Network.Parts.Has(config.PartAddress)
	if previous != nil {
		stale := config.AllParts
		if !takesAddresses && tx.Life(previous) == model.Alive {
			stale = asked.Network.Parts & config.PartPorts // the record lives on, with another part
		}
		withdrawn, err := withdraw(tx, previous, stale)
		if err == nil {
			err = tx.Tables.Forget(withdrawn)
		}
		if err == nil && takesAddresses {
			err = tx.Release(previous.LeaseDir, previous.Key, addressesOnlyIn(previous, r))
		}
		if err != nil {
			return err
		}
	}
	if !asked.AwaitsGrant() {
		tx.Plan.Adds++
	}
	if err := tx.Save(r); err != nil || !takesAddresses {
		return err
	}
	return tx.Lease(r, asked.IPAM.Ranges, a.LeasesSuffice)
}

// addressesOnlyIn returns those of r that other, which may be nil, lacks.
func addressesOnlyIn(r, other *store.Record) []kernel.Address {
	return slices.DeleteFunc(slices.Clone(r.Addresses), func(a kernel.Address) bool { return other != nil && other.Holds(a.Prefix.Addr()) })
}

// writeNetwork writes a network that is new or changed down, and then makes its bridge.
func (a *addition) writeNetwork(tx *inventory.Tx, asked model.Request) error {
	tx.Plan.Networks = a.Networks
	if !a.Changed {
		return nil
	}
	n := store.Find(a.Networks, a.Record.Network)
	for _, gateway := range a.Gateways {
		tx.Plan.Undo.NoteGateway(n.Network, gateway)
	}
	if asked.AwaitsGrant() || a.Record.Name == "" { // its ranges may now cover addresses that came from elsewhere
		tx.DistrustLeases(n.LeaseDir)
	}
	if err := tx.AskForDiff(); err != nil || !asked.MakesLink() {
		return err
	}
	defer tx.ForgetLinks()
	return makeBridge(tx, n)
}

// writePart puts the attachment's own part in place. If that is not enough, as when
// its network has changed or its ports are in other hands, a full diff does it.
func (a *addition) writePart(tx *inventory.Tx, asked model.Request, previous *store.Record) error {
	r := a.Record
	tx.Pending = r.Name
	state, facts, err := tx.State(r)
	if err != nil {
		return err
	}
	part := model.RenderPart(state, facts, r)
	if a.network = part.Network; part.Network.Lost != 0 && len(part.Ports) > 0 {
		err = nat.ErrChanged // which of its sets there are is not known
	} else if !tx.Stale() && r.Name != "" {
		err = tx.Tables.Add(part.Tables(state.Policies))
	}
	if errors.Is(err, nat.ErrChanged) {
		err = askForDiff(tx)
	}
	if err == nil && tx.Stale() {
		err = reconcile(tx).finish(r.Network.Name)
	}
	if err != nil || r.Name == "" {
		return err
	}

	if len(part.Opened) > 0 {
		tx.AskForFirewalls()
	}
	// route_localnet must wait for its guard, which is in the tables.
	if err := ensureOrWarn(verifyLoopback(tx, part), nil); err != nil {
		return err
	}
	joins := asked.MakesLink() || previous == nil || !previous.IsNetworked() || tx.Host.Life(previous) != model.Alive
	if state.Policies.Set == nil || !joins {
		return nil
	}
	// Policy judges only new flows. Even an address that nobody has had may have some, laid
	// there so that what its first owner sends will pass for replies.
	if a.Reused || !asked.MakesLink() {
		return tx.Tables.ForgetAddresses(kernel.Addrs(r.Addresses))
	}
	return tx.Tables.ForgetFlowsTo(kernel.Addrs(r.Addresses))
}

// askForDiff follows a part that did not fit the tables. Either other elements are in
// its way, or someone has just flushed them, and then the ADD may have been admitted wrongly.
func askForDiff(tx *inventory.Tx) error {
	if tx.Disturbed() {
		if handle, err := tx.NewTable(); handle != 0 || err != nil || !tablesExist(tx) {
			return cmp.Or(err, nat.ErrChanged)
		}
	}
	return tx.AskForDiff()
}

func tablesExist(tx *inventory.Tx) bool {
	table, _ := tx.Ruleset.Table(nat.Inet)
	return table.Exists
}

func (a *addition) makeVeth(tx *inventory.Tx, previous *store.Record) (err error) {
	r, settings := &a.Record.Attachment, a.request.Interface
	settings.Delegated = a.Record.Delegate != nil
	if a.pair != nil {
		return a.pair.Complete(r, a.network, settings)
	}
	if previous != nil { // which may have had limits
		if err := tx.Links.Delete(link.IFBName(r.Name)); err != nil {
			return err
		}
	}
	a.pair, err = tx.Links.Attach(r, a.network, a.sandbox, settings)
	return err
}
