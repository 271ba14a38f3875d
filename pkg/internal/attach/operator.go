package attach

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Detach removes the attachments of a container, alive or not, and returns
// them. id is as for Identify.
func (h *Host) Detach(id string) (removed []*store.Record, err error) {
	view, err := h.View()
	if err != nil {
		return nil, err
	}
	found, err := view.Identify(id)
	if len(found) == 0 && err == nil {
		err = fmt.Errorf("no attachment has the container ID %q; see `gangway ls`", id)
	}
	for _, a := range found {
		err = cmp.Or(err, h.inv.RefuseElsewhere(a.Record))
	}
	if err != nil {
		return nil, err
	}
	for _, a := range found {
		done, err := removeListed(h.inv, a.Record, config.RoleGangway, "")
		if err != nil {
			return removed, err
		}
		if !done {
			return removed, fmt.Errorf("%s was removed or attached again meanwhile, and is left as it is; see `gangway ls`", a.Record)
		}
		removed = append(removed, a.Record)
	}
	return removed, nil
}

// NoteLeases notes the leases that other programs have written in a network's
// folder, so that they can be freed after the next reboot.
func (h *Host) NoteLeases(network, dir string) error {
	return h.inv.Update(func(tx *inventory.Tx) error { return tx.Audit(dir, network) })
}

// Purge removes the rules, bridges and state that gangway made. It refuses
// while a container that gangway attached is alive.
func (h *Host) Purge() error {
	var dirs map[string]string
	err := h.inv.Read(func(tx *inventory.Tx) error {
		_, err := onlyOthers(tx)
		all, _ := tx.All() // onlyOthers has read them
		dirs = tx.Plan.LeaseDirs
		for _, r := range all {
			if r.LeaseDir != "" {
				dirs[r.LeaseDir] = r.Network.Name
			}
			err = cmp.Or(err, tx.RefuseElsewhere(r))
		}
		return err
	})
	if err != nil {
		return err
	}
	waiting, err := store.InDocker()
	if err == nil {
		_, err = reclaimAll(h.inv, waiting)
	}
	if err != nil {
		return err
	}
	if _, err := h.Reclaim("", false); err != nil {
		return err
	}
	err = h.inv.Update(func(tx *inventory.Tx) error {
		live, err := onlyOthers(tx)
		if err != nil {
			return err
		}
		// The containers in live, which are other plugins', keep the gateways that they use.
		tx.Plan.Undo.Gateways = slices.DeleteFunc(tx.Plan.Undo.Gateways, func(g store.Gateway) bool {
			return slices.ContainsFunc(live, func(r *store.Record) bool { return slices.ContainsFunc(kernel.Addrs(r.Addresses), g.Address.Contains) })
		})
		tx.Plan.Networks = nil
		_ = tx.AskForDiff() // a full /run is no reason to stay installed
		return nil
	})
	if err != nil {
		return err
	}
	if _, err := h.Repair(); err != nil {
		return err
	}
	return h.inv.Update(func(tx *inventory.Tx) error { return purgeState(tx, dirs) })
}

// onlyOthers returns the live records, and fails unless all are other plugins' leases.
func onlyOthers(tx *inventory.Tx) ([]*store.Record, error) {
	live, err := tx.Live()
	attached := slices.DeleteFunc(slices.Clone(live), func(r *store.Record) bool { return r.Adopted && !r.IsNetworked() })
	if len(attached) > 0 {
		return nil, fmt.Errorf("%d still attached, such as %s; stop them first, or see `gangway ls`", len(attached), attached[0])
	}
	return live, err
}

func purgeState(tx *inventory.Tx, leaseDirs map[string]string) error {
	if _, err := onlyOthers(tx); err != nil {
		return err
	}
	if len(tx.Plan.Networks) > 0 {
		return fmt.Errorf("network %s was set up again meanwhile; stop the runtime first", tx.Plan.Networks[0].Name)
	}
	for dir := range leaseDirs {
		leases, err := tx.Leases(dir)
		if err == nil {
			err = leases.RemoveIfEmpty()
		}
		if err != nil {
			return err
		}
	}
	return tx.Purge()
}
