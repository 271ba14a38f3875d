package store

import (
	"errors"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// Locks are awaited in this order: an attachment's, a firewall's, a lease
// folder's, the host's. Whoever holds the host's only tries for another.
const (
	attachmentLocks = RunDir + "/attachments.lock"
	firewallLock    = RunDir + "/firewall.lock"
	firewalldLock   = RunDir + "/firewalld.lock"
	hostLock        = RunDir + "/lock"
)

const (
	// patience bounds the wait for a lock that does not change hands.
	patience = 10 * time.Second
	// longestQueue bounds the wait for one that does.
	longestQueue = 2 * time.Minute
)

// Lock is a held lock. A child process shares it, so that an iptables or an
// IPAM plugin that outlives a killed gangway finishes before the next call starts.
type Lock struct {
	Path string
	fd   int
	set  lockCall
}

// BusyError is the answer to a try for a lock that someone else holds.
type BusyError struct{ Path string }

func (e *BusyError) Error() string { return "another process holds the lock " + e.Path }

// IsBusy reports whether err is a BusyError.
func IsBusy(err error) bool {
	_, busy := errors.AsType[*BusyError](err)
	return busy
}

// lockCall takes a lock on fd, with or without waiting, or drops it.
type lockCall func(fd int, how lockMode) error

type lockMode int

const (
	tryLock lockMode = iota
	waitLock
	dropLock
)

// Unlock releases l.
func (l *Lock) Unlock() {
	_ = l.set(l.fd, dropLock)
	_ = unix.Close(l.fd)
}

// Intact reports whether l still keeps others out, which ends when its file is deleted.
func (l *Lock) Intact() bool {
	var stat unix.Stat_t
	return unix.Fstat(l.fd, &stat) != nil || stat.Nlink > 0
}

// LockHost guards the plan, the records, and gangway's own links and tables. It
// is never held while another program runs.
func LockHost() (*Lock, error) { return LockFile(hostLock) }

// LockFirewalls guards changes to rules that are in other programs' hands.
func LockFirewalls() (*Lock, error) { return LockFile(firewallLock) }

// TryLockFirewalls is LockFirewalls, but does not wait.
func TryLockFirewalls() (*Lock, error) { return TryLockFile(firewallLock) }

// LockFirewalld is held while a call compares and mends firewalld's zones. No
// call holds it together with LockFirewalls.
func LockFirewalld() (*Lock, error) { return LockFile(firewalldLock) }

// LockFile takes the flock of a file, making it if need be.
func LockFile(path string) (*Lock, error) { return acquire(path, wholeFile, waitLock) }

// TryLockFile is LockFile, but does not wait.
func TryLockFile(path string) (*Lock, error) { return acquire(path, wholeFile, tryLock) }

// LockAttachment is held while an ADD, CHECK or DEL of that attachment runs.
func LockAttachment(name string) (*Lock, error) {
	return acquire(attachmentLocks, oneByte(name, unix.F_WRLCK), waitLock)
}

// TryLockAttachment is LockAttachment, but does not wait.
func TryLockAttachment(name string) (*Lock, error) {
	return acquire(attachmentLocks, oneByte(name, unix.F_WRLCK), tryLock)
}

// Busy reports whether anyone holds an attachment's lock. It takes none itself.
func Busy(name string) bool {
	fd, err := unix.Open(attachmentLocks, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	region := byteOf(name)
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &region) == nil && region.Type != unix.F_UNLCK
}

// announcement stands among the attachments' names, none of which has a space.
const announcement = "a new bridge"

// LockAnnouncement is held while the network managers hear of a bridge that the plan
// does not have yet. Any number may hold it, so it never waits.
func LockAnnouncement() (*Lock, error) {
	return acquire(attachmentLocks, oneByte(announcement, unix.F_RDLCK), tryLock)
}

// Announcing reports whether anyone holds LockAnnouncement.
func Announcing() bool { return Busy(announcement) }

func wholeFile(fd int, how lockMode) error {
	return unix.Flock(fd, [...]int{unix.LOCK_EX | unix.LOCK_NB, unix.LOCK_EX, unix.LOCK_UN}[how])
}

// byteOf returns the byte that name hashes to. One file serves all attachments,
// so that there is no file to leak, and none to create on a full disk.
func byteOf(name string) unix.Flock_t {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(name))
	return unix.Flock_t{Type: unix.F_WRLCK, Start: int64(hash.Sum64() >> 2), Len: 1}
}

func oneByte(name string, kind int16) lockCall {
	return func(fd int, how lockMode) error {
		command, region := unix.F_OFD_SETLK, byteOf(name)
		region.Type = kind
		switch how {
		case waitLock:
			command = unix.F_OFD_SETLKW
		case dropLock:
			region.Type = unix.F_UNLCK
		}
		return unix.FcntlFlock(uintptr(fd), command, &region)
	}
}

func acquire(path string, set lockCall, how lockMode) (*Lock, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT, 0o600)
	if errors.Is(err, unix.ENOENT) {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return nil, err
		}
		fd, err = unix.Open(path, unix.O_RDWR|unix.O_CREAT, 0o600)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	lock := &Lock{Path: path, fd: fd, set: set}
	switch err := set(fd, tryLock); {
	case err == nil:
		return lock, nil
	case !errors.Is(err, unix.EAGAIN):
		lock.Unlock()
		return nil, &fs.PathError{Op: "lock", Path: path, Err: err}
	case how == tryLock:
		lock.Unlock()
		return nil, &BusyError{path}
	}
	if err := lock.await(); err != nil {
		return nil, err
	}
	if !lock.Intact() { // newcomers are queuing on a new file
		lock.Unlock()
		return acquire(path, set, how)
	}
	return lock, nil
}

// await queues for l, and disposes of it on failure. A waiter that gets its
// turn touches the file, which tells the others a long queue from a stuck holder.
func (l *Lock) await() error {
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			err = l.set(l.fd, waitLock)
		}
	}()
	start, turn := time.Now(), l.lastTurns()
	for {
		select {
		case <-done:
			if err != nil {
				l.Unlock()
				return &fs.PathError{Op: "lock", Path: l.Path, Err: err}
			}
			if l.Path != attachmentLocks {
				_ = unix.Futimes(l.fd, nil)
			}
			return nil
		case <-time.After(patience):
		}
		before := turn
		if turn = l.lastTurns(); turn == before || time.Since(start) > longestQueue {
			go func() { <-done; l.Unlock() }()
			return cnierr.New(types.ErrTryAgainLater, "another process has held the lock %s for %s; try again, or find it with `fuser -v %[1]s`",
				l.Path, time.Since(start).Round(time.Second))
		}
	}
}

// lastTurns returns when l and the host's lock last changed hands. The holder of any
// other lock may be in the queue for the host's, and is not stuck while that moves.
func (l *Lock) lastTurns() [2]unix.Timespec {
	var own, host unix.Stat_t
	_ = unix.Fstat(l.fd, &own)
	_ = unix.Stat(hostLock, &host)
	return [2]unix.Timespec{own.Mtim, host.Mtim}
}
