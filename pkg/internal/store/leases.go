package store

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

const (
	lockFile     = "lock"
	cursorPrefix = "last_reserved_ip."
	separator    = "\r\n"
)

// Leases is a Folder that is locked, to be changed. Nothing else may be put in
// it, since host-local deletes the files that it does not know.
type Leases struct {
	Folder
	lock *Lock
	// borrowed says that the lock is the caller's to release.
	borrowed bool
	// taken is the addresses that had a lease at the opening, with the changes made here.
	taken Listing
}

// OpenLeases locks and lists dir. It does not wait: the caller that gets a
// BusyError can await that lock, and pass it as awaited, which Close leaves held.
// A folder with no lock file gets one only with its first new lease.
func OpenLeases(dir string, awaited *Lock) (*Leases, error) {
	l := &Leases{Folder: Folder(dir)}
	var err error
	if awaited != nil && awaited.Path == l.lockPath() {
		l.lock, l.borrowed = awaited, true
	} else if exists(l.lockPath()) {
		l.lock, err = TryLockFile(l.lockPath())
	}
	if err == nil {
		l.taken, err = l.list()
	}
	if err != nil {
		l.Close()
		return nil, fmt.Errorf("open leases: %w", err)
	}
	return l, nil
}

func (l *Leases) lockPath() string { return filepath.Join(string(l.Folder), lockFile) }

func (l *Leases) list() (Listing, error) {
	return List(string(l.Folder), func(file string) (string, bool) {
		return file, file != lockFile && !strings.HasPrefix(file, cursorPrefix)
	})
}

// create makes the folder and its lock, unless host-local has got there first.
func (l *Leases) create() (err error) {
	if l.lock, err = TryLockFile(l.lockPath()); err != nil {
		return err
	}
	now, err := l.list()
	if err == nil && !maps.Equal(now, l.taken) {
		return ErrChanged
	}
	return err
}

// Close unlocks l.
func (l *Leases) Close() {
	if l.lock != nil && !l.borrowed {
		l.lock.Unlock()
	}
}

// Digest returns a number that changes when a lease comes or goes.
func (l *Leases) Digest() int64 { return l.taken.Digest() }

// Listing returns the addresses that Taken holds for, as text.
func (l *Leases) Listing() Listing { return l.taken }

// Cursor returns the address last given from the index-th set of ranges, or zero.
func (l *Leases) Cursor(index int) netip.Addr {
	text, _ := os.ReadFile(l.cursorPath(index))
	cursor, _ := netip.ParseAddr(string(text))
	return cursor
}

// Advance notes addr as the address last given from the index-th set.
func (l *Leases) Advance(index int, addr netip.Addr) error {
	return overwrite(l.cursorPath(index), []byte(addr.String()))
}

func (l *Leases) cursorPath(index int) string {
	return filepath.Join(string(l.Folder), cursorPrefix+strconv.Itoa(index))
}

// Put leases addr to key, in place of any lease that is there.
func (l *Leases) Put(addr netip.Addr, key kernel.Key) error {
	var err error
	if l.lock == nil {
		err = l.create()
	}
	// Publishing fails if the file exists, or the file system has no O_TMPFILE.
	if text := []byte(leaseOf(key)); err == nil && l.publish(l.path(addr), text) != nil {
		err = overwrite(l.path(addr), text)
	}
	if err != nil {
		return fmt.Errorf("lease %s: %w", addr, err)
	}
	l.taken[addr.String()] = true
	return nil
}

// publish makes a file appear whole, with no other name on the way.
func (l *Leases) publish(path string, text []byte) error {
	fd, err := unix.Open(string(l.Folder), unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if n, err := unix.Write(fd, text); err != nil || n < len(text) {
		return errors.Join(err, unix.ENOSPC)
	}
	return unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(fd), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
}

// Release frees addr if it is key's, and leaves a successor's lease alone.
func (l *Leases) Release(addr netip.Addr, key kernel.Key) error {
	lease, found, err := l.Get(addr)
	if !found || !lease.Remnant(key) {
		return err
	}
	return l.Remove(addr)
}

// Remove frees addr, whoever holds it.
func (l *Leases) Remove(addr netip.Addr) error {
	if err := os.Remove(l.path(addr)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	delete(l.taken, addr.String())
	return nil
}

// RemoveIfEmpty deletes the folder, unless it holds a lease.
func (l *Leases) RemoveIfEmpty() error {
	if all, err := l.All(); err != nil || len(all) > 0 {
		return err
	}
	files, _ := os.ReadDir(string(l.Folder))
	for _, file := range files {
		if name := file.Name(); name == lockFile || strings.HasPrefix(name, cursorPrefix) {
			if err := os.Remove(filepath.Join(string(l.Folder), name)); err != nil {
				return err
			}
		}
	}
	_ = unix.Rmdir(string(l.Folder)) // someone else's files keep it
	return nil
}

// overwrite avoids O_TRUNC, which makes ext4 write the file out when it closes.
func overwrite(path string, text []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if errors.Is(err, fs.ErrNotExist) { // the folder has gone
		return fmt.Errorf("%w: %w", ErrChanged, err)
	} else if err != nil {
		return err
	}
	if _, err = file.Write(text); err == nil {
		err = file.Truncate(int64(len(text)))
	}
	return errors.Join(err, file.Close())
}

func exists(path string) bool {
	var stat unix.Stat_t
	return unix.Lstat(path, &stat) == nil
}
