package node

import (
	"maps"
	"os"
	"reflect"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// TaskStats counts the runs of a task.
type TaskStats struct {
	Runs, Failures int
	Spent          time.Duration
}

// Stats returns the counts of each task, by its name.
func (l *Loop) Stats() map[string]TaskStats {
	l.mu.Lock()
	defer l.mu.Unlock()
	stats := map[string]TaskStats{}
	for _, t := range l.tasks {
		stats[t.Name] = t.TaskStats
	}
	return stats
}

// Warn shows a fault in the status, and so in doctor, without making the daemon
// unready. It replaces the last warning of that name, and nil withdraws it.
func (l *Loop) Warn(name string, warning *daemon.Warning) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if warning == nil {
		delete(l.warnings, name)
	} else {
		l.warnings[name] = *warning
	}
	l.wakeUp()
}

// Status returns what the daemon says of itself.
func (l *Loop) Status() daemon.Status {
	l.mu.Lock()
	defer l.mu.Unlock()
	status := daemon.Status{Name: l.options.Name, Version: version.Version, PID: os.Getpid(), Started: l.started, Warnings: maps.Clone(l.warnings)}
	starting := false
	for _, t := range l.tasks {
		starting = starting || !t.succeeded
		if t.problem != "" {
			status.Problems = append(status.Problems, t.Name+": "+t.problem)
		}
	}
	if starting && status.Problems == nil {
		status.Problems = []string{daemon.Starting}
	}
	return status
}

func (l *Loop) publish() {
	status := l.Status()
	_ = l.publisher.Publish(status) // a full /run is no reason to stop mending, and doctor reports it
	if l.options.StatusChanged != nil && !reflect.DeepEqual(status, l.published) {
		l.options.StatusChanged(l.published, status)
	}
	l.published = status
}
