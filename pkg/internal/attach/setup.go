package attach

import (
	"errors"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// SetUp gives a network the bridge and rules that its first ADD would, and
// reports whether that was needed. A cluster's node forwards Service traffic
// before it has a pod, and no runtime calls a plugin for that.
func (h *Host) SetUp(request *config.Request) (bool, error) {
	a := &addition{
		Host: h, call: Call{Role: request.Role}, request: request, parts: request.Role.Parts(), record: &state.Record{Network: request.Network},
	}
	err := h.patiently(func() error {
		if _, err := h.recoverHost(request.Network); err != nil {
			return err
		}
		if err := a.claimNetwork(); err != nil || !a.changed {
			return err
		}
		// The next ADD will see no change, though the ranges may now cover strangers.
		delete(h.plan.LeaseStamps, a.network.LeaseDir)
		var err error
		for _, s := range steps() {
			if err == nil && s.scope == ofNetwork && a.parts.Has(s.parts) {
				err = s.apply(a)
			}
		}
		if err != nil {
			err = errors.Join(err, a.unplanNetwork())
		}
		h.repairQuietly()
		return err
	})
	return a.changed, err
}
