// Package install puts gangway and conflists where runtimes look for them, and
// takes them away again. A ledger says which files are gangway's, and keeps the
// ones that they replaced.
package install

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
)

// LedgerDir is where a host's ledger lives. It is outside /var/lib/cni, which
// scripts that reset a node delete.
const LedgerDir = "/var/lib/gangway"

const ledgerFormat = 1

// Ledger is the list of installed files, locked until Close.
type Ledger struct {
	// Changes says what has been done since Open, a sentence for each file.
	Changes []string

	dir  string
	lock *os.File
	// files holds, by absolute path, the SHA-256 of what was installed there.
	files   map[string]string
	watcher watcherChoice
}

type storedLedger struct {
	Format  int               `json:"format"`
	Files   map[string]string `json:"files"`
	Watcher watcherChoice     `json:"watcher,omitempty"`
}

// Open reads the ledger in dir, or starts one.
func Open(dir string) (*Ledger, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("make the list of installed files: %w", err)
	}
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	l := &Ledger{dir: dir, lock: lock, files: map[string]string{}}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", dir, err), lock.Close())
	}
	if err := l.load(); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return l, nil
}

// peek reads the ledger in dir with no lock or privilege. One that cannot be
// read is empty; install explains it.
func peek(dir string) *Ledger {
	l := &Ledger{dir: dir, files: map[string]string{}}
	if l.load() != nil {
		clear(l.files)
	}
	return l
}

// Close releases the lock. An empty ledger leaves no folder behind.
func (l *Ledger) Close() error {
	removeEmptyDirs(l.dir)
	return l.lock.Close()
}

func (l *Ledger) path() string { return filepath.Join(l.dir, "installed.json") }

// original returns where the file that gangway replaced at path is kept.
func (l *Ledger) original(path string) string { return filepath.Join(l.dir, "originals", path) }

func (l *Ledger) notef(format string, args ...any) {
	l.Changes = append(l.Changes, fmt.Sprintf(format, args...))
}

func (l *Ledger) load() error {
	data, err := os.ReadFile(l.path())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	stored := storedLedger{Files: l.files}
	if err := json.Unmarshal(data, &stored); err != nil {
		return fmt.Errorf("%s is damaged (%w); delete it and run gangway install again", l.path(), err)
	}
	if stored.Format != ledgerFormat {
		return fmt.Errorf("%s has format %d; use the release of gangway that wrote it", l.path(), stored.Format)
	}
	l.watcher = stored.Watcher
	return nil
}

func (l *Ledger) save() error {
	if len(l.files) == 0 && l.watcher == "" {
		return atomicfile.RemoveIfPresent(l.path())
	}
	data, err := json.MarshalIndent(storedLedger{ledgerFormat, l.files, l.watcher}, "", "  ")
	if err != nil {
		return err
	}
	return file{data: append(data, '\n'), mode: 0o644}.write(l.path())
}
