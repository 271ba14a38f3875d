package attach

import (
	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// askIPAMPlugin gets the addresses from the network's IPAM plugin, if it has one.
//
// It first makes an attachment with no address and no port, since a plugin such as
// dhcp works through the link. Its record also means that a kill cannot leak what the
// plugin gives. The plugin is then asked, outside the host's lock.
func (a *addition) askIPAMPlugin() error {
	if a.request.IPAM.Delegate == nil || a.grant != nil || a.sandbox == nil {
		return nil
	}
	bare := *a.request
	bare.Ports = nil
	err := a.host.Update(func(tx *inventory.Tx) error { return a.admitAndApply(tx, &bare) })
	if err == nil {
		err = a.pair.Settle(false)
	}
	if err != nil {
		if a.Record != nil {
			a.Record.Delegate = nil // it has given nothing
		}
		return err
	}

	grant, err := ipam.Ask(a.Record.Delegate, a.call.Key, a.call.Netns)
	if err != nil {
		// The plugin may refuse the DEL for the same reason, which must not keep the record.
		if err := giveBack(a.host, a.Record); err != nil {
			journal.Failure("undo the failed ADD of %s: %v", a.Record, err)
		}
		a.Record.Delegate = nil
		return err
	}
	if a.request.Network.Link.Gateway {
		grant.Addresses = ipam.WithGateways(grant.Addresses)
	}
	a.grant = &grant
	return nil
}

// giveBack sends DEL to the IPAM plugin that served r, if one did. The plugin may
// take its time, so no transaction may be open.
func giveBack(h *inventory.Host, r *store.Record) error {
	if r.Delegate == nil {
		return nil
	}
	netns := ""
	if r.Origin == h.Links.Origin && link.Mounted(r.Sandbox) {
		netns = r.Sandbox.Path
	}
	_, err := ipam.Call(r.Delegate, "DEL", r.Key, netns)
	return err
}

// checkDelegate sends the plugin what it got at ADD, with the result to check.
// Without a result there is nothing that it could compare.
func checkDelegate(d *store.Delegate, call Call, hints config.Hints) error {
	if hints.Prev == nil {
		return nil
	}
	result, err := hints.Prev.GetAsVersion(hints.CNIVersion)
	if err == nil {
		d, err = ipam.With(d, result, "prevResult")
	}
	if err == nil {
		d, err = ipam.With(d, hints.CNIVersion, "cniVersion")
	}
	if err == nil {
		_, err = ipam.Call(d, "CHECK", call.Key, call.Netns)
	}
	return err
}

// delegateGC always sends a list, since a plugin that gets none frees everything.
func delegateGC(d *store.Delegate, keep []types.GCAttachment) error {
	d, err := ipam.With(d, append([]types.GCAttachment{}, keep...), "cni.dev/valid-attachments", "cni.dev/attachments")
	if err == nil {
		_, err = ipam.Call(d, "GC", kernel.Key{}, "")
	}
	return err
}
