package node

import (
	"context"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
)

// Watch is the watcher: the loop with no cluster. It calls ready once it has repaired
// the host and set up the installed networks, and returns when ctx ends.
func Watch(ctx context.Context, report Report, logDrop func(line string), ready func()) error {
	l := New(Options{Name: daemon.Watcher, Report: report, LogDrop: logDrop})
	l.addNetworks()
	l.Add(Task{Name: "ready", Needs: []string{networksTask}, Run: func() error {
		ready()
		return nil
	}})
	l.ResumeDockerJobs()
	return l.Run(ctx)
}
