package node

import (
	"cmp"
	"os"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
)

// askEvery is how often Docker is asked about the allocations that wait. dockerd
// mounts their namespaces well before it answers, so no event marks the moment.
const askEvery = time.Second

// spareFor is how long an allocation keeps its addresses with no pause container. Nomad
// removes one that is stopped before it makes the next.
const spareFor = time.Minute

const dockerTask = "docker"

// ResumeDockerJobs adds the task that attaches the namespaces that Docker makes
// again for Nomad. Call it before Run.
//
// The task runs when a mount changes. The veth is no guide: a closing socket can keep
// the old namespace, and the veth with it, for minutes after Docker has unmounted it.
func (l *Loop) ResumeDockerJobs() {
	r := &resumer{loop: l, reporter: reporter{report: l.options.Report}, waiting: true}
	l.Add(Task{Name: dockerTask, Run: r.resume, Needs: []string{RepairTask}, Background: true})
	l.Listen(func(event Event) {
		if _, mounted := event.(Mount); mounted {
			l.RequestAfter(settle, dockerTask)
		}
	})
}

type resumer struct {
	loop     *Loop
	reporter reporter
	waiting  bool
	// gone says since when each allocation has had no pause container.
	gone map[string]time.Time
}

// round returns the judge of one round of questions, asked at now. An allocation
// that the judge does not hear of has a pause container again, and is forgotten.
func (r *resumer) round(now time.Time) (spare func(name string) bool) {
	earlier := r.gone
	r.gone = map[string]time.Time{}
	return func(name string) bool {
		r.gone[name] = cmp.Or(earlier[name], now)
		return now.Sub(r.gone[name]) < spareFor
	}
}

// resume reports its own failures, since a dockerd that is down makes no daemon unready.
func (r *resumer) resume() error {
	if _, err := os.Stat(docker.Socket()); err == nil || r.waiting {
		resumed, err := attach.With(func(h *attach.Host) (attach.Resumed, error) { return h.Resident().Resume(r.round(time.Now())) })
		r.reporter.tell(attach.Repaired{Mended: resumed.Mended}, err)
		r.waiting = resumed.Waiting > 0 || err != nil
	}
	if r.waiting {
		r.loop.RequestAfter(askEvery, dockerTask)
	}
	return nil
}
