package inventory

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// adopt keeps a record for each holder of leases that gangway has no record of
// writing. Nothing shows whether such a holder lives, so its record counts as
// alive for the rest of this boot, and as dead in any later one.
func (tx *Tx) adopt(dir, network string, leases map[netip.Addr]store.Lease) error {
	held := map[kernel.Key][]kernel.Address{}
	for _, addr := range slices.SortedFunc(maps.Keys(leases), netip.Addr.Compare) {
		if lease := leases[addr]; !lease.Torn() {
			held[lease.Key()] = append(held[lease.Key()], kernel.LoneAddress(addr))
		}
	}
	all, err := tx.All()
	if err != nil {
		return err
	}
	byName := map[string]*store.Record{}
	// renamed has the keys whose leases here are in a record of another name.
	renamed := map[kernel.Key]bool{}
	for _, r := range all {
		if r.Adopted && r.LeaseDir == dir && held[r.Key] == nil { // its own plugin has released it
			r.Adopted, r.LeaseDir = false, ""
			if err := tx.Drop(r, config.PartAddress); err != nil {
				return err
			}
		}
		if r.Parts != 0 {
			byName[r.Name] = r
			renamed[r.Key] = renamed[r.Key] || r.LeaseDir == dir && r.Name != r.Key.Name()
		}
	}
	peers := sync.OnceValues(tx.Links.Peers)
	for key, addresses := range held {
		r := byName[key.Name()]
		// After a node went back to the reference plugins, they may have attached the same ID again.
		if r != nil && tx.Life(r) == model.Dead {
			all, err := peers()
			if err != nil {
				return err
			}
			if slices.ContainsFunc(all, func(p link.Peer) bool { return p.OfOtherPlugin() && p.Holds(addresses[0].Prefix.Addr()) }) {
				r = nil
			}
		}
		switch {
		case slices.Contains(tx.Newer(), key.Name()), renamed[key]:
			continue
		case r == nil:
			r = &store.Record{Attachment: kernel.Attachment{Name: key.Name()}, Created: time.Now().UTC(), Origin: tx.Links.Origin, Epoch: tx.Plan.Epoch, Adopted: true}
			fallthrough
		case r.IsBlank(): // a torn record shows that gangway wrote the lease
			r.Key, r.Network.Name, r.Addresses = key, network, addresses
		case r.Parts.Has(config.PartAddress) || r.Origin != tx.Links.Origin:
			continue
		default:
			r.Adopted = true
		}
		r.Parts, r.LeaseDir = r.Parts|config.PartAddress, dir
		if err := tx.Save(r); err != nil {
			return err
		}
	}
	return nil
}
