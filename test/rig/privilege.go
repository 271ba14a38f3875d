package rig

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

var (
	tryUnshare = sync.OnceValue(func() error {
		done := make(chan error)
		go func() {
			runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
			done <- unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWNS)
		}()
		return <-done
	})
	tellOnce sync.Once
)

// NeedPrivilege skips the test if it may not make namespaces. Under make, which
// skips nothing that it can run, it fails the test instead.
func NeedPrivilege(t testing.TB) {
	t.Helper()
	err := tryUnshare()
	if err == nil {
		return
	}
	reason := fmt.Sprintf(`no privilege to make namespaces (%v); "make test" gains it`, err)
	if os.Getenv(prebuiltEnv) != "" {
		t.Fatal(reason)
	}
	tellOnce.Do(func() {
		dir, _ := os.Getwd()
		tellGoTest(fmt.Sprintf("SKIP\t%s: the tests that use the kernel: %s\n", dir, reason))
	})
	t.Skip(reason)
}

// tellGoTest writes to the terminal or pipe of "go test", which hides all that a
// passing package prints. In a file, its next line would overwrite the text.
func tellGoTest(text string) {
	path := fmt.Sprintf("/proc/%d/fd/2", os.Getppid())
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		_ = os.WriteFile(path, []byte(text), 0)
	}
}
