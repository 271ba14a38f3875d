package node

import (
	"slices"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
)

func TestBackoffGrowsOnlyOverWhatKeepsComingBack(t *testing.T) {
	theirs, lost := drift.Fault{Text: "theirs", Added: true}, drift.Fault{Text: "lost"}
	start := time.Now()
	pauses := func(r *recurrence, f drift.Fault, gap time.Duration) (seconds []int) {
		now := start
		for range 6 {
			_ = r.note([]drift.Fault{f}, now)
			seconds = append(seconds, int(r.pause.Seconds()))
			now = now.Add(r.pause + gap)
		}
		return seconds
	}
	var r recurrence
	if got := pauses(&r, theirs, time.Second); !slices.Equal(got, []int{0, 0, 0, 2, 4, 8}) {
		t.Errorf("against another program, the pauses are %v", got)
	}
	if !r.delays(theirs, start) || r.delays(lost, start) || r.delays(theirs, r.until) {
		t.Error("a backoff must delay its own fault until it ends, and no other")
	}
	if got := pauses(&recurrence{}, theirs, 2*forgetAfter); slices.Max(got) > 0 {
		t.Errorf("over a fault that comes now and then, the pauses are %v", got)
	}
	if got := pauses(&recurrence{}, lost, 0); slices.Max(got) > 0 {
		t.Errorf("over a loss, the pauses are %v", got)
	}
}
