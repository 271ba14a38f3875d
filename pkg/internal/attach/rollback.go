package attach

import (
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// rollBack takes back what a failed ADD did. It puts the earlier record and network back, and diffs.
func (a *addition) rollBack() {
	done := a.progress
	a.progress = progress{plan: done.plan}
	var err error
	switch r := done.Record; {
	case r == nil:
		if done.plan != nil && done.plan.Stamp.FirewallsDue != 0 { // a diff on the way has left its other half
			diffOutside(a.host, "", firewall.Quick).log()
		}
	case r.Name == "":
		err = update(a.host, done.putNetworkBack)
	default:
		err = remove(a.host, r, a.request.Network.Parts, giveBackOrLog, func(tx *inventory.Tx) error {
			return errors.Join(done.putNetworkBack(tx), done.putRecordBack(tx))
		})
	}
	if err != nil {
		journal.Failure("undo the failed ADD of %s: %v", done.Record, err)
	}
}

func (p progress) putRecordBack(tx *inventory.Tx) error {
	r := p.Record
	if err := tx.Release(r.LeaseDir, r.Key, addressesOnlyIn(r, p.earlier)); err != nil {
		return err
	}
	if p.earlier == nil {
		return tx.Drop(r, config.AllParts)
	}
	if len(addressesOnlyIn(p.earlier, r)) > 0 { // an audit gives it their leases back
		tx.DistrustLeases(p.earlier.LeaseDir)
	}
	if len(p.earlier.Ports) > 0 && tx.Life(p.earlier) == model.Alive {
		_ = tx.AskForDiff() // a full /run may be why the ADD failed
	}
	return tx.Save(p.earlier)
}

// putNetworkBack leaves the settings that a later ADD has asked for too, or has replaced.
func (p progress) putNetworkBack(tx *inventory.Tx) error {
	if !p.changedNetwork {
		return nil
	}
	_ = tx.AskForDiff() // a full /run may be why the ADD failed
	live, err := tx.Live()
	n := store.Find(tx.Plan.Networks, p.Record.Network)
	later := slices.ContainsFunc(live, func(r *store.Record) bool {
		return r.IsNetworked() && r.On(p.Record.Network) && r.Created.After(p.Record.Created)
	})
	switch {
	case n == nil || later:
	case p.earlierNetwork == nil:
		n.Retired = true
	default:
		*n = *p.earlierNetwork
		n.Unused = nil
	}
	return err
}
