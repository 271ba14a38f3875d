package files

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// maxFaults bounds the work that a file which is no policy can cause.
const maxFaults = 100

// Fault is one thing wrong with a file. Line and Column count from 1, and are
// 0 for a file that could not be read.
type Fault struct {
	File         string
	Line, Column int
	// Warning marks what is valid but can never have an effect.
	Warning bool
	Message string
}

func (f Fault) Error() string {
	if f.Line == 0 {
		return f.File + ": " + f.Message
	}
	return fmt.Sprintf("%s:%d:%d: %s", f.File, f.Line, f.Column, f.Message)
}

// reader walks the JSON of one file. Its methods note a fault and go on with a
// zero value, so that one run finds every fault.
type reader struct {
	path, content string
	root          gjson.Result
	faults        []Fault
	// warns says that warnings are wanted.
	warns bool
	// overflowed says that the file has passed a limit, so that the rest is not read.
	overflowed bool
}

// open checks the file's syntax, and reports whether there is a root to walk.
func (r *reader) open(s Source) bool {
	if s.Err != nil {
		cause := s.Err
		if pathErr, ok := errors.AsType[*fs.PathError](cause); ok {
			cause = pathErr.Err
		}
		r.faults = append(r.faults, Fault{File: s.Path, Message: fmt.Sprintf("cannot be read: %v; mend or remove it", cause)})
		return false
	}
	data := bytes.TrimPrefix(s.Data, []byte("\ufeff"))
	r.content = string(data)
	switch {
	case len(s.Data) > maxSize:
		r.at(0, "the file is over 1 MiB; split it")
	case !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0:
		r.at(0, "the file is not UTF-8; save it as UTF-8")
	case len(bytes.TrimSpace(data)) == 0:
		r.at(0, `the file is empty; remove it, or write {"policies": []}`)
	case !json.Valid(data):
		r.syntax(json.Unmarshal(data, new(json.RawMessage)))
	default:
		r.root = gjson.Parse(r.content)
	}
	return r.root.Exists()
}

func (r *reader) syntax(err error) {
	offset := 0
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		offset = max(int(syntax.Offset)-1, 0)
	}
	r.at(offset, fmt.Sprintf("not JSON: %v; JSON has straight double quotes, no comments and no trailing commas", err))
}

func (r *reader) at(offset int, message string) { r.note(offset, false, message) }

func (r *reader) note(offset int, warning bool, message string) {
	line, column := config.Position(r.content, offset)
	r.faults = append(r.faults, Fault{r.path, line, column, warning, message})
}

// full reports whether more faults of a kind would be too many. Warnings must
// not crowd out an error.
func (r *reader) full(warning bool) bool {
	return warning && len(r.faults) >= maxFaults/2 || len(r.faults) >= maxFaults
}

// invalid notes an error in v. The text continues a sentence that starts with
// v's path and value.
func (r *reader) invalid(v gjson.Result, format string, args ...any) {
	if !r.full(false) {
		r.note(v.Index, false, r.subject(v)+fmt.Sprintf(format, args...))
	}
}

func (r *reader) warn(v gjson.Result, format string, args ...any) {
	if r.warns && !r.full(true) {
		r.note(v.Index, true, r.subject(v)+fmt.Sprintf(format, args...))
	}
}

func (r *reader) subject(v gjson.Result) string {
	return strings.TrimPrefix(config.Path(r.root, v.Index)+" "+config.Show(v)+" ", " ")
}

// field is a key that an object may have, and where to put its value.
type field struct {
	key   string
	value *gjson.Result
}

// object fills fields from v, and reports whether v is an object with no other
// key. Unlike a conflist's, a null or a repeated key is an error here, since
// ignoring either could open what was meant to be closed.
func (r *reader) object(v gjson.Result, fields ...field) bool {
	if !v.IsObject() {
		r.invalid(v, "has the wrong type; write an object, in { }")
		return false
	}
	clean := true
	v.ForEach(func(key, value gjson.Result) bool {
		i := slices.IndexFunc(fields, func(f field) bool { return strings.EqualFold(f.key, key.Str) })
		switch {
		case i < 0:
			clean = false
			r.badKey(key, "is not a known key; "+suggest(key.Str, fields))
		case fields[i].value.Exists():
			r.badKey(key, "is a duplicate key; remove one")
		default:
			*fields[i].value = value
		}
		return true
	})
	return clean
}

func (r *reader) badKey(key gjson.Result, text string) {
	if !r.full(false) {
		r.at(key.Index, config.Path(r.root, key.Index)+" "+text)
	}
}

func suggest(key string, fields []field) string {
	var known []string
	for _, f := range fields {
		known = append(known, strings.Clone(f.key)) // or every caller's values would move to the heap
	}
	if meant := config.NearMiss(key, known); meant != "" {
		return fmt.Sprintf("did you mean %q?", meant)
	}
	return "here you can write " + strings.Join(known, ", ")
}

// each visits the values of a list that may be absent, and counts them.
func (r *reader) each(list gjson.Result, visit func(gjson.Result)) (count int) {
	if !list.IsArray() {
		if list.Exists() {
			r.invalid(list, "has the wrong type; write a list, in [ ]")
		}
		return 0
	}
	list.ForEach(func(_, v gjson.Result) bool {
		count++
		visit(v)
		return !r.overflowed && !r.full(false)
	})
	return count
}

// text reports whether v is a string. It may be absent.
func (r *reader) text(v gjson.Result) bool {
	if v.Exists() && v.Type != gjson.String {
		r.invalid(v, "has the wrong type; write a string, in double quotes")
	}
	return v.Type == gjson.String
}

// word returns a string that may be absent, but not empty.
func (r *reader) word(v gjson.Result) string {
	switch {
	case !r.text(v):
	case v.Str == "":
		r.invalid(v, "is empty; write a value")
	case len(v.Str) > maxWord:
		r.invalid(v, "is over %d bytes; shorten it", maxWord)
	default:
		return v.Str
	}
	return ""
}
