package names

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/time/rate"

	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// MostServices is how many services a client follows, those that do not exist included.
const MostServices = 1024

const (
	// Each container may ask for so many new services a second, and so many at once.
	newRate, newBurst = 10, 200
	// forgetAfter is how long a service is followed after its last lookup.
	forgetAfter = time.Hour
	// longPoll is how long the servers may hold a query, and patience what else it may take.
	longPoll, patience = 2 * time.Minute, 10 * time.Second
	// pause comes between two queries that block, and retryPause between any others.
	pause, retryPause = 100 * time.Millisecond, time.Second
	// A lookup waits firstWait for a service that is not known, and storedWait for one from an earlier run.
	firstWait, storedWait = 2 * time.Second, 500 * time.Millisecond
	tidyEvery             = 5 * time.Second
	complainEvery         = 10 * time.Second
)

type service struct{ namespace, name string }

// services follows each service that a job has asked for. A workload's identity may read
// any service by name, and may list none. Lookups cost the servers nothing: changes do.
type services struct {
	ctx   context.Context
	nomad *api.Services
	// slots bounds the queries that block. The other services are polled.
	slots    chan struct{}
	requests atomic.Int64
	// saving keeps two writes of the file in order.
	saving sync.Mutex

	mu      sync.Mutex
	entries map[service]*entry
	limits  map[netip.Addr]*rate.Limiter
	unsaved bool
	// complained is when a failure was last logged.
	complained time.Time
}

type entry struct {
	registrations []store.Registration
	// known says that the servers have answered once, and failing that they did not last time.
	known, failing bool
	// asker is charged for the entry.
	asker          netip.Addr
	started, asked time.Time
	// tried is closed after the first query. It is nil, like stop, until someone asks for a stored entry.
	tried chan struct{}
	stop  func()
}

func newServices(ctx context.Context, nomad *api.Client, blocking int) *services {
	c := &services{
		ctx: ctx, nomad: nomad.Services(), slots: make(chan struct{}, blocking),
		entries: map[service]*entry{}, limits: map[netip.Addr]*rate.Limiter{},
	}
	stored, err := store.LoadServices()
	if err != nil {
		slog.Error("cannot read the services of the last run", "err", err)
	}
	for _, s := range stored {
		c.entries[service{s.Namespace, s.Name}] = &entry{registrations: s.Registrations, known: true, asked: time.Now()}
	}
	go func() {
		for time.Sleep(tidyEvery); ctx.Err() == nil; time.Sleep(tidyEvery) {
			c.tidy()
		}
	}()
	return c
}

// get returns a service as last heard. The caller must not change it.
func (c *services) get(s service, asker netip.Addr) (_ []store.Registration, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[s]
	if e == nil {
		if !c.makeRoom(asker) {
			return nil, false
		}
		e = &entry{}
		c.entries[s] = e
	}
	if e.asked = time.Now(); e.tried == nil {
		ctx, stop := context.WithCancel(c.ctx)
		e.asker, e.started, e.tried, e.stop = asker, e.asked, make(chan struct{}), stop
		go c.follow(ctx, s, e)
	}
	wait := firstWait
	if e.known {
		wait = storedWait - time.Since(e.started)
	}
	if wait > 0 {
		c.mu.Unlock()
		select {
		case <-e.tried:
		case <-time.After(wait):
		}
		c.mu.Lock()
	}
	return e.registrations, e.known
}

// makeRoom reports whether asker may have one more entry. Whoever has the most loses its
// stalest, so that no container pushes out another's names.
func (c *services) makeRoom(asker netip.Addr) bool {
	if c.limits[asker] == nil {
		c.limits[asker] = rate.NewLimiter(newRate, newBurst)
	}
	if allowed := c.limits[asker].Allow(); !allowed || len(c.entries) < MostServices {
		return allowed
	}
	counts := map[netip.Addr]int{}
	for _, e := range c.entries {
		counts[e.asker]++
	}
	var victim service
	var worst *entry
	for s, e := range c.entries {
		if worst == nil || counts[e.asker] > counts[worst.asker] || e.asker == worst.asker && e.asked.Before(worst.asked) {
			victim, worst = s, e
		}
	}
	c.remove(victim)
	return true
}

func (c *services) remove(s service) {
	if stop := c.entries[s].stop; stop != nil {
		stop()
	}
	delete(c.entries, s)
	c.unsaved = true
}

// follow keeps e up to date until ctx ends. A failure leaves its answer as it is.
func (c *services) follow(ctx context.Context, s service, e *entry) {
	tried := sync.OnceFunc(func() { close(e.tried) })
	defer tried()
	for index := uint64(0); ctx.Err() == nil; {
		wait := retryPause
		var registrations []store.Registration
		var err error
		select {
		case c.slots <- struct{}{}:
			registrations, index, err = c.fetch(ctx, s, index)
			<-c.slots
			wait = pause
		default:
			registrations, index, err = c.fetch(ctx, s, 0)
		}
		c.mu.Lock()
		if err != nil && ctx.Err() == nil && !e.known && !e.failing {
			c.complain(s, err)
		}
		if e.failing = err != nil; e.failing {
			wait = retryPause
		} else if !e.known || !slices.Equal(e.registrations, registrations) {
			e.registrations, e.known, c.unsaved = registrations, true, true
		}
		c.mu.Unlock()
		tried()
		time.Sleep(wait)
	}
}

// complain logs a failure now and then, since jobs choose how many names fail.
func (c *services) complain(s service, err error) {
	if time.Since(c.complained) > complainEvery {
		c.complained = time.Now()
		slog.Error("cannot read a service", "namespace", s.namespace, "service", s.name, "err", err)
	}
}

// fetch waits for a change after an index, unless that is 0.
func (c *services) fetch(ctx context.Context, s service, after uint64) (all []store.Registration, index uint64, err error) {
	limit := patience
	if after > 0 {
		limit += longPoll + longPoll/16 // the servers add up to a sixteenth
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	c.requests.Add(1)
	found, meta, err := c.nomad.Get(s.name, (&api.QueryOptions{Namespace: s.namespace, WaitIndex: after, WaitTime: longPoll}).WithContext(ctx))
	if err != nil {
		return nil, 0, err
	}
	for _, r := range found {
		all = append(all, store.Registration{Allocation: r.AllocID, Address: r.Address, Port: uint16(r.Port)})
	}
	return all, max(meta.LastIndex, 1), nil
}

// tidy forgets what nobody asks for, and stores the rest for a run that starts while the servers are away.
func (c *services) tidy() {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	for asker, limit := range c.limits {
		if limit.Tokens() >= newBurst {
			delete(c.limits, asker)
		}
	}
	var all []store.Service
	for s, e := range c.entries {
		switch precious := e.known && e.failing || e.tried == nil; {
		case !precious && time.Since(e.asked) > forgetAfter:
			c.remove(s)
		case e.known:
			all = append(all, store.Service{Namespace: s.namespace, Name: s.name, Registrations: e.registrations})
		}
	}
	unsaved := c.unsaved
	c.unsaved = false
	c.mu.Unlock()
	if !unsaved {
		return
	}
	if err := store.SaveServices(all); err != nil {
		slog.Error("cannot store the services", "err", err)
	}
}
