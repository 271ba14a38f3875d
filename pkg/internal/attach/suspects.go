package attach

import (
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Suspects is the pieces of the host that may have changed.
type Suspects struct {
	// Links is the bridges, their addresses and routes, and the sysctls.
	Links bool
	// Rules is gangway's tables, less their elements, and the host's firewalls.
	Rules bool
	// Attachments holds the names of those whose veth or elements changed.
	Attachments map[string]bool
}

// Drifted reports whether the suspects call for a repair. It reads nothing else,
// and changes nothing.
func (h *Host) Drifted(suspects Suspects) (drifted bool, err error) {
	err = h.reading(func() error {
		if drifted = !h.plan.Settled; drifted {
			return nil
		}
		run := &walk{}
		for _, n := range h.plan.Networks {
			if suspects.Links && n.Parts.Has(config.PartLink) {
				run.handle(h.verifyBridge(nil, n))
				run.handle(link.VerifyRouting(n), nil)
			}
		}
		if suspects.Rules {
			h.walkRules(run)
		}
		for name := range suspects.Attachments {
			// One that cannot be read has had its DEL.
			if r, err := state.Load(name); err == nil && h.lifeOf(r) == Alive {
				if n := h.plan.Find(r.Network); n != nil {
					run.handle(h.verifyVeth(r, n))
					run.handle(h.verifyElements(r, n))
				}
			}
		}
		drifted = len(run.found) > 0
		return run.failure()
	})
	return drifted, err
}
