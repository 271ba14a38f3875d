// Package ipam gives out addresses: from ranges, on host-local's own files and
// lock, or by asking another IPAM plugin.
package ipam

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/state"
)

const (
	lockFile     = "lock"
	cursorPrefix = "last_reserved_ip."
	separator    = "\r\n"
)

// Leases is one network's folder of leases, locked. Nothing else may be put in
// that folder, since host-local deletes the files that it does not know.
type Leases struct {
	dir  string
	lock *state.Lock
}

// OpenLeases locks dir. Unless create is set, it leaves no trace: a folder with
// no lock file is used without one.
func OpenLeases(dir string, create bool) (*Leases, error) {
	path := filepath.Join(dir, lockFile)
	if !create && !exists(path) {
		return &Leases{dir: dir}, nil
	}
	lock, err := state.LockFile(path)
	if err != nil {
		return nil, fmt.Errorf("open leases: %w", err)
	}
	return &Leases{dir: dir, lock: lock}, nil
}

// Locked reports whether l may be added to.
func (l *Leases) Locked() bool { return l.lock != nil }

// Close unlocks l.
func (l *Leases) Close() {
	if l.lock != nil {
		l.lock.Unlock()
	}
}

// Lease is the text of a lease file.
type Lease string

// leaseOf is empty for a holder whose ID is lost, and then only keeps the address taken.
func leaseOf(key state.Key) Lease {
	if key.ContainerID == "" {
		return ""
	}
	return Lease(key.ContainerID + separator + key.IfName)
}

// Key returns the holder. Old releases of host-local wrote no interface name.
func (l Lease) Key() state.Key {
	id, ifName, _ := strings.Cut(string(l), separator)
	return state.Key{ContainerID: id, IfName: ifName}
}

// Torn reports whether l names nobody, as after a power cut.
func (l Lease) Torn() bool {
	id := l.Key().ContainerID
	return id == "" || strings.ContainsFunc(id, func(r rune) bool { return r > unicode.MaxASCII || !unicode.IsPrint(r) })
}

// Names reports whether l names key, with or without its interface.
func (l Lease) Names(key state.Key) bool { return l == leaseOf(key) || l == Lease(key.ContainerID) }

// Remnant reports whether l is key's lease, or what damage could have left of it.
func (l Lease) Remnant(key state.Key) bool {
	return l.Torn() || strings.HasPrefix(string(leaseOf(key)), string(l))
}

func (l *Leases) path(addr netip.Addr) string { return filepath.Join(l.dir, addr.String()) }

// Get returns addr's lease, and whether there is one.
func (l *Leases) Get(addr netip.Addr) (Lease, bool, error) {
	text, err := os.ReadFile(l.path(addr))
	if errors.Is(err, fs.ErrNotExist) {
		return "", false, nil
	}
	return Lease(strings.TrimSpace(string(text))), err == nil, err
}

// All returns every lease.
func (l *Leases) All() (map[netip.Addr]Lease, error) {
	files, err := os.ReadDir(l.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	all := make(map[netip.Addr]Lease, len(files))
	for _, file := range files {
		addr, err := netip.ParseAddr(file.Name())
		if err != nil || !file.Type().IsRegular() {
			continue
		}
		if all[addr], _, err = l.Get(addr); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// Put leases addr to key, in place of any lease that is there.
func (l *Leases) Put(addr netip.Addr, key state.Key) error {
	text := []byte(leaseOf(key))
	err := l.publish(l.path(addr), text)
	if err != nil {
		// The file exists, or the file system has no O_TMPFILE.
		err = overwrite(l.path(addr), text)
	}
	if err != nil {
		return fmt.Errorf("lease %s: %w", addr, err)
	}
	return nil
}

// publish makes a file appear whole, with no other name on the way.
func (l *Leases) publish(path string, text []byte) error {
	fd, err := unix.Open(l.dir, unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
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
func (l *Leases) Release(addr netip.Addr, key state.Key) error {
	lease, found, err := l.Get(addr)
	if !found || !lease.Remnant(key) {
		return err
	}
	return l.Remove(addr)
}

// Remove frees addr, whoever holds it.
func (l *Leases) Remove(addr netip.Addr) error {
	if err := os.Remove(l.path(addr)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// RemoveIfEmpty deletes the folder, unless it holds a lease.
func (l *Leases) RemoveIfEmpty() error {
	if all, err := l.All(); err != nil || len(all) > 0 {
		return err
	}
	files, _ := os.ReadDir(l.dir)
	for _, file := range files {
		if name := file.Name(); name == lockFile || strings.HasPrefix(name, cursorPrefix) {
			if err := os.Remove(filepath.Join(l.dir, name)); err != nil {
				return err
			}
		}
	}
	_ = unix.Rmdir(l.dir) // someone else's files keep it
	return nil
}

// overwrite avoids O_TRUNC, which makes ext4 write the file out when it closes.
func overwrite(path string, text []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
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
