// Package compat has what gangway needs only because of the reference plugins: the
// containers that they attached, the rules that they left, and being called by
// their names. Each verb has one entry point here: Add, Del, Check, GC and Verify.
package compat

import (
	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Any plugin may call host-local, with the key of the attachment that it serves:
// a later one that wants an address of another network, or an IPAM plugin that
// gangway is itself waiting for. Such extra leases get a record of their own.

// Lock takes the lock of call's attachment, and returns the name of the record
// that call is about.
func Lock(call inventory.Call, leaseDir string) (string, *state.Lock, error) {
	name := call.Key.Name()
	if call.Role != config.RoleHostLocal {
		lock, err := state.LockAttachment(name)
		return name, lock, err
	}
	// Its caller may hold the key's lock. The host's covers all that it changes.
	extra := address.ExtraName(call.Key, leaseDir)
	lock, err := state.LockAttachment(extra)
	if _, loadErr := state.Load(extra); !state.Lost(loadErr) {
		name = extra
	}
	return name, lock, err
}

// isExtra reports whether a call about the leases in dir is not about r.
func isExtra(call inventory.Call, r *state.Record, dir string) bool {
	return call.Role == config.RoleHostLocal && dir != "" && r.LeaseDir != dir
}
