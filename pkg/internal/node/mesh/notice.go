package mesh

import (
	"bytes"
	"log/slog"
	"maps"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
)

// Two nodes on one link can disagree on whether they are, as when one has a /24
// and the other a /32. Packets then go out by the tunnel and come back by the link,
// which a reverse path filter forbids. So a node whose probe fails tells the peer
// its own choice, in an echo to the peer's address, and the tunnel wins. A notice
// never repeats what the peer has asked for, or two nodes could keep each other there.

// The bits of the byte that follows overlay.NoticeMagic.
const (
	noticeIPv6 = 1 << iota
	noticeTunnel
)

func notice(r overlay.Route) []byte {
	var bits byte
	if r.Way().IPv6 {
		bits |= noticeIPv6
	}
	if r.Tunnel && !r.Asked {
		bits |= noticeTunnel
	}
	return append([]byte(overlay.NoticeMagic), bits)
}

// heed takes in an echo if it is a peer's notice, and reports whether that is news.
func (m *Mesh) heed(e echo, peers []Node) (changed bool) {
	bits, found := bytes.CutPrefix(e.payload, []byte(overlay.NoticeMagic))
	if e.reply || !found || len(bits) != 1 {
		return false
	}
	tunnel := bits[0]&noticeTunnel != 0
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, peer := range peers {
		way := overlay.Way{Node: peer.Key(), IPv6: bits[0]&noticeIPv6 != 0}
		if slices.Contains(peer.Addrs, e.from) && m.asked[way] != tunnel {
			slog.Debug("a node has said how it routes to this one", "node", peer.Name, "ipv6", way.IPv6, "tunnel", tunnel)
			m.asked = maps.Clone(m.asked)
			m.asked[way], changed = tunnel, true
		}
	}
	return changed
}
