package node

import (
	"errors"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
)

const (
	// patience is how often a fault may come back before the watcher lets it stand for a while.
	patience = 3
	// firstTruce is that while. It doubles, up to longestTruce.
	firstTruce   = 2 * time.Second
	longestTruce = 10 * time.Minute
	// calm is how long a fault must stay away to be forgotten.
	calm = 10 * time.Second
)

// A dispute is with a program that answers each mend by putting its own rule back,
// or first again. Mending at once would keep both busy for ever.
//
// What gangway has lost is never in dispute, and is put back every time.
type dispute struct {
	// texts are those of the faults, and returns counts how often they have come back.
	texts   []string
	returns int
	truce   time.Duration
	// until is when the truce ends or, with none, when the last mend was.
	until time.Time
}

// note takes in what a repair mended. It returns an error as a truce first begins.
func (d *dispute) note(mended []drift.Fault, now time.Time) error {
	var texts []string
	for _, f := range mended {
		if f.Minor || f.Added {
			texts = append(texts, f.Text)
		}
	}
	if len(texts) == 0 {
		return nil
	}
	back := slices.IndexFunc(texts, func(text string) bool { return slices.Contains(d.texts, text) })
	if back < 0 || now.Sub(d.until) > calm {
		*d = dispute{texts: texts, until: now}
		return nil
	}
	d.texts = texts
	if d.returns++; d.returns >= patience {
		d.truce = min(max(2*d.truce, firstTruce), longestTruce)
	}
	d.until = now.Add(d.truce)
	if d.returns != patience {
		return nil
	}
	return errors.New(texts[back] + "; another program keeps undoing the mend, so the watcher will try less and less often; have that program leave gangway's rules alone")
}

// covers reports whether there are faults to mend, and all are in dispute.
func (d *dispute) covers(faults []drift.Fault) bool {
	faults = slices.DeleteFunc(faults, func(f drift.Fault) bool { return f.Mend == nil })
	return len(faults) > 0 && !slices.ContainsFunc(faults, func(f drift.Fault) bool { return !slices.Contains(d.texts, f.Text) })
}
