package attach

import (
	"time"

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
	if err == nil && isDHCP(a.Record.Delegate) { // br_netfilter shows FORWARD its broadcasts
		err = a.openFirewalls()
	}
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
		_ = giveBackOrLog(a.host, a.Record)
		a.Record.Delegate = nil
		return err
	}
	if a.request.Network.Link.Gateway {
		grant.Addresses = ipam.WithGateways(grant.Addresses)
	}
	a.grant = &grant
	return nil
}

func isDHCP(d *store.Delegate) bool { return d != nil && d.Type == "dhcp" }

// unaskedWait is how long an IPAM plugin gets for a DEL that no runtime will repeat.
const unaskedWait = 10 * time.Second

// A release sends DEL to the IPAM plugin that served r, if one did. The plugin may
// take its time, so no transaction may be open.
type release func(h *inventory.Host, r *store.Record) error

// giveBack is the release for a runtime's DEL. It fails while the plugin does, so that
// the record stays for the runtime's next try. No later try would find an uninstalled one.
func giveBack(h *inventory.Host, r *store.Record) error {
	if r.Delegate == nil || ipam.Find(r.Delegate) != nil {
		return giveBackOrLog(h, r)
	}
	_, err := ipam.Call(r.Delegate, "DEL", r.Key, mountedAt(h, r))
	return err
}

// giveBackOrLog is the release that never fails, since another program must not keep
// gangway from freeing what is its own.
func giveBackOrLog(h *inventory.Host, r *store.Record) error {
	if r.Delegate == nil {
		return nil
	}
	if _, err := ipam.CallWithin(unaskedWait, r.Delegate, "DEL", r.Key, mountedAt(h, r)); err != nil {
		journal.Failure("IPAM plugin %s was not told that %s has gone, and may still hold %v for container ID %s: %v",
			r.Delegate.Type, r, kernel.Addrs(r.Addresses), r.ContainerID, err)
	}
	return nil
}

// mountedAt returns the path of r's namespace, or "" if that is gone.
func mountedAt(h *inventory.Host, r *store.Record) string {
	if r.Origin == h.Links.Origin && link.Mounted(r.Sandbox) {
		return r.Sandbox.Path
	}
	return ""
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
