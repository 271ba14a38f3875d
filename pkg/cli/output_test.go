package cli

import (
	"strings"
	"testing"
)

func TestEscape(t *testing.T) {
	for text, want := range map[string]string{
		`web "é" \ 日本`:  `web "é" \ 日本`,
		"a\x1b[2Jb":     `a\x1b[2Jb`,
		"a\r\n\tb":      `a\r\n\tb`,
		"a\u202e\u009b": `a\u202e\u009b`,
		"a\xffb":        `a\xffb`,
	} {
		if got := escape(text); got != want {
			t.Errorf("escape(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestJSONEscapesWhatATerminalActsOn(t *testing.T) {
	var out strings.Builder
	err := newPrinter(&out).json([]string{"é<\x1b\n\x7f\u009b\u202e\U000e0001"})
	if want := "[\n  " + `"é<\u001b\n\u007f\u009b\u202e\udb40\udc01"` + "\n]\n"; err != nil || out.String() != want {
		t.Errorf("got %q, %v; want %q", out.String(), err, want)
	}
}

func TestTableAlignsWithAndWithoutColour(t *testing.T) {
	const want = "NAME     STATE   PORTS\n" +
		"é\\ndb    dead    -\n" +
		"pihole   alive   53\n"
	render := func(coloured bool) string {
		var out strings.Builder
		p := newPrinter(&out)
		p.coloured = p.coloured || coloured
		p.table([]string{"NAME", "STATE", "PORTS"}, [][]string{{"é\ndb", "dead", ""}, {"pihole", "alive", "53"}},
			func(row, column int) colour {
				return [][]colour{{plain, red, plain}, {plain, green, yellow}}[row][column]
			})
		return out.String()
	}
	if got := render(false); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	got := render(true)
	strip := strings.NewReplacer("\x1b[0m", "", "\x1b[1m", "", "\x1b[31m", "", "\x1b[32m", "", "\x1b[33m", "")
	if !strings.Contains(got, "\x1b[31mdead\x1b[0m") || strip.Replace(got) != want {
		t.Errorf("in colour, got %q", got)
	}
}

func TestTableAlignsWideAndCombiningCharacters(t *testing.T) {
	var out strings.Builder
	newPrinter(&out).table([]string{"NAME", "AGE"}, [][]string{{"网站ＡＢ", "1s"}, {"cafe\u0301", "2s"}, {"🚀ｶ", "3s"}}, nil)
	const want = "NAME       AGE\n" +
		"网站ＡＢ   1s\n" +
		"cafe\u0301       2s\n" +
		"🚀ｶ        3s\n"
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", out.String(), want)
	}
}
