package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"golang.org/x/text/width"
)

// colour is the parameter of a terminal's "select graphic rendition".
type colour string

const (
	plain  colour = ""
	bold   colour = "1"
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

// printer writes a command's output. It keeps the first write error in err,
// for the command to return at its end.
type printer struct {
	w        io.Writer
	coloured bool
	err      error
}

func newPrinter(w io.Writer) *printer {
	f, ok := w.(*os.File)
	terminal := ok && term.IsTerminal(int(f.Fd()))
	return &printer{w: w, coloured: terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// printf escapes nothing: pass other people's text through escape.
func (p *printer) printf(format string, args ...any) {
	if p.err == nil {
		_, p.err = fmt.Fprintf(p.w, format, args...)
	}
}

// paint returns text in colour c, where the output shows colour.
func (p *printer) paint(c colour, text string) string {
	if !p.coloured || c == plain {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

// jsonFlag gives cmd the --json flag.
func jsonFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print JSON")
}

// json prints v, indented. The encoder escapes only those control characters
// that JSON forbids, and a terminal acts on others too.
func (p *printer) json(v any) error { return p.jsonIndented(v, "  ") }

// jsonIndented prints one line if indent is empty.
func (p *printer) jsonIndented(v any, indent string) error {
	var encoded, out strings.Builder
	enc := json.NewEncoder(&encoded)
	enc.SetIndent("", indent)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		return err
	}
	for _, r := range encoded.String() {
		if r == '\n' || unicode.IsGraphic(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	p.printf("%s", out.String())
	return p.err
}

// errorText is the error field of a command that may fail part of the way.
func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// table prints rows in aligned columns below header. It escapes every cell and
// shows an empty one as "-". If colourOf is not nil, it picks each cell's colour.
// text/tabwriter would count colour codes as width.
func (p *printer) table(header []string, rows [][]string, colourOf func(row, column int) colour) {
	const gap = 3
	lines := make([][]string, 0, len(rows)+1)
	widths := make([]int, len(header))
	for _, row := range append([][]string{header}, rows...) {
		cells := make([]string, len(header))
		for i := range cells {
			cells[i] = "-"
			if i < len(row) && row[i] != "" {
				cells[i] = escape(row[i])
			}
			widths[i] = max(widths[i], columns(cells[i]))
		}
		lines = append(lines, cells)
	}
	for n, cells := range lines {
		var line strings.Builder
		for i, cell := range cells {
			c := plain
			if n == 0 {
				c = bold
			} else if colourOf != nil {
				c = colourOf(n-1, i)
			}
			line.WriteString(p.paint(c, cell))
			if i < len(cells)-1 {
				line.WriteString(strings.Repeat(" ", widths[i]-columns(cell)+gap))
			}
		}
		p.printf("%s\n", line.String())
	}
}

// columns returns how much of a terminal's line text takes, once escaped.
func columns(text string) (n int) {
	for _, r := range text {
		switch kind := width.LookupRune(r).Kind(); {
		case unicode.In(r, unicode.Mn, unicode.Me): // drawn on the character before
		case kind == width.EastAsianWide || kind == width.EastAsianFullwidth:
			n += 2
		default:
			n++
		}
	}
	return n
}

// escape writes out, as Go would, whatever in text a terminal would act on
// rather than show: control and formatting characters, and invalid UTF-8.
func escape(text string) string {
	var b strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			b.WriteRune(r)
		} else {
			quoted := strconv.Quote(text[:size])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return b.String()
}

// escapeLines is escape for text whose line breaks are meant.
func escapeLines(text string) string {
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	for i, line := range lines {
		lines[i] = escape(strings.TrimLeft(line, "\t"))
	}
	return strings.Join(lines, "\n")
}
