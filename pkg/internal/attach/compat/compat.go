// Package compat has what gangway needs only because of the reference plugins: the
// containers that they attached, the rules that they left, and being called by
// their names. Each verb has one entry point here: Add, Del, Check, GC and Verify.
package compat

import (
	"strconv"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Any plugin may call host-local, with the key of the attachment that it serves:
// a later one that wants an address of another network, or an IPAM plugin that
// gangway is itself waiting for. Such extra leases get a record of their own.

// Lock takes the lock of call's attachment, and returns the name of the record
// that call is about.
func Lock(h *inventory.Host, call inventory.Call, leaseDir string) (string, *store.Lock, error) {
	name := nameHere(h, call.Key, leaseDir)
	if call.Role != config.RoleHostLocal {
		lock, err := store.LockAttachment(name)
		if err == nil && nameHere(h, call.Key, leaseDir) != name { // the lock's last holder took the name
			lock.Unlock()
			return Lock(h, call, leaseDir)
		}
		return name, lock, err
	}
	// Its caller may hold the key's lock. The host's covers all that it changes.
	extra := store.ExtraName(call.Key, leaseDir)
	lock, err := store.LockAttachment(extra)
	if _, loadErr := store.Load(extra); !store.Lost(loadErr) {
		name = extra
	}
	return name, lock, err
}

// isExtra reports whether a call about the leases in dir is not about r.
func isExtra(call inventory.Call, r *store.Record, dir string) bool {
	return call.Role == config.RoleHostLocal && dir != "" && r.LeaseDir != dir
}

// nameHere names the attachment of key in this network namespace. Several may run the
// plugins on one /var/lib/cni, as rootless podman and nested nodes do, and use one ID.
// The first has the key's own name, and each other one a name that includes its namespace.
//
// A runtime whose namespace was made anew takes its old attachment over. It is known by
// the same folder of leases, and a container that has gone.
func nameHere(h *inventory.Host, key kernel.Key, leaseDir string) string {
	local := kernel.Key{ContainerID: key.Name(), IfName: "netns " + strconv.FormatUint(h.Links.Origin.Netns, 10)}.Name()
	if _, err := store.Load(local); !store.Lost(err) || h.Links.Exists(local) {
		return local
	}
	r, err := store.Load(key.Name())
	if err == nil && h.Life(r) == model.Elsewhere && (leaseDir == "" || r.LeaseDir != leaseDir || link.Mounted(r.Sandbox)) {
		return local
	}
	return key.Name()
}
