//go:build bench

package bench

import (
	"flag"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	rounds    = flag.Int("rounds", 30, "samples of each quick measurement")
	chartPath = flag.String("chart", "", "where to write the chart of ADD time against container count")
)

// table is the report, which is printed as Markdown when all has run.
var table []*row

func TestMain(m *testing.M) {
	status := m.Run()
	fmt.Println("\n| Work | gangway | reference | netavark | Ratio | Goal |\n|---|---|---|---|---|---|")
	for _, r := range table {
		fmt.Println(r)
	}
	os.Exit(status)
}

type samples []float64

func (s samples) quantile(q float64) float64 {
	return slices.Sorted(slices.Values(s))[int(math.Ceil(q*float64(len(s))))-1]
}

func (s samples) median() float64 { return s.quantile(0.5) }

func ms(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// A work is one row: the times of each peer, by back end.
type work map[string]map[string]samples

func (w work) add(p peer, took time.Duration) {
	if w[p.name] == nil {
		w[p.name] = map[string]samples{}
	}
	w[p.name][p.backend] = append(w[p.name][p.backend], ms(took))
}

// best returns a peer's faster back end.
func (w work) best(name string) (backend string, times samples) {
	for b, s := range w[name] {
		if times == nil || s.median() < times.median() {
			backend, times = b, s
		}
	}
	return backend, times
}

func (w work) median(name string) float64 {
	_, times := w.best(name)
	return times.median()
}

// A row is one result, with its goal if it has one.
type row struct {
	title string
	// cells are the figures of gangway, the reference and netavark.
	cells       [3]string
	ratio, goal string
}

func (r *row) String() string {
	return strings.ReplaceAll(fmt.Sprintf("| %s | %s | %s | %s |", r.title, strings.Join(r.cells[:], " | "), r.ratio, r.goal), "  ", " ")
}

// report adds a row of figures.
func report(title string, cells ...string) *row {
	r := &row{title: title}
	copy(r.cells[:], cells)
	table = append(table, r)
	fmt.Println(r) // as a sign of progress
	return r
}

// other adds a row with one figure of gangway's.
func other(title, format string, args ...any) *row {
	return report(title, fmt.Sprintf(format, args...))
}

// report adds w's row. The goals say how many times as fast as the reference, and
// then netavark, gangway must be.
func (w work) report(title string, goals ...float64) *row {
	var cells, ratios, wanted []string
	met := true
	for i, name := range []string{gangway, reference, netavark} {
		backend, times := w.best(name)
		if times == nil {
			break
		}
		cells = append(cells, strings.TrimSpace(fmt.Sprintf("%s (%s) %.3s", figure(times.median()), figure(times.quantile(0.99)), backend)))
		if name == gangway {
			continue
		}
		ratio := times.median() / w.median(gangway)
		ratios = append(ratios, fmt.Sprintf("%.2fx", ratio))
		if i <= len(goals) {
			wanted, met = append(wanted, fmt.Sprintf("%gx", goals[i-1])), met && ratio >= goals[i-1]
		}
	}
	r := report(title, cells...)
	if ratios != nil {
		r.ratio = strings.Join(ratios, " and ") + " as fast"
	}
	if wanted != nil {
		r.judge("at least "+strings.Join(wanted, " and "), met)
	}
	return r
}

func figure(value float64) string {
	if value < 20 {
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.0f", value)
}

// atLeast and atMost hold gangway's figure to a multiple of another, which base names.
func (r *row) atLeast(goal, ratio float64, base string) {
	r.ratio = fmt.Sprintf("%.2fx %s", ratio, base)
	r.judge(fmt.Sprintf("at least %gx", goal), ratio >= goal)
}

func (r *row) atMost(goal, ratio float64, base string) {
	r.ratio = fmt.Sprintf("%.2fx %s", ratio, base)
	r.judge(fmt.Sprintf("at most %gx", goal), ratio <= goal)
}

func (r *row) under(goal, got float64, unit string) {
	r.judge(fmt.Sprintf("under %g %s", goal, unit), got < goal)
}

func (r *row) judge(goal string, met bool) {
	if r.goal = goal; !met {
		r.goal += ": **missed**"
	}
}
