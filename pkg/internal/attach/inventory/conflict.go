package inventory

import (
	"cmp"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// A Conflict is something that stands in the way of a claim. The claim only
// reports it: package attach hears every claim before it evicts, waits or refuses.
type Conflict struct {
	Standing Standing
	// Refusal is ADD's answer if the conflict lasts.
	Refusal error
	// Holder is the attachment in the way, if there is one.
	Holder *store.Record
	// Veth leads to a Holder that another plugin attached.
	Veth netlink.Link
	// Wait is how long one that is Ending is worth waiting for, if longer than usual.
	Wait time.Duration
	// Replaced says that Holder is alive, and gives way to its replacement all the same.
	Replaced bool
	// Evict clears the way. It runs outside the host's lock, and so must check
	// again what it relies on. If it is nil, Holder is removed as by a DEL.
	Evict func() error
}

// Standing says whether the other party of a conflict gives way.
type Standing int

// The standings, from the weakest.
const (
	// Ended gives way.
	Ended Standing = iota + 1
	// Ending may go by itself, and is worth a short wait.
	Ending
	// Firm stays.
	Firm
)

// HeldBy returns the conflict with another attachment. Its refusal reads
// "<what> <holder>; <remedy>".
func (h *Host) HeldBy(holder *store.Record, what, remedy string) Conflict {
	c := Unyielding(holder, what, remedy)
	c.Holder = holder
	switch {
	case store.Busy(holder.Name):
		c.Standing = Ending
	case h.Life(holder) == Dead:
		c.Standing = Ended
	}
	return c
}

// Unyielding is HeldBy for a live holder that is never evicted.
func Unyielding(holder *store.Record, what, remedy string) Conflict {
	detach := fmt.Sprintf("or run `gangway detach %s` if it has ended", cmp.Or(holder.ShortID(), holder.Name))
	switch {
	case !holder.OwnsLink():
		return Conflict{Standing: Firm, Refusal: fmt.Errorf("%s %s; %s, %s", what, holder, remedy, detach)}
	case holder.Sandbox.Path == "": // its record was rebuilt
		return Conflict{Standing: Ending, Refusal: fmt.Errorf("%s %s; %s, %s", what, holder, remedy, detach)}
	case !link.Mounted(holder.Sandbox):
		return Conflict{Standing: Ending, Refusal: fmt.Errorf("%s %s, whose network namespace lingers; %s, %s", what, holder, remedy, detach)}
	default:
		return Conflict{Standing: Firm, Refusal: fmt.Errorf("%s %s; %s", what, holder, remedy)}
	}
}
