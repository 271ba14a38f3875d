// Package monitor is what an agent shows of its loop: the log, /readyz and
// /metrics. The plugin must not link it.
package monitor

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/node"
	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
)

// Loop is an event loop that logs its repairs and its status, and can serve them.
type Loop struct {
	*node.Loop
	repairs atomic.Int64
	clients atomic.Pointer[[]netip.Prefix]
}

// New returns the loop of an agent.
func New(name daemon.Name) *Loop {
	l := &Loop{}
	l.Admit(nil)
	l.Loop = node.New(node.Options{Name: name, Report: l.logRepair, LogDrop: logDrop, StatusChanged: logStatus})
	return l
}

func (l *Loop) logRepair(done attach.Repaired, err error) {
	l.repairs.Add(int64(len(done.Mended)))
	for _, inputs := range done.Applied {
		slog.Info("applied", "inputs", inputs)
	}
	if len(done.Mended) > 0 {
		slog.Info("mended", "found", drift.Summary(done.Mended), "did", strings.Join(drift.Actions(done.Mended), "; "))
	}
	if err != nil {
		slog.Error("repair failed", "err", err)
	}
}

func logDrop(line string) { slog.Info("policy", "drop", line) }

func logStatus(before, after daemon.Status) {
	for _, problem := range after.Problems {
		if problem != daemon.Starting && !slices.Contains(before.Problems, problem) {
			slog.Error("not ready, and will try again", "reason", problem)
		}
	}
	if before.Problems != nil && after.Problems == nil {
		slog.Info("ready")
	}
	for name, w := range after.Warnings {
		if before.Warnings[name].Message != w.Message {
			slog.Error(w.Message, "effect", w.Effect, "remedy", w.Remedy)
		}
	}
	for name, w := range before.Warnings {
		if _, lasts := after.Warnings[name]; !lasts {
			slog.Info("recovered", "from", w.Message)
		}
	}
}

// Server says where an agent serves, and what. Collect is called from any goroutine.
type Server struct {
	// Address is empty for none.
	Address string
	// Collect adds the agent's own metrics to those of the host and the loop.
	Collect func(*metrics.Page)
}

// Admit says who may read the metrics, which name workloads and count their
// traffic: the cluster's nodes and workloads. The node itself always may.
func (l *Loop) Admit(clients []netip.Prefix) { l.clients.Store(&clients) }

func (l *Loop) admits(r *http.Request) bool {
	remote, _ := netip.ParseAddrPort(r.RemoteAddr) // the zero value matches nothing
	client := remote.Addr().Unmap().WithZone("")
	local := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if client.IsLoopback() || client == ipconv.Addr(local.IP) {
		return true
	}
	return ipconv.Contains(*l.clients.Load(), client)
}

// Serve starts to answer /readyz and /metrics, until ctx ends.
func (l *Loop) Serve(ctx context.Context, s Server) error {
	if s.Address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", s.Address)
	if err != nil {
		return fmt.Errorf("%w; give --listen another port, and the readiness probe too", err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		switch problems := l.Status().Problems; {
		case problems == nil:
			fmt.Fprintln(w, "ok")
		case l.admits(r):
			http.Error(w, strings.Join(problems, "\n"), http.StatusServiceUnavailable)
		default:
			http.Error(w, "not ready", http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if !l.admits(r) {
			http.Error(w, r.RemoteAddr+" is outside the cluster; to let it read the metrics, give the agent --ingress-cidr", http.StatusForbidden)
			return
		}
		page, err := attach.With(metrics.Collect)
		if err != nil {
			slog.Error("cannot read the host's metrics", "err", err)
			page = &metrics.Page{}
		}
		l.collect(page)
		s.Collect(page)
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		_, _ = io.WriteString(w, page.String())
	})
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	go func() { _ = server.Serve(listener) }() // which ends only with the Close above
	return nil
}

func (l *Loop) collect(page *metrics.Page) {
	status, stats := l.Status(), l.Stats()
	_, lost := status.Warnings[daemon.LostAPI]
	page.Metric("agent_info", metrics.Gauge, "The agent's release.").Add(1, "version", status.Version)
	page.Metric("agent_ready", metrics.Gauge, "Whether the node is in step with the cluster as last heard.").Add(flag(status.Problems == nil))
	page.Metric("agent_api_connected", metrics.Gauge, "Whether the agent hears the cluster's API.").Add(flag(!lost))
	page.Metric("agent_repairs_total", metrics.Counter, "Faults mended in the plugin's rules and links.").Add(float64(l.repairs.Load()))
	runs := page.Metric("agent_task_runs_total", metrics.Counter, "Runs of each task.")
	failures := page.Metric("agent_task_failures_total", metrics.Counter, "Runs that failed.")
	seconds := page.Metric("agent_task_seconds_total", metrics.Counter, "Time spent in each task.")
	for _, name := range slices.Sorted(maps.Keys(stats)) {
		t := stats[name]
		runs.Add(float64(t.Runs), "task", name)
		failures.Add(float64(t.Failures), "task", name)
		seconds.Add(t.Spent.Seconds(), "task", name)
	}
}

func flag(set bool) float64 {
	if set {
		return 1
	}
	return 0
}
