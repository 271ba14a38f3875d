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

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

const (
	// maxFaults bounds the work that a file which is no policy can cause.
	maxFaults     = 100
	byteOrderMark = "\ufeff"
)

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

// decode checks a file's syntax, and returns its root, which does not exist if that is wrong.
func (p *parser) decode(data []byte) gjson.Result {
	text := bytes.TrimPrefix(data, []byte(byteOrderMark))
	switch {
	case len(data) > maxSize:
		p.at(0, "the file is over 1 MiB; split it")
	case !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0:
		p.at(0, "the file is not UTF-8; save it as UTF-8")
	case len(bytes.TrimSpace(text)) == 0:
		p.at(0, `the file is empty; remove it, or write {"policies": []}`)
	case !json.Valid(text):
		err, offset := json.Unmarshal(text, new(json.RawMessage)), 0
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			offset = max(int(syntax.Offset)-1, 0)
		}
		p.at(offset, fmt.Sprintf("not JSON: %v; JSON has straight double quotes, no comments and no trailing commas", err))
	default:
		return gjson.ParseBytes(text)
	}
	return gjson.Result{}
}

// placed returns the faults of the walk over s, in the order of their places.
func (p *parser) placed(s Source) (faults []Fault) {
	if s.Err != nil {
		cause := s.Err
		if pathErr, ok := errors.AsType[*fs.PathError](cause); ok {
			cause = pathErr.Err
		}
		return []Fault{{File: s.Path, Message: fmt.Sprintf("cannot be read: %v; mend or remove it", cause)}}
	}
	slices.SortStableFunc(p.Faults, func(a, b config.Fault) int { return a.Offset - b.Offset })
	for _, f := range p.Faults {
		line, column := config.Position(strings.TrimPrefix(string(s.Data), byteOrderMark), f.Offset)
		faults = append(faults, Fault{s.Path, line, column, f.Ignored(), f.Message})
	}
	return faults
}

func (p *parser) at(offset int, message string) {
	p.Report(types.ErrInvalidNetworkConfig, offset, func() string { return message })
}

// warn notes what is valid but has no effect. Warnings must not crowd out an error.
func (p *parser) warn(v gjson.Result, format string, args ...any) {
	if p.warns && len(p.Faults) < maxFaults/2 {
		p.Fail(0, v, format, args...)
	}
}

// field is a key that an object may have, and where to put its value.
type field struct {
	key   string
	value *gjson.Result
}

// object fills fields from v, and reports whether v is an object with no other
// key. Unlike a conflist's, a null or a repeated key is an error here, since
// ignoring either could open what was meant to be closed.
func (p *parser) object(v gjson.Result, fields ...field) bool {
	if !p.IsObject(v) {
		return false
	}
	clean := true
	v.ForEach(func(key, value gjson.Result) bool {
		i := slices.IndexFunc(fields, func(f field) bool { return strings.EqualFold(f.key, key.Str) })
		switch {
		case i < 0:
			clean = false
			p.badKey(key, "is not a known key; "+suggest(key.Str, fields))
		case fields[i].value.Exists():
			p.badKey(key, "is a duplicate key; remove one")
		default:
			*fields[i].value = value
		}
		return true
	})
	return clean
}

func (p *parser) badKey(key gjson.Result, text string) {
	p.Report(types.ErrInvalidNetworkConfig, key.Index, func() string { return config.Path(p.Root, key.Index) + " " + text })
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

// word returns a string that may be absent, but not empty.
func (p *parser) word(v gjson.Result) string {
	switch {
	case p.Text(v) == "" && v.Type != gjson.String:
	case v.Str == "":
		p.Invalid(v, "is empty; write a value")
	case len(v.Str) > maxWord:
		p.Invalid(v, "is over %d bytes; shorten it", maxWord)
	default:
		return v.Str
	}
	return ""
}
