// Package node is the one event loop, of the watcher and of both agents.
//
// The loop runs tasks. Each task brings one part of the host to what its inputs
// say, so an event is only a reason to run one. Every loop has the task that
// repairs the host. An agent adds its own, and feeds them its cluster.
//
// The plugin links this package, so HTTP and the agents' log are in monitor.
package node

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/node/drops"
)

const (
	// gather is how long requests collect before the loop acts on them.
	gather = 5 * time.Millisecond
	// settle is the wait after a change that comes in several steps, such as a
	// firewall's reload or the copy of a folder.
	settle = 100 * time.Millisecond
	// A task that failed is tried again after a pause that doubles between these.
	firstRetry, longestRetry = 100 * time.Millisecond, 5 * time.Second
)

// A Task runs when the loop starts, when it is requested, and again after it has
// failed. The daemon is ready while every task's last run has succeeded.
type Task struct {
	Name string
	Run  func() error
	// Needs names the tasks that must have succeeded once before this one may run.
	Needs []string
	// Every is the longest time between two runs, for damage that raises no event. Zero is no limit.
	Every time.Duration
	// Paths request it whenever what one of them leads to changes: a file, or a folder's files.
	Paths []string
	// Background gives it a goroutine of its own, so that it may wait without
	// holding up others. All other tasks, and the changes given to Do, run one at a time.
	Background bool
}

type task struct {
	Task
	TaskStats
	// due is when it should next run, or zero.
	due                time.Time
	running, succeeded bool
	pause              time.Duration
	// problem is empty unless the last run failed.
	problem string
}

// Options say who runs a loop, and who hears of its work.
type Options struct {
	Name daemon.Name
	// Report is told of each repair that mended something, and of each new failure.
	Report Report
	// LogDrop, if set, is given lines about the connections that policy refuses.
	LogDrop func(line string)
	// StatusChanged, if set, is called from the loop.
	StatusChanged func(before, after daemon.Status)
}

// Report is told what was mended or applied, and what could not be.
type Report func(attach.Repaired, error)

// Loop is the event loop. Add and Listen are for the time before Run. Any
// goroutine may call the other methods.
type Loop struct {
	options   Options
	started   time.Time
	listeners []func(Event)
	changes   chan func()
	wake      chan struct{}
	// background counts the goroutines of Run.
	background sync.WaitGroup

	publisher daemon.Publisher
	published daemon.Status

	mu       sync.Mutex
	tasks    []*task
	warnings map[string]daemon.Warning
}

// New returns a loop that has the task RepairTask.
func New(options Options) *Loop {
	l := &Loop{
		options: options, started: time.Now(), changes: make(chan func(), 1024), wake: make(chan struct{}, 1),
		warnings: map[string]daemon.Warning{},
	}
	l.addRepair()
	return l
}

// Add adds tasks. Those that are due run in the order in which they were added.
func (l *Loop) Add(tasks ...Task) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range tasks {
		l.tasks = append(l.tasks, &task{Task: t, due: l.started})
	}
}

// Listen has listener told of every event. It is called from several goroutines,
// and should only note the event and request tasks.
func (l *Loop) Listen(listener func(Event)) { l.listeners = append(l.listeners, listener) }

// Do has the loop make a change to its tasks' inputs, between two tasks. It waits
// while the loop is far behind, so a task must not call it.
func (l *Loop) Do(change func()) { l.changes <- change }

// Request has tasks run soon. Many requests lead to one run.
func (l *Loop) Request(names ...string) { l.RequestAfter(0, names...) }

// RequestAfter has tasks run after delay, unless they run sooner for another reason.
func (l *Loop) RequestAfter(delay time.Duration, names ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, name := range names {
		l.task(name).schedule(delay)
	}
	l.wakeUp()
}

func (l *Loop) task(name string) *task {
	at := slices.IndexFunc(l.tasks, func(t *task) bool { return t.Name == name })
	if at < 0 {
		panic("the loop has no task " + name)
	}
	return l.tasks[at]
}

func (t *task) schedule(delay time.Duration) {
	if at := time.Now().Add(delay); t.due.IsZero() || at.Before(t.due) {
		t.due = at
	}
}

func (l *Loop) wakeUp() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// Run runs tasks until ctx ends, and waits for those that have begun.
func (l *Loop) Run(ctx context.Context) error {
	defer l.background.Wait()
	defer l.publisher.Close()
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if err := l.subscribe(running, stop); err != nil {
		return fmt.Errorf("subscribe to the kernel's events: %w; run as root", err)
	}
	if l.options.LogDrop != nil {
		l.background.Go(func() { drops.Log(running, l.options.LogDrop) })
	}
	for {
		for _, t := range l.tasks {
			l.runIfDue(t)
		}
		l.publish()
		select {
		case <-running.Done():
			if ctx.Err() != nil {
				return nil
			}
			return context.Cause(running)
		case change := <-l.changes:
			change()
		case <-l.wake:
		case <-l.nextDue():
		}
		time.Sleep(gather)
		for range len(l.changes) {
			(<-l.changes)()
		}
	}
}

// scheduled reports whether t will run once its time has come. It needs the lock.
func (l *Loop) scheduled(t *task) bool {
	if t.due.IsZero() || t.running {
		return false
	}
	return !slices.ContainsFunc(t.Needs, func(name string) bool { return !l.task(name).succeeded })
}

// nextDue returns nil if no task is scheduled.
func (l *Loop) nextDue() <-chan time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	var times []time.Time
	for _, t := range l.tasks {
		if l.scheduled(t) {
			times = append(times, t.due)
		}
	}
	if times == nil {
		return nil
	}
	return time.After(time.Until(slices.MinFunc(times, time.Time.Compare)))
}

func (l *Loop) runIfDue(t *task) {
	l.mu.Lock()
	due := l.scheduled(t) && time.Until(t.due) <= 0
	if due {
		t.due, t.running = time.Time{}, true
	}
	l.mu.Unlock()
	switch {
	case !due:
	case t.Background:
		l.background.Go(func() {
			l.run(t)
			l.wakeUp()
		})
	default:
		l.run(t)
	}
}

func (l *Loop) run(t *task) {
	began := time.Now()
	err := t.Run()
	l.mu.Lock()
	defer l.mu.Unlock()
	t.running, t.Runs, t.Spent = false, t.Runs+1, t.Spent+time.Since(began)
	if t.Every > 0 {
		t.schedule(t.Every)
	}
	if err == nil {
		t.succeeded, t.problem, t.pause = true, "", 0
		return
	}
	const longest = 1000 // a lost uplink fails every route
	t.Failures, t.problem = t.Failures+1, fmt.Sprintf("%.*s", longest, journal.OneLine(err.Error()))
	t.pause = doubled(t.pause, firstRetry, longestRetry)
	t.schedule(t.pause)
}
