package kube

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// status is what the agent says of itself, in its log and over HTTP.
type status struct {
	mesh *mesh.Mesh

	mu sync.Mutex
	// waiting is why the agent has not begun its tasks, or empty.
	waiting string
	tasks   map[string]taskStatus
	figures figures
}

type taskStatus struct {
	runs, failures int
	spent          time.Duration
	// problem is empty if the last run succeeded.
	problem string
}

type figures struct{ nodes, pods, policies, repairs int }

func (s *status) update(change func(*figures)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.figures)
}

func (s *status) wait(reason string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if reason != s.waiting && reason != "" {
		slog.Info("not ready", "reason", reason)
	} else if reason != s.waiting {
		slog.Info("following the cluster", "nodes", s.figures.nodes, "pods", s.figures.pods, "policies", s.figures.policies)
	}
	s.waiting = reason
}

// run runs a task and reports whether it succeeded. A problem that lasts is logged once.
func (s *status) run(name string, task func() error) bool {
	began := time.Now()
	err := task()
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.tasks[name]
	before := t.problem
	t.runs, t.spent, t.problem = t.runs+1, t.spent+time.Since(began), ""
	if err != nil {
		const longest = 1000 // a lost uplink fails every route
		t.failures, t.problem = t.failures+1, fmt.Sprintf("%.*s", longest, journal.OneLine(err.Error()))
	}
	if t.problem != before && err != nil {
		slog.Error("failed, and will try again", "task", name, "err", t.problem)
	} else if t.problem != before {
		slog.Info("recovered", "task", name)
	}
	if s.tasks == nil {
		s.tasks = map[string]taskStatus{}
	}
	s.tasks[name] = t
	return err == nil
}

// problems needs the lock.
func (s *status) problems() []string {
	var problems []string
	if s.waiting != "" {
		problems = append(problems, s.waiting)
	}
	for _, name := range slices.Sorted(maps.Keys(s.tasks)) {
		if problem := s.tasks[name].problem; problem != "" {
			problems = append(problems, name+": "+problem)
		}
	}
	return problems
}

func (s *status) serve(ctx context.Context, address string) error {
	if address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("%w; give --listen another port, and the readiness probe too", err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		s.mu.Lock()
		problems := s.problems()
		s.mu.Unlock()
		if problems != nil {
			http.Error(w, strings.Join(problems, "\n"), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		page, err := attach.With(metrics.Collect)
		if err != nil {
			slog.Error("cannot read the host's metrics", "err", err)
			page = &metrics.Page{}
		}
		s.collect(page)
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		_, _ = io.WriteString(w, page.String())
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	go func() { _ = server.Serve(listener) }() // which ends only with the Close above
	return nil
}

// collect adds the agent's own metrics to page.
func (s *status) collect(page *metrics.Page) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.figures
	page.Metric("agent_info", metrics.Gauge, "The agent's release.").Add(1, "version", version.Version)
	page.Metric("agent_ready", metrics.Gauge, "Whether the node is in step with the cluster as last heard.").Add(float64(1 - min(len(s.problems()), 1)))
	objects := page.Metric("agent_objects", metrics.Gauge, "Objects that the agent holds.")
	objects.Add(float64(f.nodes), "kind", "node")
	objects.Add(float64(f.pods), "kind", "pod")
	objects.Add(float64(f.policies), "kind", "networkpolicy")
	s.mesh.Collect(page)
	page.Metric("agent_repairs_total", metrics.Counter, "Faults mended in the plugin's rules and links.").Add(float64(f.repairs))
	runs := page.Metric("agent_task_runs_total", metrics.Counter, "Runs of each task.")
	failures := page.Metric("agent_task_failures_total", metrics.Counter, "Runs that failed.")
	seconds := page.Metric("agent_task_seconds_total", metrics.Counter, "Time spent in each task.")
	for _, name := range slices.Sorted(maps.Keys(s.tasks)) {
		t := s.tasks[name]
		runs.Add(float64(t.runs), "task", name)
		failures.Add(float64(t.failures), "task", name)
		seconds.Add(t.spent.Seconds(), "task", name)
	}
}
