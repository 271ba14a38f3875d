package validate

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

const (
	byteOrderMark = "\ufeff"
	curlyQuotes   = "“”„‟‘’«»"
	jsonSpace     = " \t\r\n"
)

// syntax returns the file's JSON. It reports the usual slips and reads past
// them, so that the faults behind them are found in the same run.
func (f *File) syntax() gjson.Result {
	if len(f.Data) > maxSize {
		f.addf(Error, 0, "the file is over 1 MiB, too large for a conflist; check that it is the right one")
		return gjson.Result{}
	}
	f.text = f.decodeText()
	text := []byte(f.text)
	if !json.Valid(text) {
		(&mender{file: f, text: text}).mend()
	}
	if len(bytes.TrimSpace(text)) == 0 {
		f.addf(Error, 0, "the file is empty, which runtimes reject; remove it, or write a network in it")
		return gjson.Result{}
	}
	root, err := config.Decode(text)
	switch syntax, ok := errors.AsType[*json.SyntaxError](err); {
	case ok && strings.Contains(syntax.Error(), "unexpected end"):
		f.addf(Error, len(bytes.TrimRight(text, jsonSpace)), `the JSON ends too soon; close every ", [ and {`)
	case ok:
		f.addf(Error, max(int(syntax.Offset)-1, 0), "not JSON: %s; %s", syntax, syntaxRemedy(syntax.Error()))
	case err != nil:
		f.addf(Error, 0, "%s", err)
	}
	return root
}

func syntaxRemedy(message string) string {
	for _, known := range [][2]string{
		{"object key string", "put each key in double quotes"},
		{"after object key:value", "add the , or } that is missing"},
		{"after object key", "put a : between key and value"},
		{"after array element", "add the , or ] that is missing"},
		{"after top-level", "remove what follows the closing }"},
		{"in string literal", `close the string with " on the same line`},
		{"escape", `write a backslash as \\`},
	} {
		if strings.Contains(message, known[0]) {
			return known[1]
		}
	}
	return "write a string in double quotes, a number, true or false"
}

// decodeText undoes UTF-16, known by its mark or by the zero beside an ASCII
// first character.
func (f *File) decodeText() string {
	var order binary.ByteOrder
	switch d := f.Data; {
	case len(d) < 2:
		return string(d)
	case d[0] == 0xff && d[1] == 0xfe, d[0] != 0 && d[1] == 0:
		order = binary.LittleEndian
	case d[0] == 0xfe && d[1] == 0xff, d[0] == 0 && d[1] != 0:
		order = binary.BigEndian
	default:
		return string(d)
	}
	f.addf(Error, 0, "the file is UTF-16, which runtimes reject; save it as UTF-8")
	units := make([]uint16, len(f.Data)/2)
	for i := range units {
		units[i] = order.Uint16(f.Data[2*i:])
	}
	return strings.TrimPrefix(string(utf16.Decode(units)), byteOrderMark)
}

// mender rewrites what JSON does not allow, without moving any byte.
type mender struct {
	file *File
	text []byte
	// end is the offset after the last token.
	end int
	// depth counts the brackets that are open.
	depth int
}

func (m *mender) mend() {
	for i := 0; i < len(m.text); {
		rest := m.text[i:]
		r, size := utf8.DecodeRune(rest)
		switch {
		case strings.ContainsRune(jsonSpace, r):
		case r == '\ufeff':
			m.blank(i, size, "a byte order mark, which runtimes reject; save the file as UTF-8 without BOM")
		case unicode.In(r, unicode.Zs, unicode.Cf, unicode.Cc):
			m.blank(i, size, "an invisible character that JSON does not allow, such as a no-break space; remove it, or type a plain space")
		case r == '#' || bytes.HasPrefix(rest, []byte("//")) || bytes.HasPrefix(rest, []byte("/*")):
			size = commentLength(rest)
			m.blank(i, size, "a comment, which runtimes reject; remove it")
		case bytes.HasPrefix(rest, []byte("```")):
			size = len(rest) - len(bytes.TrimLeft(rest, "`abcdefghijklmnopqrstuvwxyz"))
			m.blank(i, size, "a Markdown code fence, which runtimes reject; remove it")
		case r == '"' || r == '\'' || strings.ContainsRune(curlyQuotes, r):
			m.expectComma(i)
			size = m.quoted(i) - i
			m.end = i + size
		default:
			m.bracket(i)
			m.end = i + size
		}
		i += size
	}
}

func (m *mender) bracket(at int) {
	switch m.text[at] {
	case '{', '[':
		m.expectComma(at)
		m.depth++
	case '}', ']':
		if m.last() == ',' {
			m.blank(m.end-1, 1, "a trailing comma, which runtimes reject; remove it")
		}
		m.depth--
	}
}

func (m *mender) last() byte {
	if m.end == 0 {
		return 0
	}
	return m.text[m.end-1]
}

func (m *mender) blank(at, size int, message string) {
	m.file.addf(Error, at, "%s", message)
	copy(m.text[at:], bytes.Repeat([]byte{' '}, size))
}

// expectComma is called where a value starts. It mends a value that follows
// another with only a line break between them.
func (m *mender) expectComma(at int) {
	afterValue := strings.IndexByte(`"]}el0123456789`, m.last()) >= 0
	if afterValue && strings.ContainsAny(m.file.text[m.end:at], "\r\n") && m.depth > 0 {
		m.file.addf(Error, m.end, "a comma is missing; add one")
		m.text[m.end] = ','
	}
}

func commentLength(text []byte) int {
	if bytes.HasPrefix(text, []byte("/*")) {
		if n := bytes.Index(text[2:], []byte("*/")); n >= 0 {
			return n + len("/**/")
		}
	} else if n := bytes.IndexAny(text, "\r\n"); n >= 0 {
		return n
	}
	return len(text)
}

// quoted gives the string that starts at start plain quotes, and returns its end.
func (m *mender) quoted(start int) int {
	opening, openSize := utf8.DecodeRune(m.text[start:])
	for i := start + openSize; i < len(m.text); {
		r, size := utf8.DecodeRune(m.text[i:])
		// Any other quote closes the string only where a string can end.
		closes := r == '"' || (r == opening || strings.ContainsRune(curlyQuotes, r)) && endsValue(m.text[i+size:])
		switch {
		case r == '\\':
			size++
		case r == '\n':
			return i
		case closes && opening == '"' && r == '"':
			return i + size
		case closes:
			kind := "curly"
			if opening == '\'' {
				kind = "single"
			}
			m.file.addf(Error, start, `%s quotes, which runtimes reject; type straight double quotes (")`, kind)
			copy(m.text[start:], `  "`[3-openSize:])
			copy(m.text[i:], `"  `[:size])
			return i + size
		}
		i += size
	}
	return len(m.text)
}

func endsValue(rest []byte) bool {
	rest = bytes.TrimLeft(rest, " \t")
	return len(rest) == 0 || strings.IndexByte(":,]}\r\n", rest[0]) >= 0
}

// duplicates reports keys that an object has twice.
func (f *File) duplicates(v gjson.Result, depth int) {
	if v.Type != gjson.JSON || depth > maxDepth {
		return
	}
	seen := map[string]string{}
	v.ForEach(func(key, value gjson.Result) bool {
		folded := strings.ToLower(strings.ToUpper(key.Str))
		switch earlier, twice := seen[folded]; {
		case !twice || v.IsArray():
		case earlier == key.Str:
			f.addf(Warning, key.Index, "%s is a duplicate key, and only the last one counts; remove one", config.Path(f.Root, key.Index))
		default:
			f.addf(Error, key.Index, "%s is a duplicate key of %q, and which one counts depends on the runtime; remove one",
				config.Path(f.Root, key.Index), earlier)
		}
		seen[folded] = key.Str
		f.duplicates(value, depth+1)
		return len(f.Findings) < maxFindings
	})
}
