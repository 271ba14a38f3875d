package attach

import (
	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
)

// An ADD that asks an IPAM plugin takes its steps twice. The first pass makes an
// attachment with no address and no port, since a plugin such as dhcp works through
// the link, and its record means that a kill cannot leak what the plugin gives. The
// plugin is then asked, outside the host's lock. The second pass completes the attachment.

// awaitsGrant reports whether this is the first pass.
func (a addition) awaitsGrant() bool { return a.request.IPAM.Delegate != nil && a.reservation == nil }

// reserve is the first pass and the question. It returns the pass's draft even with an error.
func (a addition) reserve(some []step) (*draft, ipam.Grant, error) {
	a.request = new(*a.request)
	a.request.Ports = nil
	d, err := a.settle(some)
	if err != nil {
		if d != nil {
			d.record.Delegate = nil // it has given nothing
		}
		return d, ipam.Grant{}, err
	}
	if err := d.pair.Settle(false); err != nil {
		return d, ipam.Grant{}, err
	}
	grant, err := ipam.Ask(d.record.Delegate, d.call.Key, d.call.Netns)
	if err != nil {
		// The plugin may refuse the DEL for the same reason, which must not keep the record.
		if err := address.GiveBack(d.host, d.record); err != nil {
			journal.Failure("undo the failed ADD of %s: %v", d.record, err)
		}
		d.record.Delegate = nil
	}
	if d.request.Network.Link.Gateway {
		grant.Addresses = address.WithGateways(grant.Addresses)
	}
	return d, grant, err
}

// releaseOverLink lets the dhcp plugin tell its server, while the link is still there.
// Any other plugin frees an address only once no link has it.
func releaseOverLink(h *inventory.Host, m removal) {
	if d := m.record.Delegate; d != nil && d.Type == "dhcp" {
		_ = address.GiveBack(h, m.record) // the step of the addresses asks again, and reports a failure
	}
}
