package attach

import (
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// claimInterface decides what the container will see.
func claimInterface(tx *inventory.Tx, d *draft) ([]inventory.Conflict, error) {
	r, settings := d.record, d.request.Interface
	// The link of an earlier ADD of this key is the record's conflict.
	if d.sandbox.Exists(r.IfName) && !tx.Links.Exists(r.Name) {
		return nil, cnierr.New(types.ErrInvalidEnvironmentVariables,
			"CNI_IFNAME %q: the container already has a link of that name; pick another, or DEL the attachment that made it", r.IfName)
	}
	r.MAC, r.LeaveDown, r.VLANs, r.Bandwidth = link.NewMAC(settings).String(), settings.LeaveDown, settings.VLANs, settings.Bandwidth
	r.SpoofCheck, r.IPSpoofCheck = settings.SpoofCheck, settings.IPSpoofCheck
	if d.reservation != nil { // the link is there, and only its routes are news
		r.MAC = d.reservation.record.MAC
		return nil, claimRoutes(d)
	}
	if r.VLANs.Native != 0 {
		if err := tx.Links.RequireVLANs(r.Network.Bridge); err != nil {
			return nil, err
		}
	}
	if err := claimRoutes(d); err != nil || settings.MAC == nil {
		return nil, err
	}
	return claimMAC(tx, r, settings.MAC)
}

// claimMAC returns the conflict over a MAC that was asked for, if it is in use on the bridge.
func claimMAC(tx *inventory.Tx, r *store.Record, mac net.HardwareAddr) ([]inventory.Conflict, error) {
	user, err := tx.Links.FindMAC(r.Network.Bridge, mac)
	// An earlier link of this key is the record's conflict. A link that is left
	// down may be for a VM that is moving here, and still runs on its old host.
	if user == nil || user.Link == r.Name || user.Learned && r.LeaveDown && !store.IsName(user.Link) {
		return nil, err
	}
	if store.IsName(user.Link) {
		holder, err := tx.Find(user.Link)
		if err != nil {
			return nil, err
		} else if holder != nil {
			return []inventory.Conflict{tx.HeldBy(holder, fmt.Sprintf("MAC %s is in use by", mac), "ask for another")}, nil
		}
	}
	if user.Learned {
		return nil, cnierr.New(types.ErrTryAgainLater,
			"MAC %s is in use by a machine beyond port %s of bridge %s; ask for another or, if that machine has gone, run `bridge fdb del %[1]s dev %[2]s master`",
			mac, user.Link, r.Network.Bridge)
	}
	// Another plugin's container may have ended, and the kernel be about to remove its link.
	return []inventory.Conflict{{Standing: inventory.Ending, Refusal: cnierr.New(types.ErrInvalidNetworkConfig,
		"MAC %s is in use on bridge %s, by link %s; ask for another", mac, r.Network.Bridge, user.Link)}}, nil
}

func makeVeth(tx *inventory.Tx, d *draft) (err error) {
	if d.previous != nil { // which may have had limits
		if err := tx.Links.Delete(link.IFBName(d.record.Name)); err != nil {
			return err
		}
	}
	// An announcement goes to every port of the bridge, so it is saved for the
	// addresses that may have been there before.
	d.announce = !d.addresses.Fresh
	for _, addr := range d.record.Addresses {
		if !d.change.Network.Use(addr.Prefix.Addr()) {
			d.announce = true
		}
	}
	if d.reservation != nil {
		d.pair = d.reservation.pair
		return d.pair.Complete(d.record, d.change.Network, d.request.Interface)
	}
	d.pair, err = tx.Links.Attach(d.record, d.change.Network, d.sandbox, d.request.Interface)
	return err
}

// awaitVeth waits until the first packet will get through, and marks the attachment as finished.
func awaitVeth(_ *inventory.Host, d *draft) error {
	if err := d.pair.Settle(d.announce); err != nil {
		return err
	}
	if len(d.pair.Unset) > 0 {
		warn("/proc/sys is read-only, so %s lacks %s", d.record, strings.Join(d.pair.Unset, ", "))
	}
	return d.pair.Commit()
}

func verifyVeth(tx *inventory.Tx, s subject) ([]drift.Fault, error) {
	return tx.Links.VerifyPort(s.record, s.network)
}

func deleteVeth(h *inventory.Host, m removal) error {
	releaseOverLink(h, m)
	return errors.Join(h.Links.Delete(m.record.Name), h.Links.Delete(link.IFBName(m.record.Name)))
}
