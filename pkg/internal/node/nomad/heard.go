package nomad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
)

// heard is the Variables as the servers last gave them. Any goroutine may use it.
type heard struct {
	mu   sync.Mutex
	view view
	// listed has the prefixes that have been listed once, and failing those whose last list failed.
	listed  map[string]bool
	failing map[string]error
	// whole is closed once every prefix has been listed.
	whole chan struct{}
}

// view is the cluster at one moment. Its maps go by path, and what they point to never changes.
type view struct {
	// whole says that every prefix has been listed. Nothing may be concluded from less.
	whole bool
	// clients has every client with its allocations, this one included.
	clients map[string]*client
	// unreadable has the other Variables among the subnets.
	unreadable map[string]error
	policies   map[string]*api.Variable
}

func newHeard() *heard {
	return &heard{
		view:   view{clients: map[string]*client{}, unreadable: map[string]error{}, policies: map[string]*api.Variable{}},
		listed: map[string]bool{}, failing: map[string]error{}, whole: make(chan struct{}),
	}
}

// now returns a view that later changes leave as it is.
func (h *heard) now() view {
	h.mu.Lock()
	defer h.mu.Unlock()
	return view{len(h.listed) == shards+1, maps.Clone(h.view.clients), maps.Clone(h.view.unreadable), maps.Clone(h.view.policies)}
}

// take notes what a watch has delivered, and reports whether it ends a failure or is its first.
func (h *heard) take(prefix string, changed map[string]*api.Variable, err error) (resumed bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		h.failing[prefix] = err
		return false
	}
	resumed = !h.listed[prefix] || h.failing[prefix] != nil
	if !h.listed[prefix] && len(h.listed) == shards {
		close(h.whole)
	}
	h.listed[prefix] = true
	delete(h.failing, prefix)
	for path, v := range changed {
		delete(h.view.clients, path)
		delete(h.view.unreadable, path)
		delete(h.view.policies, path)
		if v != nil {
			h.view.add(v)
		}
	}
	return resumed
}

func (v view) add(variable *api.Variable) {
	if strings.HasPrefix(variable.Path, policyRoot) {
		v.policies[variable.Path] = variable
	} else if c, err := decode(variable); err != nil {
		v.unreadable[variable.Path] = err
	} else {
		v.clients[variable.Path] = &c
	}
}

// failure returns why some prefix cannot be listed, or nil.
func (h *heard) failure() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.failing) == 0 {
		return nil
	}
	return h.failing[slices.Min(slices.Collect(maps.Keys(h.failing)))]
}

// others returns the clients but the one at path, oldest first.
func (v view) others(path string) []*client {
	all := slices.DeleteFunc(slices.Collect(maps.Values(v.clients)), func(c *client) bool { return c == v.clients[path] })
	slices.SortFunc(all, func(a, b *client) int { return cmp.Or(a.Since.Compare(b.Since), a.Subnets[0].Compare(b.Subnets[0])) })
	return all
}

// follow keeps a.heard up to date until ctx ends.
func (a *agent) follow(ctx context.Context) {
	start := func(prefix string, tasks ...string) {
		go (&watch{servers: a.servers, prefix: prefix}).run(ctx, func(changed map[string]*api.Variable, err error) {
			if a.heard.take(prefix, changed, err) {
				a.loop.Request(taskClaim, taskPeers, taskPolicy)
			} else if len(changed) > 0 {
				a.loop.Request(tasks...)
			}
			a.loop.Request(taskServers)
		})
	}
	start(policyRoot, taskPolicy)
	for shard := range uint32(shards) {
		start(shardPrefix(shard), taskPeers)
	}
}

// reportServers warns while the servers cannot be heard. It leaves the agent ready, since its jobs run on.
func (a *agent) reportServers() error {
	var warning *daemon.Warning
	if err := a.heard.failure(); err != nil {
		warning = &daemon.Warning{
			Message: fmt.Sprintf("the agent cannot hear Nomad's servers: %v", err),
			Effect:  "running jobs keep their traffic and their policy, and changes do not pass between this client and the others",
			Remedy:  "check this client's connection to the servers, and the job's ACL policy",
		}
	}
	a.loop.Warn(daemon.LostAPI, warning)
	return nil
}

// awaitCluster waits until there is a cluster to go by: the stored one, or the servers'.
func (a *agent) awaitCluster(ctx context.Context) error {
	if a.claim.Load() != nil {
		return nil
	}
	select {
	case <-a.heard.whole:
		return nil
	case <-ctx.Done():
	case <-time.After(patience / 2):
	}
	return fmt.Errorf("waiting for Nomad's servers: %w", cmp.Or(a.heard.failure(), errors.New("they have not answered yet")))
}
