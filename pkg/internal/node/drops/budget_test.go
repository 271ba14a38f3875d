package drops

import (
	"net/netip"
	"testing"
	"time"
)

func TestBudget(t *testing.T) {
	b, start := budget{Limits: Limits{All: 3, PerClient: 2}}, time.Now()
	for i, step := range []struct {
		client  string
		after   time.Duration
		shown   bool
		leftOut uint64
	}{
		{"10.0.0.1:1", 0, true, 0},
		{"10.0.0.1:1", time.Second, false, 0},
		{"10.0.0.1:2", time.Second, true, 0},
		{"10.0.0.1:3", time.Second, false, 1},
		{"10.0.0.2:1", time.Second, true, 1},
		{"10.0.0.3:1", time.Second, false, 2},
		{"10.0.0.1:1", period + time.Second, true, 2},
	} {
		if shown := b.admit(connection{client: netip.MustParseAddrPort(step.client)}, start.Add(step.after)); shown != step.shown || b.leftOut != step.leftOut {
			t.Errorf("step %d: shown is %t with %d left out, want %+v", i, shown, b.leftOut, step)
		}
	}
}
