package inventory

import (
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Call is what a runtime says of every request, outside its JSON.
type Call struct {
	Role config.Role
	Key  store.Key
	// Netns, Path and Args are CNI_NETNS, CNI_PATH and CNI_ARGS.
	Netns, Path, Args string
}

// Delegate returns how this call reaches an IPAM plugin, or nil if d is.
func (c Call) Delegate(d *config.Delegate) *store.Delegate {
	if d == nil {
		return nil
	}
	return &store.Delegate{Delegate: *d, Path: c.Path, Args: c.Args}
}
