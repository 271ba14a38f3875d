//go:build bench

package bench

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"
)

// window is how many neighbouring ADDs make one figure.
const window = 20

var charted = []string{reference, netavark, gangway}

func TestGrowth(t *testing.T) {
	curves, early, at250, at1000, reused, returned, repair := work{}, work{}, work{}, work{}, work{}, work{}, work{}
	for _, p := range withoutIptables(netavark) {
		t.Run(p.name, func(t *testing.T) {
			s, count := newStation(t, p), 250
			if p.name == gangway {
				count = 1000
			}
			var boxes []*box
			for n := 1; n <= count; n++ {
				boxes = append(boxes, s.box(1, "tcp", "udp"))
				took := s.timed("ADD", boxes[n-1])
				switch curves.add(p, took); {
				case n > 2 && n <= 2+window:
					early.add(p, took)
				case n > 250-window && n <= 250:
					at250.add(p, took)
				case n > 1000-window:
					at1000.add(p, took)
				}
				if n == 250 && p.name == gangway {
					timeRepairs(s, boxes, repair)
				}
			}
			if p.name == gangway {
				timeReuse(s, boxes[count-window:], reused)
				timeReturns(s, boxes[:250], returned)
			}
		})
		time.Sleep(2 * time.Second) // the kernel is removing that host's namespaces
	}
	early.report("ADD, TCP and UDP, containers 3 to 22")
	at250.report("The same, 231 to 250").atMost(1.5, at250.median(gangway)/early.median(gangway), "the early ones")
	at1000.report("The same, 981 to 1,000")
	reused.report("The 1,000th again, with a fixed address that is announced")
	returned.report("After a reboot of that host, the first 250 that return")
	repair.report("`repair` of 250 containers after `nft flush ruleset`")
	if *chartPath != "" && len(curves) == len(charted) { // -run may have left a peer out
		must(t, os.WriteFile(*chartPath, []byte(chart(curves)), 0o644))
	}
}

// timeReuse replaces each of boxes with a container that asks for its address.
func timeReuse(s *station, boxes []*box, into work) {
	for _, old := range boxes {
		var result current.Result
		must(s.t, json.Unmarshal(old.result, &result))
		s.run("DEL", old)
		heir := s.box(1, "tcp", "udp")
		heir.args = "IP=" + result.IPs[0].Address.IP.String()
		into.add(s.peer, s.timed("ADD", heir))
	}
}

// timeReturns reboots the host, and adds the same IDs again, last first.
func timeReturns(s *station, boxes []*box, into work) {
	s.host.Reboot()
	for _, b := range slices.Backward(boxes) {
		b.Container, b.result = s.host.Container(b.ID), nil
		into.add(s.peer, s.timed("ADD", b))
	}
}

func timeRepairs(s *station, boxes []*box, into work) {
	for range 5 {
		s.host.Run("nft", "flush", "ruleset")
		out := s.host.Gangway("repair")
		if out.ExitCode != 0 {
			s.t.Fatalf("repair: %v", out)
		}
		into.add(s.peer, out.Elapsed)
		s.confirm(boxes[0])
		s.confirm(boxes[len(boxes)-1])
	}
}

// chart draws each peer's median ADD time, on a logarithmic scale, against the
// number of containers on the host.
func chart(curves work) string {
	const width, height, left, right, top, bottom = 734, 340, 56, 700, 36, 296
	x := func(count int) float64 { return left + (right-left)*float64(count)/1000 }
	y := func(ms float64) float64 { return bottom - (bottom-top)*math.Log10(ms)/3 }
	var svg strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }

	line(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="-14 0 %d %d" font-family="sans-serif" font-size="13" fill="#333">`, width, height)
	line(`<rect x="-14" width="%d" height="%d" fill="#fff"/>`, width, height)
	line(`<text x="%d" y="20" font-weight="bold">Time of an ADD, with one port as TCP and UDP</text>`, left)
	for _, ms := range []float64{1, 3, 10, 30, 100, 300, 1000} {
		line(`<path d="M%d %.1fH%d" stroke="#ddd"/><text x="%d" y="%.1f" text-anchor="end">%g ms</text>`, left, y(ms), right, left-4, y(ms)+4, ms)
	}
	for count := 0; count <= 1000; count += 250 {
		line(`<text x="%.1f" y="%d" text-anchor="middle">%d</text>`, x(count), bottom+16, count)
	}
	line(`<text x="%.1f" y="%d" text-anchor="middle">containers on the host</text>`, x(500), bottom+36)
	for i, name := range charted {
		colour := []string{"#b45309", "#6b7280", "#0369a1"}[i]
		backend, times := curves.best(name)
		var points []string
		for end := window / 2; end <= len(times); end += window / 2 {
			points = append(points, fmt.Sprintf("%.1f,%.1f", x(end), y(times[end-window/2:end].median())))
		}
		line(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, strings.Join(points, " "), colour)
		label, at := name, y(times[250-window:250].median())-12
		if backend != "" {
			label, at = fmt.Sprintf("%s (%s)", name, backend), float64(top+40+18*i)
		}
		line(`<text x="%.1f" y="%.1f" fill="%s">%s</text>`, x(265), at, colour, label)
	}
	line(`</svg>`)
	return svg.String()
}
