package node

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
)

// askEvery is how often Docker is asked about the allocations that wait. dockerd
// mounts their namespaces well before it answers, so no event marks the moment.
const askEvery = time.Second

// spareFor is how long an allocation keeps its addresses with no pause container. Nomad
// removes one that is stopped before it makes the next.
const spareFor = time.Minute

// Docker attaches the namespaces that Docker makes again for Nomad, until ctx ends.
// It runs beside Run, so that a dockerd that hangs holds up no repair.
//
// It sleeps until a mount changes. The veth is no guide: a closing socket can keep
// the old namespace, and the veth with it, for minutes after Docker has unmounted it.
func Docker(ctx context.Context, report Report) error {
	// os.Open would give the file to Go's own poller, which would take its events.
	mounts, err := unix.Open("/proc/self/mounts", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("watch the mounts", err)
	}
	defer func() { _ = unix.Close(mounts) }()
	ended, end, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ended.Close()
	context.AfterFunc(ctx, func() { end.Close() })

	waits := []unix.PollFd{{Fd: int32(ended.Fd()), Events: unix.POLLIN}, {Fd: int32(mounts), Events: unix.POLLPRI}}
	for r := (resumer{report: report, waiting: true}); ctx.Err() == nil; time.Sleep(gather) {
		var limit *unix.Timespec
		if r.resume(); r.waiting {
			limit = new(unix.NsecToTimespec(askEvery.Nanoseconds()))
		}
		if _, err := unix.Ppoll(waits, limit, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("wait for mounts", err)
		}
	}
	return nil
}

type resumer struct {
	report  Report
	waiting bool
	// failure is the last that was reported, which is not repeated every second.
	failure string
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

func (r *resumer) resume() {
	if _, err := os.Stat(docker.Socket()); err != nil && !r.waiting {
		return
	}
	resumed, err := attach.With(func(h *attach.Host) (attach.Resumed, error) { return h.Resume(r.round(time.Now())) })
	r.waiting = resumed.Waiting > 0 || err != nil
	switch {
	case err == nil:
		r.failure = ""
	case err.Error() == r.failure:
		err = nil
	default:
		r.failure = err.Error()
	}
	if len(resumed.Mended) > 0 || err != nil {
		r.report(resumed.Mended, err)
	}
}
