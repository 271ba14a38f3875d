package attach

import (
	"errors"
	"slices"
	"sync"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// GC removes the attachments of one network that are not in hints.Valid, or
// with no list, the dead ones and those that compat.FreesUnlisted names.
func (h *Host) GC(call Call, hints config.Hints) error {
	var errs []error
	if hints.LeaseDir != "" {
		errs = append(errs, h.NoteLeases(hints.Network, hints.LeaseDir))
	}
	if hints.Valid == nil {
		_, err := h.Reclaim(hints.Network, false)
		errs = append(errs, err)
	}
	view, err := h.View()
	if err != nil {
		return errors.Join(append(errs, err)...)
	}
	kept, peers := slices.Clone(hints.Valid), sync.OnceValues(h.inv.Links.Peers)
	keys, names, ids := map[kernel.Key]bool{}, map[string]bool{}, map[string]bool{}
	for _, v := range hints.Valid {
		keys[kernel.Key(v)], names[kernel.Key(v).Name()], ids[v.ContainerID] = true, true, true
	}
	for _, a := range view.Attachments {
		listed := keys[a.Key] || names[a.Name] || ids[a.ContainerID] && a.IfName == ""
		switch {
		case a.Network.Name != hints.Network || listed:
		case hints.Valid == nil && !compat.FreesUnlisted(h.inv, call.Role, a.Record, peers) || h.inv.RefuseElsewhere(a.Record) != nil:
			kept = append(kept, types.GCAttachment{ContainerID: a.ContainerID, IfName: a.IfName})
		case a.Parts.Has(call.Role.Parts()):
			done, err := removeListed(h.inv, a.Record, call.Role, hints.Bridge)
			errs = append(errs, err)
			if done {
				journal.Reclaim.Count()
				journal.Notice("reclaimed %s, which the runtime no longer lists", a.Record)
			}
		}
	}
	errs = append(errs, compat.GC(h.inv, call.Role, hints))
	if d := call.Delegate(hints.Delegate); d != nil && ipam.Find(d) == nil {
		errs = append(errs, delegateGC(d, kept))
	}
	return errors.Join(errs...)
}
