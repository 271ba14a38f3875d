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

	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// status is what the agent says of itself, in its log and over HTTP.
type status struct {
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

type figures struct{ nodes, pods, policies, directRoutes, tunnelRoutes, repairs int }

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
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		_, _ = io.WriteString(w, s.metrics())
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	go func() { _ = server.Serve(listener) }() // which ends only with the Close above
	return nil
}

func (s *status) metrics() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var out strings.Builder
	metric := func(name, kind, help string, samples map[string]any) {
		fmt.Fprintf(&out, "# HELP gangway_agent_%[1]s %[3]s\n# TYPE gangway_agent_%[1]s %[2]s\n", name, kind, help)
		for _, labels := range slices.Sorted(maps.Keys(samples)) {
			fmt.Fprintf(&out, "gangway_agent_%s%s %v\n", name, labels, samples[labels])
		}
	}
	ready := 1 - min(len(s.problems()), 1)
	runs, failures, seconds := map[string]any{}, map[string]any{}, map[string]any{}
	for name, t := range s.tasks {
		labels := fmt.Sprintf("{task=%q}", name)
		runs[labels], failures[labels], seconds[labels] = t.runs, t.failures, t.spent.Seconds()
	}
	f := s.figures
	metric("info", "gauge", "The agent's release.", map[string]any{fmt.Sprintf("{version=%q}", version.Version): 1})
	metric("ready", "gauge", "Whether the node is in step with the cluster as last heard.", map[string]any{"": ready})
	metric("objects", "gauge", "Objects that the agent holds.", map[string]any{`{kind="node"}`: f.nodes, `{kind="pod"}`: f.pods, `{kind="networkpolicy"}`: f.policies})
	metric("routes", "gauge", "Routes to other nodes.", map[string]any{`{via="link"}`: f.directRoutes, `{via="tunnel"}`: f.tunnelRoutes})
	metric("repairs_total", "counter", "Faults mended in the plugin's rules and links.", map[string]any{"": f.repairs})
	metric("task_runs_total", "counter", "Runs of each task.", runs)
	metric("task_failures_total", "counter", "Runs that failed.", failures)
	metric("task_seconds_total", "counter", "Time spent in each task.", seconds)
	return out.String()
}
