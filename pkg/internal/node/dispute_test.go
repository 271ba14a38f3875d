package node

import (
	"slices"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
)

func TestTrucesGrowOnlyOverWhatKeepsComingBack(t *testing.T) {
	mend := func() error { return nil }
	theirs, lost := drift.Fault{Text: "theirs", Added: true, Mend: mend}, drift.Fault{Text: "lost", Mend: mend}
	truces := func(d *dispute, f drift.Fault, gap time.Duration) (seconds []int) {
		now := time.Now()
		for range 6 {
			_ = d.note([]drift.Fault{f}, now)
			seconds = append(seconds, int(d.truce.Seconds()))
			now = now.Add(d.truce + gap)
		}
		return seconds
	}
	var d dispute
	if got := truces(&d, theirs, time.Second); !slices.Equal(got, []int{0, 0, 0, 2, 4, 8}) {
		t.Errorf("in a fight, the truces are %v", got)
	}
	if !d.covers([]drift.Fault{theirs, {Text: "has no mend"}}) || d.covers([]drift.Fault{theirs, lost}) {
		t.Error("a truce must cover the fault in dispute, and no other")
	}
	if got := truces(&dispute{}, theirs, 2*calm); slices.Max(got) > 0 {
		t.Errorf("over a fault that comes now and then, the truces are %v", got)
	}
	if got := truces(&dispute{}, lost, 0); slices.Max(got) > 0 {
		t.Errorf("over a loss, the truces are %v", got)
	}
}
