package attach

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/managers"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

const (
	// The kernel usually removes a veth tens of milliseconds after its namespace
	// goes. One lingering socket can delay that by minutes, which is too long to wait.
	conflictWait = 3 * time.Second
	// Each look may read every record under the host's lock, so the pauses grow.
	shortestPause = 10 * time.Millisecond
	longestPause  = 200 * time.Millisecond
	// evictFor bounds how long an ADD goes on evicting while others take what it frees.
	evictFor = 30 * time.Second
	// startOverFor bounds how long an ADD keeps trying while others flush or wipe.
	startOverFor = 5 * time.Second
)

// conflicts is the error of an ADD that has met some. That try has changed nothing.
type conflicts []inventory.Conflict

func (c conflicts) Error() string { return c[0].Refusal.Error() }

// run is the one loop around attach. It tries again once the conflicts have gone, and
// starts over after a flush or a deletion of state under its feet.
func (a *addition) run() error {
	waiting, racing := stopwatch{now: a.host.Clock}, stopwatch{now: a.host.Clock}
	for start := a.host.Clock(); ; {
		err := a.attach()
		if met, ok := errors.AsType[conflicts](err); ok {
			if err = a.resolve(met, start, &waiting); err == nil {
				continue
			}
		}
		if err == nil {
			return nil
		}
		a.endAnnouncement()
		a.rollBack()
		if !errors.Is(err, nat.ErrChanged) && !errors.Is(err, store.ErrChanged) && !store.IsBusy(err) {
			return err
		}
		if racing.elapsed() > startOverFor {
			return cnierr.New(types.ErrTryAgainLater, "%w; try again", err)
		}
	}
}

// stopwatch starts when it is first read.
type stopwatch struct {
	now   func() time.Time
	start time.Time
}

func (s *stopwatch) elapsed() time.Duration {
	s.start = cmp.Or(s.start, s.now())
	return s.now().Sub(s.start)
}

// checkConflicts fails with all that is in the way of what was admitted: the model's
// conflicts, and those that only I/O can show.
func (a *addition) checkConflicts(tx *inventory.Tx, admitted model.Admission, facts model.Facts, inTheWay []model.Conflict) error {
	var all conflicts
	for _, c := range inTheWay {
		all = append(all, inventory.Conflict{Conflict: c})
	}
	more, err := a.compat.Conflicts(tx, admitted)
	if err != nil {
		return err
	}
	if all = append(all, more...); len(all) > 0 {
		return all
	}
	if len(admitted.Unasked) > 0 {
		ask := func() error { return a.askLAN(admitted.Record.Network, admitted.Unasked) }
		return conflicts{{Conflict: model.Conflict{Action: model.Evict, Refusal: errors.New("no address was found free on the LAN in time; try again")}, Clear: ask}}
	}
	// After a flush, every port would have looked free.
	if admitted.Network != nil && tx.Disturbed() && rulesDiffer(tx) {
		return nat.ErrChanged
	}
	if admitted.Changed || a.announcement != nil {
		return a.announce(tx, model.Unmanaged(admitted.Networks, facts))
	}
	return nil
}

// announce has the network managers hear of a bridge before they see it. Telling them may
// take long, so the first try ends in a conflict, and is resolved without the host's lock.
func (a *addition) announce(tx *inventory.Tx, links []string) (err error) {
	mended, _ := drift.Mend(managers.Verify(tx.Links.Origin, links))
	if len(mended) == 0 || a.announced {
		tx.ManagersDue = tx.ManagersDue || len(mended) > 0 // another new network has come in between
		a.endAnnouncement()
		return nil
	}
	a.announced = true
	if a.announcement, err = store.LockAnnouncement(); err != nil {
		return err
	}
	tell := func() error { managers.Reload(); return nil }
	return conflicts{{Conflict: model.Conflict{Action: model.Evict, Refusal: errors.New("the network managers were slow; try again")}, Clear: tell}}
}

func (a *addition) endAnnouncement() {
	if a.announcement != nil {
		a.announcement.Unlock()
		a.announcement = nil
	}
}

// askLAN notes who answers for some addresses. It waits, so no transaction may be open.
func (a *addition) askLAN(n config.Network, addrs []netip.Addr) error {
	answers, err := a.host.Links.WhoHas(n.HostLink(), addrs)
	if err != nil {
		return err
	}
	maps.Copy(answers, a.answers)
	a.answers = answers
	return nil
}

// resolve returns nil if the ADD should try again, and otherwise its refusal. It
// evicts nobody unless all that is in the way has ended.
func (a *addition) resolve(met conflicts, start time.Time, waiting *stopwatch) error {
	timeout := conflictWait
	for i, c := range met {
		if c.Action != model.Evict {
			met[i] = a.nomad.Meet(c)
		}
		timeout = max(timeout, met[i].Timeout)
	}
	action, refusal := met.weigh()
	if action == model.Refuse || a.host.Clock().Sub(start) > evictFor {
		return refusal
	}
	if action == model.Evict {
		// A holder's own ADD or DEL may have come in between.
		if err := a.evictAll(met); !store.IsBusy(err) {
			return err
		}
	}
	if waiting.elapsed() > timeout {
		return refusal
	}
	time.Sleep(min(shortestPause+waiting.elapsed()/4, longestPause))
	return nil
}

// weigh returns the action that counts, and the refusal of the first conflict that does not give way.
func (c conflicts) weigh() (model.Action, error) {
	highest := slices.MaxFunc(c, func(x, y inventory.Conflict) int { return cmp.Compare(x.Action, y.Action) })
	first := slices.IndexFunc(c, func(each inventory.Conflict) bool { return each.Action != model.Evict })
	return highest.Action, c[max(first, 0)].Refusal
}

func (a *addition) evictAll(met conflicts) (err error) {
	for _, c := range met {
		switch {
		case c.Clear != nil:
			err = c.Clear()
		case c.Holder.Name == a.compat.Name && a.host.Links.Exists(c.Holder.Name):
			err = a.host.DeleteLinks(c.Holder.Name) // the key's own record stays, for its addresses
		case c.Holder.Name == a.compat.Name:
			err = detach(a.host, c.Holder, config.AllParts, giveBackOrLog)
		case c.Replaced:
			_, err = evict(a.host, c.Holder, Alive, "whose tasks have ended, for its replacement")
		default:
			_, err = reclaim(a.host, c.Holder)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
