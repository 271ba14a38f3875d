package docker

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

func serve(t *testing.T, handler http.HandlerFunc) {
	t.Helper()
	socket := filepath.Join(t.TempDir(), "sock")
	t.Setenv("DOCKER_HOST", "unix://"+socket)
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: handler}
	t.Cleanup(func() { server.Close() })
	go func() { _ = server.Serve(listener) }()
}

func inspected(id string, running bool, second int, mode string) string {
	// The padding is more than a server sends in one piece to an HTTP/1.1 client.
	return fmt.Sprintf(`{"Id": %[1]q, "Name": "/%[1]s", "State": {"Running": %t, "StartedAt": "2026-01-01T00:00:%02d.5Z"},
		"HostConfig": {"NetworkMode": %q}, "NetworkSettings": {"SandboxKey": "/ns/%[1]s"}%[5]s}`, id, running, second, mode, strings.Repeat(" ", 1<<16))
}

func TestInspect(t *testing.T) {
	pause := inspected("pause", true, 10, "none")
	for _, tc := range []struct {
		name, pause, task string
		want              Allocation
	}{
		{"removed", "", "", Allocation{}},
		{"stopped", inspected("pause", false, 10, "none"), "", Allocation{Exists: true}},
		{"a task that has just gone", pause, "", Allocation{Exists: true, Sandbox: "/ns/pause"}},
		{"a task inside", pause, inspected("task", true, 11, "container:pause"), Allocation{Exists: true, Sandbox: "/ns/pause", Tasks: []string{"task"}}},
		{"a task on the host's network", pause, inspected("task", true, 9, "host"), Allocation{Exists: true, Sandbox: "/ns/pause"}},
		{"a task from before a restart", pause, inspected("task", true, 9, "container:pause"), Allocation{Exists: true, Sandbox: "/ns/pause", Stranded: []string{"task"}}},
		{"a task of another pause container", pause, inspected("task", true, 11, "container:first"), Allocation{Exists: true, Sandbox: "/ns/pause", Stranded: []string{"task"}}},
		{"a task that asks for a VPN's network", pause, inspected("task", true, 9, "container:vpn"), Allocation{Exists: true, Sandbox: "/ns/pause"}},
		{"a task alone", "", inspected("task", true, 11, "container:first"), Allocation{Stranded: []string{"task"}}},
	} {
		serve(t, func(w http.ResponseWriter, r *http.Request) {
			answer := map[string]string{
				"/containers/nomad_init_a/json": tc.pause, "/containers/task/json": tc.task, "/containers/json": `[{"Id": "pause"}, {"Id": "task"}]`,
				"/containers/vpn/json": inspected("vpn", true, 1, "bridge"),
			}[r.URL.Path]
			if answer == "" {
				w.WriteHeader(http.StatusNotFound)
			}
			fmt.Fprint(w, answer)
		})
		got, err := Inspect("a", time.Now().Add(time.Minute))
		if diff := cmp.Diff(tc.want, got); diff != "" || err != nil {
			t.Errorf("%s: %v\n%s", tc.name, err, diff)
		}
	}
}

// No failure may pass for "the container is gone".
func TestInspectFails(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"hangs":     func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
		"refuses":   func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "denied", http.StatusForbidden) },
		"cuts off":  func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"Id": "pa`) },
		"hangs up":  func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"lacks API": http.NotFound,
	} {
		serve(t, handler)
		if got, err := Inspect("a", time.Now().Add(200*time.Millisecond)); err == nil {
			t.Errorf("a dockerd that %s gave %+v", name, got)
		}
	}
}

func TestInspectAllGetsPastOneThatFails(t *testing.T) {
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/containers/nomad_init_hangs/json":
			<-r.Context().Done()
		case "/containers/nomad_init_fails/json":
			w.WriteHeader(http.StatusInternalServerError)
		case "/containers/json":
			fmt.Fprint(w, "[]")
		default:
			fmt.Fprint(w, inspected("pause", true, 10, "none"))
		}
	})
	ids := append([]string{"hangs", "fails"}, slices.Repeat([]string{"well"}, 3*askers)...)
	answers := InspectAll(ids, 3*time.Second)
	for i, id := range ids {
		if got, well := answers[i], id == "well"; got.Exists != well || (got.Err == nil) != well {
			t.Errorf("allocation %d, %q: %+v", i, id, got)
		}
	}
}

func TestInspectAllWaitsOnceForADockerdThatHangs(t *testing.T) {
	var asked atomic.Int32
	serve(t, func(_ http.ResponseWriter, r *http.Request) {
		asked.Add(1)
		<-r.Context().Done()
	})
	answers := InspectAll(make([]string, 3*askers), 200*time.Millisecond)
	if slices.ContainsFunc(answers, func(a Answer) bool { return a.Err == nil }) || asked.Load() > askers {
		t.Errorf("%d questions gave %+v", asked.Load(), answers)
	}
}
