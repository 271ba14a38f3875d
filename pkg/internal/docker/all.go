package docker

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
)

// askers is how many allocations are asked about at once.
const askers = 8

var errStopped = errors.New("dockerd is not running")

// An Answer is the outcome of one Inspect.
type Answer struct {
	Allocation
	Err error
}

// InspectAll describes each of some allocations, in their order, and gives dockerd
// wait for each. A container that hangs costs no other its answer, and a dockerd
// that hangs is waited for once. It never starts a dockerd that was stopped.
func InspectAll(ids []string, wait time.Duration) []Answer {
	if len(ids) == 0 {
		return nil
	}
	if startsWhenAsked() {
		return slices.Repeat([]Answer{{Err: errStopped}}, len(ids))
	}
	answers, next := make([]Answer, len(ids)), make(chan int, len(ids))
	for i := range ids {
		next <- i
	}
	close(next)
	var asking sync.WaitGroup
	for range askers {
		asking.Go(func() {
			for i := range next {
				answers[i].Allocation, answers[i].Err = Inspect(ids[i], time.Now().Add(wait))
				if errors.Is(answers[i].Err, os.ErrDeadlineExceeded) {
					return
				}
			}
		})
	}
	asking.Wait()
	for i := range next { // every asker has given up
		answers[i].Err = os.ErrDeadlineExceeded
	}
	return answers
}

// startsWhenAsked reports whether only systemd can be listening on the socket. After
// "systemctl stop docker" it goes on doing so, and starts dockerd for whoever connects.
func startsWhenAsked() bool {
	if _, err := os.Stat("/run/systemd/system"); err != nil || filepath.Base(Socket()) != filepath.Base(usualSocket) {
		return false
	}
	return !slices.ContainsFunc(procs.All(), func(p procs.Process) bool { return strings.HasPrefix(p.Program(), "dockerd") })
}
