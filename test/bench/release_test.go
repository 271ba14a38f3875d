//go:build bench

package bench

import (
	"fmt"
	"strings"
	"testing"
)

const lastRelease = "0.2.0"

// Three hosts take turns: this release, the last one, and this one with ipspoofchk.
func TestLastRelease(t *testing.T) {
	const last, checked = "last release", "ipspoofchk"
	stations := ready(t, nil, ours,
		peer{name: last, chain: ours.chain, release: lastRelease},
		peer{name: checked, chain: []string{strings.Replace(ours.chain[0], "{", `{"ipspoofchk":true,`, 1)}})
	besideLast := func(title string, w work) {
		w.report(title).atMost(1.25, w.median(gangway)/w.median(last), fmt.Sprintf("%s's %s ms", lastRelease, figure(w.median(last))))
	}

	add, _, del := cycle(stations[:2], *rounds, 1, "tcp", "udp")
	besideLast("ADD, TCP and UDP, beside one container", add)
	besideLast("DEL, the same", del)

	for _, s := range stations {
		for range 249 { // ready has left one
			s.run("ADD", s.box(1, "tcp", "udp"))
		}
	}
	add, _, del = cycle(stations, *rounds, 1, "tcp", "udp")
	besideLast("ADD, TCP and UDP, beside 250 containers", add)
	besideLast("DEL, the same", del)
	work{gangway: del[checked]}.report("DEL with `ipspoofchk`, beside 250 containers that have it").
		atMost(1.25, del.median(checked)/del.median(gangway), "a DEL without it")
}
