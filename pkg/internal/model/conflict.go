package model

import (
	"cmp"
	"fmt"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// A Conflict is something that stands in the way of a request. Admit only reports
// it: the caller learns of them all before it evicts, waits or refuses.
type Conflict struct {
	Action Action
	// Refusal is ADD's answer if the conflict lasts.
	Refusal error
	// Holder is the attachment in the way, if there is one.
	Holder *store.Record
}

// Action is what to do about a conflict.
type Action int

// The actions. Among several conflicts, the highest counts.
const (
	// Evict is for a holder that has ended.
	Evict Action = iota + 1
	// Wait is for one that may go by itself.
	Wait
	// Refuse is for one that stays.
	Refuse
)

func refuse(why error) []Conflict { return []Conflict{{Action: Refuse, Refusal: why}} }

func refuseConfig(format string, args ...any) []Conflict {
	return refuse(cnierr.New(types.ErrInvalidNetworkConfig, format, args...))
}

// heldBy returns the conflict with another attachment. Its refusal reads
// "<what> <holder>; <remedy>".
func (f Facts) heldBy(holder *store.Record, what, remedy string) Conflict {
	c := f.heldByLive(holder, what, remedy)
	c.Holder = holder
	switch p := f.Presence[holder.Name]; {
	case p.Busy:
		c.Action = Wait
	case p.Life == Dead:
		c.Action = Evict
	}
	return c
}

// heldByLive is heldBy for a holder that is never evicted.
func (f Facts) heldByLive(holder *store.Record, what, remedy string) Conflict {
	detach := fmt.Sprintf("or run `gangway detach %s` if it has ended", cmp.Or(holder.ShortID(), holder.Name))
	switch {
	case !holder.OwnsLink():
		return Conflict{Action: Refuse, Refusal: fmt.Errorf("%s %s; %s, %s", what, holder, remedy, detach)}
	case holder.Sandbox.Path == "": // its record was rebuilt
		return Conflict{Action: Wait, Refusal: fmt.Errorf("%s %s; %s, %s", what, holder, remedy, detach)}
	case !f.Presence[holder.Name].Mounted:
		return Conflict{Action: Wait, Refusal: fmt.Errorf("%s %s, whose network namespace lingers; %s, %s", what, holder, remedy, detach)}
	default:
		return Conflict{Action: Refuse, Refusal: fmt.Errorf("%s %s; %s", what, holder, remedy)}
	}
}
