// Package store keeps what gangway knows between calls: a record for each
// attachment, the plan of this boot's networks, the leases, and the locks that guard them.
//
// Nothing is synced to disk. A power cut ends every container, so a torn file
// costs at most a Docker job that had just started, which doctor reports.
package store

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// Where the state lives.
const (
	RecordDir = "/var/lib/cni/gangway"
	RunDir    = kernel.RunDir
)

// Format is the version of the records that this build writes.
const Format = 1

const (
	recordSuffix = ".json"
	draftSuffix  = ".new"
)

// Why a record cannot be read.
var (
	ErrMissing = errors.New("no record")
	ErrTorn    = errors.New("the record is empty or torn")
	ErrNewer   = errors.New("a newer gangway wrote it")
)

// ErrChanged says that someone deleted or replaced state that a call was using.
// The call may start over.
var ErrChanged = errors.New("another program changed gangway's state meanwhile")

func recordPath(name string) string { return filepath.Join(RecordDir, name+recordSuffix) }

// Load reads the record of the attachment called name.
func Load(name string) (*Record, error) {
	record := &Record{Attachment: kernel.Attachment{Name: name}}
	if err := readJSON(recordPath(name), record, &record.Format, Format); err != nil {
		return nil, err
	}
	if record.Parts == 0 { // none is written so, and it would pass for dead
		return nil, ErrTorn
	}
	return record, nil
}

// Lost reports whether err says that a record is missing or torn.
func Lost(err error) bool { return errors.Is(err, ErrMissing) || errors.Is(err, ErrTorn) }

// Save writes r. A record that exists is replaced in one step.
func (r *Record) Save() error {
	r.Format = Format
	if err := writeJSON(recordPath(r.Name), r); err != nil {
		return fmt.Errorf("write record: %w", err)
	}
	return nil
}

// Remove deletes the record called name, if there is one.
func Remove(name string) error {
	return errors.Join(remove(recordPath(name)+draftSuffix), remove(recordPath(name)))
}

// Names lists the records, readable or not.
func Names() (Listing, error) {
	return List(RecordDir, func(file string) (string, bool) {
		name, ok := strings.CutSuffix(file, recordSuffix)
		return name, ok && kernel.IsName(name)
	})
}

// Writable fails if records cannot be kept at all. A full disk is no such case:
// a DEL would make room.
func Writable() error {
	dir := RecordDir
	err := unix.Access(dir, unix.W_OK)
	for errors.Is(err, fs.ErrNotExist) && dir != "/" {
		dir = filepath.Dir(dir)
		err = unix.Access(dir, unix.W_OK)
	}
	if err != nil {
		return fmt.Errorf("%s cannot be written, so no record can be kept: %w", dir, err)
	}
	return nil
}

// Purge deletes all of gangway's own state, the locks included.
func Purge() error { return errors.Join(os.RemoveAll(RecordDir), os.RemoveAll(RunDir)) }

// readJSON decodes a file into value, whose version field is format, unless that is past newest.
func readJSON(path string, value any, format *int, newest int) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return ErrMissing
	} else if err != nil {
		return err
	}
	if err = json.Unmarshal(data, value); err != nil {
		// A newer format need not fit this one's types, bar the version.
		var header struct{ Format int }
		_ = json.Unmarshal(data, &header)
		*format = header.Format
	}
	switch {
	case *format > newest:
		return cnierr.New(types.ErrIOFailure, "%s has format %d and this gangway reads up to %d: %w; install that release again",
			path, *format, newest, ErrNewer)
	case err != nil || *format < 1:
		return ErrTorn
	}
	return nil
}

func writeJSON(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	data = append(data, '\n')
	if err := create(path, data); !errors.Is(err, fs.ErrExist) {
		return err
	}
	draft := path + draftSuffix
	if err := os.WriteFile(draft, data, 0o600); err != nil {
		return errors.Join(err, remove(draft))
	}
	return os.Rename(draft, path)
}

// create writes a new file, making its folder if need be, or leaves none.
func create(path string, data []byte) error {
	const flags = os.O_WRONLY | os.O_CREATE | os.O_EXCL
	file, err := os.OpenFile(path, flags, 0o600)
	if errors.Is(err, fs.ErrNotExist) {
		if err = os.MkdirAll(filepath.Dir(path), 0o755); err == nil {
			file, err = os.OpenFile(path, flags, 0o600)
		}
	}
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, remove(path))
	}
	return nil
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Siblings reports whether r's container has another record. It reads no more of
// them than their text.
func Siblings(r *Record) bool {
	names, _ := Names()
	id, _ := json.Marshal(r.ContainerID)
	for name := range names {
		if text, _ := os.ReadFile(recordPath(name)); name != r.Name && bytes.Contains(text, id) {
			return true
		}
	}
	return false
}
