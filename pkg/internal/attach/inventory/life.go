package inventory

import (
	"fmt"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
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
func (h *Host) Life(r *store.Record) Life {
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
func (h *Host) Waiting(r *store.Record) bool { return r.InDocker() && h.Life(r) == Dead }

// RefuseElsewhere fails for an attachment of another host namespace that is still in use.
func (h *Host) RefuseElsewhere(r *store.Record) error {
	if h.Life(r) == Elsewhere && store.HasPlan(r.Origin) {
		return ErrElsewhere(r)
	}
	return nil
}

// ErrElsewhere says where to run gangway for r.
func ErrElsewhere(r *store.Record) error {
	return fmt.Errorf("%s was attached from another network namespace than this one; run gangway there", r)
}

// MayBeEnding reports whether r's namespace is on its way out, or its ADD or DEL
// is running and may yet remove it.
func (h *Host) MayBeEnding(r *store.Record) bool {
	return r.OwnsLink() && r.Origin == h.Links.Origin && !link.Mounted(r.Sandbox) || store.Busy(r.Name)
}

// Reclaimable reports whether r is dead, and no ADD or DEL of it is running.
func (h *Host) Reclaimable(r *store.Record) bool { return h.Life(r) == Dead && !store.Busy(r.Name) }
