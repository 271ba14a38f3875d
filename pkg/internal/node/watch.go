// Package node repairs the host as soon as the kernel reports damage.
//
// An event is only a reason to look at the thing that it names. A repair follows
// if that thing is wrong, so an ordinary ADD costs one look at one attachment.
package node

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
)

const (
	// gather is how long events collect before a look, since a firewall's reload
	// comes as several changes.
	gather = 100 * time.Millisecond
	// longestPause bounds the doubling wait before a repair that failed is tried again.
	longestPause = 30 * time.Second
	// udev applies sysctl.d to a new link in its own time, which may undo an ADD's
	// settings, and the kernel reports nothing of that. So a new link gets more
	// looks, at waits that double from firstLook to lastLook.
	firstLook = 250 * time.Millisecond
	lastLook  = 16 * time.Second
)

// Report is told of each repair that mended something or failed.
type Report func(mended []drift.Fault, err error)

// Run repairs the host, and then again whenever it needs that, until ctx ends.
// It calls ready once the first repair is over.
func Run(ctx context.Context, report Report, ready func()) error {
	events, err := subscribe(ctx)
	if err != nil {
		return err
	}
	defer events.close()
	w := &watcher{events: events, report: report}
	if err := w.repair(); err != nil {
		return err
	}
	ready()
	for {
		changed, err := events.next(w.deadline())
		changed.Links = w.lookAgain(changed.newLink) || changed.Links
		switch {
		case err != nil || ctx.Err() != nil:
			return err
		case !changed.everything && (w.retry.IsZero() || time.Now().Before(w.retry)) && !drifted(changed.Changes):
		case !changed.everything && w.inTruce():
			w.retry = w.dispute.until
		default:
			if err := w.repair(); err != nil {
				return err
			}
		}
	}
}

type watcher struct {
	events  *events
	report  Report
	dispute dispute
	// retry is when to repair with no event, and is zero while all is well.
	retry time.Time
	pause time.Duration
	// look is when to look at the links again, or zero, and wait how long that was from the last.
	look time.Time
	wait time.Duration
}

// deadline returns when the watcher next has work with no event, or zero.
func (w *watcher) deadline() time.Time {
	if w.retry.IsZero() || !w.look.IsZero() && w.look.Before(w.retry) {
		return w.look
	}
	return w.retry
}

// lookAgain plans the next look at the links, and reports whether one is due.
func (w *watcher) lookAgain(newLink bool) bool {
	due := !w.look.IsZero() && !time.Now().Before(w.look)
	switch {
	case newLink:
		w.wait = firstLook
	case due && w.wait < lastLook:
		w.wait *= 2
	case due:
		w.look = time.Time{}
		return true
	default:
		return false
	}
	w.look = time.Now().Add(w.wait)
	return due
}

// drifted counts a look that fails as damage, which repair will then explain.
func drifted(named attach.Changes) bool {
	found, err := attach.With(func(h *attach.Host) (bool, error) { return h.Drifted(named) })
	return found || err != nil
}

// inTruce reports whether all that is wrong is to stand for now.
func (w *watcher) inTruce() bool {
	if !time.Now().Before(w.dispute.until) {
		return false
	}
	faults, err := attach.With((*attach.Host).Inspect)
	return err == nil && w.dispute.covers(faults)
}

// repair throws away the events of its own writes. Someone else's may be among
// them, so it ends with a look at the whole host.
func (w *watcher) repair() error {
	host, err := attach.Open()
	if err != nil {
		return err
	}
	defer host.Close()
	mended, err := host.RepairUnlogged()
	if err = errors.Join(err, w.dispute.note(mended, time.Now())); len(mended) > 0 || err != nil {
		w.report(mended, err)
	}
	var own changes
	if err := w.events.read(&own); err != nil {
		return err
	}
	w.lookAgain(own.newLink)
	left, err := host.Inspect()
	if err == nil && !slices.ContainsFunc(left, func(f drift.Fault) bool { return f.Mend != nil }) {
		w.retry, w.pause = time.Time{}, 0
		return nil
	}
	w.pause = min(max(2*w.pause, gather), longestPause)
	w.retry = time.Now().Add(w.pause)
	return nil
}
