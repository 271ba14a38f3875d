package node

import (
	"testing"
	"time"
)

func TestAllocationIsSparedUntilItHasStayedGone(t *testing.T) {
	var r resumer
	start := time.Now()
	spare := r.round(start)
	if !spare("stays") || !spare("returns") {
		t.Error("one that has only just gone is not spared")
	}
	if !r.round(start.Add(spareFor - time.Second))("stays") {
		t.Error("one is not spared for the whole time")
	}
	spare = r.round(start.Add(spareFor))
	if spare("stays") {
		t.Error("one that has stayed gone is still spared")
	}
	if !spare("returns") {
		t.Error("one that came back, and has gone again, is not spared afresh")
	}
}
