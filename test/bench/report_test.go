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

// The report is three Markdown tables, printed when all has run.
var timings, ratios, others []string

func TestMain(m *testing.M) {
	status := m.Run()
	for _, table := range []struct {
		head string
		rows []string
	}{
		{"| Work, in ms: median (p99) | gangway | reference | netavark |\n|---|---|---|---|", timings},
		{"| Ratio of medians | Measured | Goal |\n|---|---|---|", ratios},
		{"| Other | Measured |\n|---|---|", others},
	} {
		if len(table.rows) > 0 {
			fmt.Printf("\n%s\n%s\n", table.head, strings.Join(table.rows, "\n"))
		}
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

// report adds w's row, and a ratio for each peer that goals names.
func (w work) report(title string, goals map[string]float64) {
	row := "| " + title + " |"
	for _, name := range []string{gangway, reference, netavark} {
		backend, times := w.best(name)
		if times != nil {
			row += strings.TrimSuffix(fmt.Sprintf(" %s (%s) %.3s", figure(times.median()), figure(times.quantile(0.99)), backend), " ")
		}
		row += " |"
		if goal, ok := goals[name]; ok {
			atLeast(fmt.Sprintf("%s: %s to gangway", title, name), times.median()/w.median(gangway), goal)
		}
	}
	timings = append(timings, row)
	fmt.Println(row) // as a sign of progress
}

func figure(value float64) string {
	if value < 20 {
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.0f", value)
}

// compare adds the ratios of a work that has no goal.
func (w work) compare(title string) {
	for _, name := range []string{reference, netavark} {
		ratios = append(ratios, fmt.Sprintf("| %s: %s to gangway | %.2fx | |", title, name, w.median(name)/w.median(gangway)))
	}
}

func atLeast(title string, got, goal float64) { ratio(title, got, "at least", goal, got >= goal) }
func atMost(title string, got, goal float64)  { ratio(title, got, "at most", goal, got <= goal) }

func ratio(title string, got float64, bound string, goal float64, met bool) {
	verdict := ""
	if !met {
		verdict = ", **missed**"
	}
	ratios = append(ratios, fmt.Sprintf("| %s | %.2fx | %s %gx%s |", title, got, bound, goal, verdict))
}

func other(title, format string, args ...any) {
	others = append(others, "| "+title+" | "+fmt.Sprintf(format, args...)+" |")
}
