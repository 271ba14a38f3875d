// Package rig builds throwaway hosts, LANs and containers out of namespaces,
// runs the built gangway binary on them, and sends real packets between them.
//
//	lan := rig.NewLAN(t)
//	host, client := lan.Host("host"), lan.Client("client")
//	host.DropForward()
//	web := host.Container("web")
//	web.Serve(80)
//	web.MustAdd(conflist, rig.Publish(8080, 80))
//	client.Reaches(rig.TCP(host.IPv4, 8080), "web")
//	client.Blocked(rig.TCP(host.IPv4, 80))
//
// Nothing is linked to the machine's own network, and everything ends with the
// test that made it, so tests may run in parallel. Failures are reported to
// that test. Probes and methods that return an error are safe to call from
// several goroutines.
//
// The rig needs root, if only in a user namespace; "make test" arranges that.
// A plain "go test" that lacks it skips the tests that make a host.
package rig

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// prebuiltEnv is set by the Makefile, which builds before it gains privilege
// so that root owns nothing in the checkout or the Go caches.
const prebuiltEnv = "GANGWAY_TEST_PREBUILT"

var (
	findRoot = sync.OnceValues(func() (string, error) {
		dir, err := os.Getwd()
		for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
			if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
				return dir, nil
			}
		}
		return "", fmt.Errorf("no go.mod above the working directory; run the tests in a checkout")
	})
	buildGangway   = sync.OnceValue(func() error { return build("build") })
	buildReference = sync.OnceValue(func() error { return build("reference") })
	buildReleased  = sync.OnceValue(func() error { return build("released") })
)

// Path returns the absolute path of a file in the repository.
func Path(t testing.TB, elem ...string) string {
	t.Helper()
	root, err := findRoot()
	must(t, err)
	return filepath.Join(append([]string{root}, elem...)...)
}

// Gangway builds the binary, once, and returns its path.
func Gangway(t testing.TB) string {
	t.Helper()
	must(t, buildGangway())
	return Path(t, "bin", "gangway")
}

// ReferenceDir builds cnitool and the reference plugins that go.mod lists as
// tools, once, and returns their folder.
func ReferenceDir(t testing.TB) string {
	t.Helper()
	must(t, buildReference())
	return Path(t, ".tools", "reference")
}

// Released builds the earlier releases, once, and returns the path of one. They
// come from the repository's history, so no test of "make test" may need them.
func Released(t testing.TB, version string) string {
	t.Helper()
	must(t, buildReleased())
	return Path(t, ".tools", "released", version, "gangway")
}

func build(target string) error {
	root, err := findRoot()
	if err != nil {
		return err
	}
	// Go caches a test's result until a file that the test looked at changes.
	for _, dir := range []string{"pkg", "plugins"} {
		_ = filepath.Walk(filepath.Join(root, dir), func(string, fs.FileInfo, error) error { return nil })
	}
	if os.Getenv(prebuiltEnv) != "" {
		return nil
	}
	// The tests of several packages may be building at once.
	lock, err := os.Open(root)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", root, err)
	}
	if out, err := exec.Command("make", "-C", root, target).CombinedOutput(); err != nil {
		return fmt.Errorf("make %s: %w\n%s", target, err, out)
	}
	return nil
}

// Conflist returns a conflist for a network whose first plugin is gangway with
// all of its capabilities. keys are that entry's other JSON members, without
// braces, and later are whole entries that follow it.
func Conflist(name, keys string, later ...string) string {
	entry := `{"type": "gangway", "capabilities": {"portMappings": true, "ips": true, "ipRanges": true, "mac": true, "dns": true}, ` + keys + `}`
	return Chain("1.1.0", name, append([]string{entry}, later...)...)
}

// Chain returns a conflist made of the given plugin entries.
func Chain(cniVersion, name string, entries ...string) string {
	return fmt.Sprintf(`{"cniVersion": %q, "name": %q, "plugins": [%s]}`, cniVersion, name, strings.Join(entries, ", "))
}

// Example returns the text of a file in conflist-examples.
func Example(t testing.TB, file string) string {
	t.Helper()
	text, err := os.ReadFile(Path(t, "conflist-examples", file))
	must(t, err)
	return string(text)
}

// Eventually ends the test unless try succeeds within timeout.
func Eventually(t testing.TB, timeout time.Duration, try func() error) {
	t.Helper()
	if err := retry(timeout, try); err != nil {
		t.Fatalf("after %v: %v", timeout, err)
	}
}

func retry(timeout time.Duration, try func() error) error {
	deadline := time.Now().Add(timeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		if err := try(); err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
