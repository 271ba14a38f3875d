package network

import (
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Open has the host's firewalls opened for r, where they go by address. It
// reports whether that leaves them something to do.
func Open(tx *inventory.Tx, n *store.Network, r *store.Record) (bool, error) {
	changed := n.ByAddress != n.AmongOthers()
	if changed {
		live, err := tx.Live()
		if err != nil {
			return false, err
		}
		n.SetOpenings(live)
	}
	if !n.Open(r) && !changed {
		return false, nil
	}
	tx.MarkFirewallsDue()
	return true, nil
}

// Close takes back Open, if r needs none of it without some parts.
func Close(tx *inventory.Tx, r *store.Record, parts config.Parts) {
	rest := *r
	rest.Parts &^= parts
	if n := tx.Plan.Find(r.Network); n != nil && n.Open(&rest) {
		tx.MarkFirewallsDue()
	}
}

// TidyOpenings leaves the firewalls open for the live attachments, and no others.
func TidyOpenings(tx *inventory.Tx) error {
	live, err := tx.Live()
	if err != nil || len(tx.Unreadable()) > 0 {
		return err
	}
	for _, n := range tx.Plan.Networks {
		n.SetOpenings(live)
	}
	return nil
}
