package inventory

import (
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Call is what a runtime says of every request, outside its JSON.
type Call struct {
	Role config.Role
	Key  state.Key
	// Netns, Path and Args are CNI_NETNS, CNI_PATH and CNI_ARGS.
	Netns, Path, Args string
}

// Delegate returns how this call reaches an IPAM plugin, or nil if d is.
func (c Call) Delegate(d *config.Delegate) *state.Delegate {
	if d == nil {
		return nil
	}
	return &state.Delegate{Delegate: *d, Path: c.Path, Args: c.Args}
}
