package drops

import (
	"net/netip"
	"time"
)

// period is how long a connection is not shown again, and what Limits count over.
const period = time.Minute

// Limits bounds the connections shown in a minute. The kernel has a limit of its own.
type Limits struct {
	// PerClient keeps one scan from using up All.
	All, PerClient int
}

// budget picks the connections to show.
type budget struct {
	Limits
	ends      time.Time
	shown     map[connection]bool
	perClient map[netip.Addr]int
	// leftOut counts the packets that were over the limits.
	leftOut uint64
}

// admit reports false for a retry too, which is not counted as left out.
func (b *budget) admit(c connection, now time.Time) bool {
	if now.After(b.ends) {
		b.ends, b.shown, b.perClient = now.Add(period), map[connection]bool{}, map[netip.Addr]int{}
	}
	if b.shown[c] {
		return false
	}
	if len(b.shown) >= b.All || b.perClient[c.client.Addr()] >= b.PerClient {
		b.leftOut++
		return false
	}
	b.shown[c] = true
	b.perClient[c.client.Addr()]++
	return true
}
