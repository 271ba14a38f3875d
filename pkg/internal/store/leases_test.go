package store

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

var leased = netip.MustParseAddr("10.0.0.2")

func TestReleaseFreesOnlyItsOwn(t *testing.T) {
	for text, freed := range map[string]bool{
		"web\r\neth0": true, "web\r\neth0\n": true, "web": true, "we": true, "": true, "\x00\x00\x00": true,
		"web\r\neth1": false, "web2\r\neth0": false, "we\r\neth0": false, "db": false,
	} {
		leases := openLeases(t)
		must(t, os.WriteFile(leases.path(leased), []byte(text), 0o600))
		for range 2 {
			must(t, leases.Release(leased, kernel.Key{ContainerID: "web", IfName: "eth0"}))
		}
		if exists(leases.path(leased)) == freed {
			t.Errorf("%q: want freed to be %t", text, freed)
		}
	}
}

func TestReadingLeavesNoTrace(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "mynet")
	leases, err := OpenLeases(dir, nil)
	must(t, err)
	defer leases.Close()
	if all, err := leases.All(); err != nil || len(all) > 0 || exists(dir) {
		t.Errorf("got %v, %v; the folder exists: %t", all, err, exists(dir))
	}
}

func TestFolderGoesOnlyWhenEmpty(t *testing.T) {
	leases := openLeases(t)
	must(t, leases.Put(leased, kernel.Key{ContainerID: "web", IfName: "eth0"}))
	must(t, leases.Advance(0, leased))
	if must(t, leases.RemoveIfEmpty()); len(filesIn(t, string(leases.Folder))) != 3 {
		t.Errorf("left %q", filesIn(t, string(leases.Folder)))
	}
	must(t, leases.Remove(leased))
	if must(t, leases.RemoveIfEmpty()); exists(string(leases.Folder)) {
		t.Error("the folder stays")
	}
}

func FuzzLease(f *testing.F) {
	for _, seed := range []string{"web\r\neth0", "web", "", "\x00\x00", "a-much-longer-id\r\neth0\r\nx", "\xff\r\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		leases := openLeases(t)
		must(t, leases.Put(leased, kernel.Key{}))
		must(t, os.WriteFile(leases.path(leased), []byte(text), 0o600))
		all, err := leases.All()
		must(t, err)
		lease, taken := all[leased]
		if !taken || !lease.Torn() && !lease.Names(lease.Key()) {
			t.Fatalf("%q is no lease, or does not name its holder %+v", text, lease.Key())
		}
		next := kernel.Key{ContainerID: "next", IfName: "eth0"}
		must(t, leases.Put(leased, next))
		if lease, _, err := leases.Get(leased); err != nil || lease.Key() != next {
			t.Fatalf("written over %q, the lease is %q: %v", text, lease, err)
		}
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openLeases(t *testing.T) *Leases {
	t.Helper()
	leases, err := OpenLeases(t.TempDir(), nil)
	must(t, err)
	t.Cleanup(leases.Close)
	return leases
}

func filesIn(t *testing.T, dir string) map[string]string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	files := map[string]string{}
	for _, entry := range entries {
		text, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		must(t, err)
		files[entry.Name()] = string(text)
	}
	return files
}
