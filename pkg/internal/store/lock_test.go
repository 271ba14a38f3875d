package store

import (
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestLockAdmitsOneAtATime(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "lock")
	var inside atomic.Int32
	var holders sync.WaitGroup
	for range 20 {
		holders.Go(func() {
			lock, err := LockFile(path)
			if err != nil {
				t.Error(err)
				return
			}
			defer lock.Unlock()
			if inside.Add(1) > 1 {
				t.Error("two hold the lock")
			}
			time.Sleep(time.Millisecond)
			inside.Add(-1)
		})
	}
	holders.Wait()
}

func TestAttachmentsLockApart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	try := func(name string) *Lock {
		lock, err := acquire(path, oneByte(name, unix.F_WRLCK), tryLock)
		if err != nil && !IsBusy(err) {
			t.Fatal(err)
		}
		return lock
	}
	web, db := try("web"), try("db")
	if web == nil || db == nil || try("web") != nil {
		t.Fatal("want one holder for each name")
	}
	defer db.Unlock()
	web.Unlock()
	if web = try("web"); web == nil || try("db") != nil {
		t.Fatal("want web released, and db still held")
	}
	web.Unlock()
}
