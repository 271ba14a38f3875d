package doctor

import (
	"maps"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
)

// agents passes on what the running agents say of themselves.
func (e *exam) agents() []Finding {
	running, err := daemon.Running()
	e.failed(err)
	var found []Finding
	for _, status := range running {
		for _, problem := range status.Problems {
			if problem != daemon.Starting {
				found = append(found, Finding{
					Check: "agent", Severity: Fault, Message: "the " + string(status.Name) + " is not ready: " + problem,
					Effect: "that part of the host is not in step with its inputs", Remedy: "remove the cause; it tries again by itself",
				})
			}
		}
		for _, name := range slices.Sorted(maps.Keys(status.Warnings)) {
			found = append(found, warned(status.Warnings[name]))
		}
	}
	return slices.Concat(fold(found), e.stoppedAgent(), e.stoppedNomadAgent())
}

func warned(w daemon.Warning) Finding {
	f := Finding{Check: "agent", Severity: Fault, Message: w.Message, Effect: w.Effect, Remedy: w.Remedy}
	if w.Minor {
		f.Severity = Note
	}
	if w.Command != nil {
		f.Commands = []string{shell(w.Command...)}
	}
	return f
}
