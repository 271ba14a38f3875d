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
	if a.Network == nil {
		return requireExclusive(tx)
	}
	if err := a.writeNetwork(tx, asked); err != nil {
		return err
	}
	if err := a.writePart(tx, previous); err != nil {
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
	if err := tx.Save(r); err != nil {
		return err
	}
	return tx.Lease(r, asked.IPAM, a.LeasesSuffice)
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
	n := a.Network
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
func (a *addition) writePart(tx *inventory.Tx, previous *store.Record) error {
	tx.Pending = a.Record.Name
	state, facts, err := tx.State(a.Record)
	if err != nil {
		return err
	}
	part := model.RenderPart(state, facts, a.Record)
	a.described = part.Network
	if err := addToTables(tx, part, state.Policies); err != nil {
		return err
	}
	if tx.Stale() {
		if err := reconcile(tx).finish(part.Network.Name); err != nil {
			return err
		}
	}
	if len(part.Opened) > 0 {
		tx.AskForFirewalls()
	}
	// route_localnet must wait for its guard, which is in the tables.
	if err := ensureOrWarn(verifyLoopback(tx, part), nil); err != nil || state.Policies.Set == nil {
		return err
	}
	return a.endEarlierFlows(tx, previous)
}

// addToTables adds a part, or asks for the full diff that must.
func addToTables(tx *inventory.Tx, part model.Part, policies model.Policies) error {
	switch {
	case tx.Stale(), part.Record.Name == "":
		return nil
	case part.Network.Lost != 0: // which sets it has is not known
		return tx.AskForDiff()
	}
	err := tx.Tables.Add(part.Tables(policies))
	if !errors.Is(err, nat.ErrChanged) {
		return err
	}
	// After a flush the ADD may have been admitted wrongly, and starts over.
	if table, _ := tx.Ruleset.Table(nat.Inet); table.Handle != tx.Plan.Stamp.Table {
		return err
	}
	return tx.AskForDiff()
}

// endEarlierFlows keeps a container that comes under policy from inheriting flows. Even an
// address that nobody has had may have some, laid there so that what its first owner
// sends will pass for replies.
func (a *addition) endEarlierFlows(tx *inventory.Tx, previous *store.Record) error {
	addrs := kernel.Addrs(a.Record.Addresses)
	switch {
	case a.sandbox != nil && !a.Reused:
		return tx.Tables.ForgetFlowsTo(addrs)
	case a.sandbox == nil && previous != nil && previous.IsNetworked() && previous.Created.Equal(a.Record.Created): // an earlier plugin of the chain has ended them
		return nil
	default:
		return tx.Tables.ForgetAddresses(addrs)
	}
}

func (a *addition) makeVeth(tx *inventory.Tx, previous *store.Record) (err error) {
	r, settings := &a.Record.Attachment, a.request.Interface
	settings.Delegated = a.Record.Delegate != nil
	if a.pair != nil {
		return a.pair.Complete(r, a.described, settings)
	}
	if previous != nil { // which may have had limits
		if err := tx.Links.Delete(link.IFBName(r.Name)); err != nil {
			return err
		}
	}
	a.pair, err = tx.Links.Attach(r, a.described, a.sandbox, settings)
	return err
}
