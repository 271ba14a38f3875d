package node

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
)

// RepairTask names the task that keeps the host as its records and policy files
// say. Its first run brings back lost records. It reports what it cannot mend,
// and never fails, so that one broken network makes no daemon unready.
const RepairTask = "repair"

const (
	// longestRepairPause bounds the wait before a mend that failed is tried again.
	longestRepairPause = 30 * time.Second
	// udev applies sysctl.d to a new link in its own time, which may undo an ADD's
	// settings, and the kernel reports nothing of that. So a new link gets more
	// looks, at waits that double from firstLook to lastLook.
	firstLook, lastLook = 250 * time.Millisecond, 16 * time.Second
)

type repairer struct {
	loop     *Loop
	reporter reporter
	// failed has the faults that outlasted the last repair.
	failed    backoff
	recurring recurrence
	// retry is when to repair with no event, and is zero while all is well.
	retry time.Time

	mu       sync.Mutex
	suspects suspects
	nextLook *time.Timer
}

func (l *Loop) addRepair() {
	r := &repairer{loop: l, reporter: reporter{report: l.options.Report}, suspects: suspects{everything: true}}
	// Only a repair says that a file is invalid, which leaves the host as it was.
	l.Add(Task{Name: "policy files", Paths: []string{files.Dir}, Run: func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.suspects.everything = true
		l.Request(RepairTask)
		return nil
	}})
	l.Add(Task{Name: RepairTask, Run: r.run, Background: true})
	l.Listen(r.note)
}

func (r *repairer) note(event Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l, _ := event.(Link); l.Created && l.isNetworkLink() {
		r.lookAfter(firstLook)
	}
	switch {
	case !r.suspects.note(event):
	case isFlush(event):
		r.loop.Request(RepairTask)
	default:
		r.loop.RequestAfter(settle, RepairTask)
	}
}

// lookAfter needs the lock.
func (r *repairer) lookAfter(wait time.Duration) {
	if r.nextLook != nil {
		r.nextLook.Stop()
	}
	r.nextLook = time.AfterFunc(wait, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.suspects.Links = true
		r.loop.Request(RepairTask)
		if wait < lastLook {
			r.lookAfter(2 * wait)
		}
	})
}

func (r *repairer) run() error {
	r.mu.Lock()
	s := r.suspects
	r.suspects = suspects{}
	r.mu.Unlock()
	if host, err := attach.Open(); err != nil {
		r.reporter.tell(attach.Repaired{}, err)
		r.backOff(nil)
	} else {
		r.reconcile(host, s)
		host.Close()
	}
	if !r.retry.IsZero() {
		r.loop.RequestAfter(time.Until(r.retry), RepairTask)
	}
	return nil
}

// reconcile repairs the host if it differs from its inputs. A look that fails
// counts as a difference, which the repair will then explain.
func (r *repairer) reconcile(host *attach.Host, s suspects) {
	retryDue := !r.retry.IsZero() && time.Until(r.retry) <= 0
	if !s.everything && !retryDue {
		if drifted, err := host.Drifted(s.Changes); !drifted && err == nil {
			return
		}
	}
	if r.delayed(host) {
		return
	}
	done, err := host.RepairUnlogged()
	r.reporter.tell(done, errors.Join(err, r.recurring.note(done.Mended, time.Now())))
	if err != nil {
		if left, err := mendable(host); err != nil || len(left) > 0 {
			r.backOff(left)
			return
		}
	}
	r.failed, r.retry = backoff{}, time.Time{}
}

func (r *repairer) backOff(left []drift.Fault) {
	r.failed = backoff{pause: doubled(r.failed.pause, firstRetry, longestRepairPause)}
	for _, f := range left {
		r.failed.faults = append(r.failed.faults, f.Text)
	}
	r.failed.until = time.Now().Add(r.failed.pause)
	r.retry = r.failed.until
}

// delayed reports whether all that is wrong is to wait for now, and plans the repair if so.
func (r *repairer) delayed(host *attach.Host) bool {
	now := time.Now()
	ends := slices.DeleteFunc([]time.Time{r.failed.until, r.recurring.until}, now.After)
	if len(ends) == 0 {
		return false
	}
	faults, err := mendable(host)
	urgent := func(f drift.Fault) bool { return !r.failed.delays(f, now) && !r.recurring.delays(f, now) }
	if err != nil || len(faults) == 0 || slices.ContainsFunc(faults, urgent) {
		return false
	}
	r.retry = slices.MinFunc(ends, time.Time.Compare)
	return true
}

func mendable(host *attach.Host) ([]drift.Fault, error) {
	faults, err := host.Inspect()
	return slices.DeleteFunc(faults, func(f drift.Fault) bool { return f.Mend == nil }), err
}

// reporter does not repeat a failure that lasts.
type reporter struct {
	report  Report
	failure string
}

func (r *reporter) tell(done attach.Repaired, err error) {
	last := r.failure
	r.failure = ""
	if err != nil {
		r.failure = err.Error()
	}
	if len(done.Mended)+len(done.Applied) > 0 || err != nil && r.failure != last {
		r.report(done, err)
	}
}
