package test

import (
	"os"

	"golang.org/x/sys/unix"
)

// holdLock takes the flock of one of the host's files, until unlock is called or the test ends.
func (s *site) holdLock(path string) (unlock func()) {
	s.t.Helper()
	var lock *os.File
	s.host.MustDo(func() (err error) {
		if lock, err = os.Open(path); err != nil {
			return err
		}
		return unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	})
	// A process that was forked meanwhile may share the file, so closing it is not enough.
	unlock = func() { _ = unix.Flock(int(lock.Fd()), unix.LOCK_UN) }
	s.t.Cleanup(func() { unlock(); lock.Close() })
	return unlock
}
