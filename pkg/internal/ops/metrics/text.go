package metrics

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
)

// Kind is the type of a metric.
type Kind string

// The kinds that gangway has.
const (
	Counter Kind = "counter"
	Gauge   Kind = "gauge"
)

// Page is metrics in Prometheus's text format. Prometheus's own encoder would link
// HTTP and protobuf into the plugin.
type Page struct{ metrics []*Metric }

// Metric is one metric of a Page.
type Metric struct {
	name, head string
	samples    strings.Builder
}

// Metric adds a metric, whose name gets the prefix gangway_.
func (p *Page) Metric(name string, kind Kind, help string) *Metric {
	m := &Metric{name: "gangway_" + name}
	m.head = fmt.Sprintf("# HELP %[1]s %[3]s\n# TYPE %[1]s %[2]s\n", m.name, kind, help)
	p.metrics = append(p.metrics, m)
	return m
}

// Add adds a sample. labels holds names and values in turn.
func (m *Metric) Add(value float64, labels ...string) {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	var pairs []string
	for i := 0; i+1 < len(labels); i += 2 {
		pairs = append(pairs, labels[i]+`="`+escape.Replace(strings.Map(printable, labels[i+1]))+`"`)
	}
	m.samples.WriteString(m.name)
	if len(pairs) > 0 {
		m.samples.WriteString("{" + strings.Join(pairs, ",") + "}")
	}
	m.samples.WriteString(" " + strconv.FormatFloat(value, 'f', -1, 64) + "\n")
}

// printable replaces what a terminal would act on. The format can escape only a line break.
func printable(r rune) rune {
	if r == '\n' || unicode.IsGraphic(r) {
		return r
	}
	return unicode.ReplacementChar
}

// String leaves out a metric that has no sample.
func (p *Page) String() string {
	var text strings.Builder
	for _, m := range p.metrics {
		if m.samples.Len() > 0 {
			text.WriteString(m.head + m.samples.String())
		}
	}
	return text.String()
}
