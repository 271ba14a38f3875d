package inventory

import (
	"fmt"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Life says whether an attachment's container is still there.
type Life string

// What can be known of an attachment.
const (
	// Alive is also the answer where another plugin made the link in this boot:
	// when unsure, gangway never reclaims.
	Alive Life = "alive"
	Dead  Life = "dead"
	// Elsewhere is another network namespace, from which every veth looks gone.
	Elsewhere Life = "elsewhere"
)

// Life goes by the host veth, which the kernel removes with the container's
// namespace. That one test covers reboots and lost DELs.
func (h *Host) Life(r *state.Record) Life {
	here := h.Links.Origin
	switch {
	case r.OwnsLink() && h.Links.Exists(r.Name):
		return Alive
	case r.Origin.Boot != here.Boot:
		return Dead
	case r.Origin.Netns != here.Netns:
		return Elsewhere
	case r.OwnsLink():
		return Dead
	default:
		return Alive
	}
}

// Waiting reports whether r is dead only until Docker makes its namespace again.
// It keeps its addresses, unless the range is full.
func (h *Host) Waiting(r *state.Record) bool { return r.InDocker() && h.Life(r) == Dead }

// RefuseElsewhere fails for an attachment of another host namespace that is still in use.
func (h *Host) RefuseElsewhere(r *state.Record) error {
	if h.Life(r) == Elsewhere && state.HasPlan(r.Origin) {
		return ErrElsewhere(r)
	}
	return nil
}

// ErrElsewhere says where to run gangway for r.
func ErrElsewhere(r *state.Record) error {
	return fmt.Errorf("%s was attached from another network namespace than this one; run gangway there", r)
}

// MayBeEnding reports whether r's namespace is on its way out, or its ADD or DEL
// is running and may yet remove it.
func (h *Host) MayBeEnding(r *state.Record) bool {
	return r.OwnsLink() && r.Origin == h.Links.Origin && !link.Mounted(r.Sandbox) || state.Busy(r.Name)
}

// Reclaimable reports whether r is dead, and no ADD or DEL of it is running.
func (h *Host) Reclaimable(r *state.Record) bool { return h.Life(r) == Dead && !state.Busy(r.Name) }
