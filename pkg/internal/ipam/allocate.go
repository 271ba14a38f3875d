package ipam

import (
	"iter"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// Next returns the first address with no lease after the one last given from
// set, which is the index-th of its network. Going round keeps a freed address
// unused for as long as can be. It passes over reserved.
//
// It is fresh unless the search started over from the set's beginning. The
// address is zero if the set is full.
func (l *Leases) Next(index int, set config.RangeSet, reserved ...netip.Addr) (addr netip.Addr, fresh bool) {
	text, _ := os.ReadFile(l.cursorPath(index))
	cursor, _ := netip.ParseAddr(string(text))
	for addr, fresh := range round(set, cursor) {
		if !slices.Contains(reserved, addr) && !l.Taken(addr) {
			return addr, fresh
		}
	}
	return netip.Addr{}, false
}

// Advance notes addr as the address last given from the index-th set.
func (l *Leases) Advance(index int, addr netip.Addr) error {
	return overwrite(l.cursorPath(index), []byte(addr.String()))
}

func (l *Leases) cursorPath(index int) string {
	return filepath.Join(string(l.Folder), cursorPrefix+strconv.Itoa(index))
}

// round yields each address of set but its gateways once, starting after
// cursor, along with whether it comes before the wrap to the beginning.
func round(set config.RangeSet, cursor netip.Addr) iter.Seq2[netip.Addr, bool] {
	return func(yield func(netip.Addr, bool) bool) {
		walk := func(from, to netip.Addr, fresh bool) bool {
			for addr := from; addr.IsValid() && addr.Compare(to) <= 0; addr = addr.Next() {
				isGateway := slices.ContainsFunc(set, func(r config.Range) bool { return r.Gateway == addr })
				if !isGateway && !yield(addr, fresh) {
					return false
				}
			}
			return true
		}
		at := slices.IndexFunc(set, func(r config.Range) bool { return r.Contains(cursor) })
		if at >= 0 && !walk(cursor.Next(), set[at].End, true) {
			return
		}
		for _, r := range set[at+1:] {
			if !walk(r.Start, r.End, at >= 0) {
				return
			}
		}
		for i, r := range set[:at+1] {
			if i == at {
				r.End = cursor
			}
			if !walk(r.Start, r.End, false) {
				return
			}
		}
	}
}
