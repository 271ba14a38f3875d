package nomad

import (
	"net"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Holds reports whether s is still true of its record, which is now as given.
// Nomad's DEL, ADD or CHECK may have come while Docker was being asked.
func (s Sandbox) Holds(h *inventory.Host, now *store.Record) bool {
	return now != nil && now.Sandbox == s.Record.Sandbox && parted(h, now)
}

// ADD returns the call that attaches a Remade sandbox. It asks for the record's
// addresses and MAC, since Nomad and the neighbours still know them.
func (s Sandbox) ADD(h *inventory.Host) (call inventory.Call, request *config.Request, err error) {
	r, request := s.Record, new(*s.request)
	call = inventory.Call{Role: request.Role, Key: r.Key, Netns: s.path}
	if r.Delegate != nil {
		call.Path, call.Args = r.Delegate.Path, r.Delegate.Args
	}
	if request.Interface.MAC, err = net.ParseMAC(r.MAC); err != nil {
		return call, nil, err
	}
	request.IPAM.Fixed, request.IPAM.ResolvConf = nil, ""
	if r.LeaseDir != "" {
		request.IPAM.Fixed = kernel.Addrs(r.Addresses)
	}
	latest, err := latestSettings(h, r.Network)
	latest.Parts &= request.Network.Parts
	request.Network = request.Network.Merge(latest)
	return call, request, err
}

// latestSettings returns a network as later ADDs have left it, which an old
// conflist must not loosen.
func latestSettings(h *inventory.Host, latest config.Network) (config.Network, error) {
	err := h.Read(func(tx *inventory.Tx) error {
		all, err := tx.All()
		for _, other := range all {
			if other.Network.Name == latest.Name && other.Network.Bridge == latest.Bridge {
				latest = latest.Merge(other.Network)
			}
		}
		if n := store.Find(tx.Plan.Networks, latest); n != nil {
			latest = latest.Merge(n.Network)
		}
		return err
	})
	return latest, err
}
