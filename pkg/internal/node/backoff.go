package node

import (
	"errors"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
)

const (
	// mostReturns is how often a fault may come back before its mend is delayed.
	mostReturns = 3
	// That delay doubles between these.
	firstDelay, longestDelay = 2 * time.Second, 10 * time.Minute
	// forgetAfter is how long a fault must stay away to be forgotten.
	forgetAfter = 10 * time.Second
)

func doubled(pause, first, longest time.Duration) time.Duration {
	return min(max(2*pause, first), longest)
}

// A backoff delays the mend of some faults, and of no others.
type backoff struct {
	// faults holds their texts.
	faults []string
	pause  time.Duration
	until  time.Time
}

func (b backoff) delays(f drift.Fault, now time.Time) bool {
	return now.Before(b.until) && slices.Contains(b.faults, f.Text)
}

// recurrence backs off from a program that answers each mend by putting its own
// rule back, or first again. Mending at once would keep both busy for ever. What
// gangway has lost is put back every time.
type recurrence struct {
	backoff
	returns int
}

// note takes in what a repair mended. It returns an error as it begins to back off.
func (r *recurrence) note(mended []drift.Fault, now time.Time) error {
	var texts []string
	for _, f := range mended {
		if f.Minor || f.Added {
			texts = append(texts, f.Text)
		}
	}
	if len(texts) == 0 {
		return nil
	}
	back := slices.IndexFunc(texts, func(text string) bool { return slices.Contains(r.faults, text) })
	if back < 0 || now.Sub(r.until) > forgetAfter {
		*r = recurrence{backoff: backoff{faults: texts, until: now}}
		return nil
	}
	if r.returns++; r.returns >= mostReturns {
		r.pause = doubled(r.pause, firstDelay, longestDelay)
	}
	r.faults, r.until = texts, now.Add(r.pause)
	if r.returns != mostReturns {
		return nil
	}
	return errors.New(texts[back] + "; another program keeps undoing the mend, so the watcher will try less and less often; have that program leave gangway's rules alone")
}
