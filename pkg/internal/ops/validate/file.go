// Package validate finds what is wrong with conflists before a runtime does:
// in their syntax, in the list around the plugins, in each plugin's entry (by
// the plugin's own parser), and between files.
package validate

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// Bounds on the work that a file which is no conflist can cause.
const (
	maxSize     = 1 << 20
	maxFindings = 200
	maxDepth    = 32
)

// Severity says how much a finding matters.
type Severity string

// The severities, worst first.
const (
	// Error is something that a runtime or the plugin refuses.
	Error Severity = "error"
	// Warning is something that loads but will not do what it seems to.
	Warning Severity = "warning"
	// Note is advice. The file may well do what its author meant.
	Note Severity = "note"
)

// Finding is one thing to say about a file. Line and Column count from 1, and
// Column in characters. Both are 0 for a file that could not be read.
type Finding struct {
	File     string   `json:"file"`
	Line     int      `json:"line"`
	Column   int      `json:"column"`
	Severity Severity `json:"severity"`
	Message  string   `json:"message"`
}

// Place returns file:line:column.
func (f Finding) Place() string {
	if f.Line == 0 {
		return f.File
	}
	return fmt.Sprintf("%s:%d:%d", f.File, f.Line, f.Column)
}

func (f Finding) Error() string { return f.Place() + ": " + f.Message }

// File is a checked conflist, or a .conf of one plugin.
type File struct {
	Path string
	// Data is the file as it was read.
	Data []byte
	// Root does not exist if the syntax was beyond repair.
	Root     gjson.Result
	Entries  []Entry
	Findings []Finding

	// text is Data in UTF-8. Offsets in Root are offsets in it.
	text string
	// lacks holds what gangway could not do under the reference's names.
	lacks []error
	// ofReference holds the findings that are not true under gangway's own binaries.
	ofReference []Finding
}

// Entry is one plugin of a file.
type Entry struct {
	Type string
	JSON gjson.Result
	// Request is what was valid of the entry. It is nil for a plugin that
	// gangway neither is, stands in for, nor gives addresses to.
	Request *config.Request
	// Ignored holds the offsets of the keys or values that have no effect.
	Ignored []int
}

// Role returns the entry's type as one of gangway's names, which it may not be.
func (e Entry) Role() config.Role { return config.Role(e.Type) }

// Read checks the file at path. Its error is about reading alone.
func Read(path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, maxSize+1))
	if err != nil {
		return nil, err
	}
	return Check(path, data), nil
}

// Check checks data as the content of a file named path.
func Check(path string, data []byte) *File {
	f := &File{Path: path, Data: data}
	if f.Root = f.syntax(); f.Root.Exists() {
		f.duplicates(f.Root, 0)
		f.list()
		f.chain()
	}
	f.sort()
	return f
}

// Err returns the findings that make a runtime or gangway refuse the file.
func (f *File) Err() error {
	var errs []error
	for _, finding := range f.Findings {
		if finding.Severity == Error {
			errs = append(errs, finding)
		}
	}
	return errors.Join(errs...)
}

// DropInErr names each key that gangway would refuse under the reference
// plugins' names. A file that cannot be understood is an error too.
func (f *File) DropInErr() error {
	if !f.Root.Exists() {
		return f.Err()
	}
	return errors.Join(f.lacks...)
}

// Find returns the file's entries of one type.
func (f *File) Find(role config.Role) []Entry {
	return slices.DeleteFunc(slices.Clone(f.Entries), func(e Entry) bool { return e.Role() != role })
}

// IsList reports whether the file holds a list of plugins rather than one.
func (f *File) IsList() bool { return config.Member(f.Root, "plugins").Exists() }

func (f *File) addf(severity Severity, offset int, format string, args ...any) {
	// The first error must get in however many lesser findings came before it.
	if len(f.Findings) < maxFindings || severity == Error && !slices.ContainsFunc(f.Findings, isError) {
		f.Findings = append(f.Findings, f.finding(severity, offset, fmt.Sprintf(format, args...)))
	}
}

// addfUnlessDropIn is addf for what only the reference's own binaries do.
func (f *File) addfUnlessDropIn(severity Severity, offset int, format string, args ...any) {
	f.addf(severity, offset, format, args...)
	f.ofReference = append(f.ofReference, f.finding(severity, offset, fmt.Sprintf(format, args...)))
}

// AssumeDropIn leaves out the findings that install --drop-in has ended.
func (f *File) AssumeDropIn() {
	f.Findings = slices.DeleteFunc(f.Findings, func(finding Finding) bool { return slices.Contains(f.ofReference, finding) })
}

func isError(f Finding) bool { return f.Severity == Error }

func (f *File) finding(severity Severity, offset int, message string) Finding {
	line, column := config.Position(f.text, offset)
	return Finding{f.Path, line, column, severity, message}
}

// sort orders the findings by place, and drops repeats: every entry's parser
// reports a fault in the list's name or version.
func (f *File) sort() {
	seen := map[Finding]bool{}
	f.Findings = slices.DeleteFunc(f.Findings, func(finding Finding) bool {
		repeat := seen[finding]
		seen[finding] = true
		return repeat
	})
	slices.SortStableFunc(f.Findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column))
	})
}

// Sound reports whether the file has nothing worse than notes.
func (f *File) Sound() bool {
	return !slices.ContainsFunc(f.Findings, func(finding Finding) bool { return finding.Severity != Note })
}
