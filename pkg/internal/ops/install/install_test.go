package install

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// Stand-ins for two releases of gangway. The end-to-end tests use the real one.
const (
	release1 = "\x7fELF " + buildMark + " 1"
	release2 = "\x7fELF " + buildMark + " 2"
)

// tree is what a folder holds: each file's contents, or "-> target" for a link.
type tree map[string]string

// host is a plugin folder and a ledger.
type host struct {
	*testing.T
	bin, ledger string
}

func newHost(t *testing.T, plugins tree) host {
	h := host{t, filepath.Join(t.TempDir(), "cni bin"), filepath.Join(t.TempDir(), "gangway")}
	h.write(plugins)
	return h
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// write writes as cp would: through whatever is there.
func (h host) write(files tree) {
	h.Helper()
	for name, contents := range files {
		must(h.T, os.MkdirAll(h.bin, 0o755))
		if target, ok := strings.CutPrefix(contents, "-> "); ok {
			must(h.T, os.Symlink(target, filepath.Join(h.bin, name)))
		} else {
			must(h.T, os.WriteFile(filepath.Join(h.bin, name), []byte(contents), 0o750))
		}
	}
}

// with runs f on the ledger and returns what it says it did.
func (h host) with(f func(*Ledger) error) string {
	h.Helper()
	l, err := Open(h.ledger)
	must(h.T, err)
	must(h.T, f(l))
	must(h.T, l.Close())
	return strings.Join(l.Changes, "\n")
}

func (h host) install(binary string, dropIn bool) string {
	h.Helper()
	return h.with(func(l *Ledger) error { return l.Plugins([]byte(binary), h.bin, dropIn) })
}

func (h host) uninstall(dirs ...string) string {
	h.Helper()
	return h.with(func(l *Ledger) error {
		paths, err := l.Files(dirs...)
		must(h.T, err)
		return l.Uninstall(paths)
	})
}

func (h host) want(dir string, want tree) {
	h.Helper()
	entries, err := os.ReadDir(dir)
	must(h.T, err)
	got := tree{}
	for _, entry := range entries {
		f, err := readFile(filepath.Join(dir, entry.Name()))
		must(h.T, err)
		got[entry.Name()] = string(f.data)
		if f.mode.Type() == fs.ModeSymlink {
			got[entry.Name()] = "-> " + string(f.data)
		}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		h.Errorf("%s (-want +got):\n%s", dir, diff)
	}
}

func (h host) wantNoLedger() {
	h.Helper()
	if _, err := os.Stat(h.ledger); err == nil {
		h.Errorf("%s is left", h.ledger)
	}
}

func everyName(binary string) tree {
	return tree{"gangway": binary, "loopback": binary, "bridge": binary, "host-local": binary, "firewall": binary, "portmap": binary}
}

func TestInstallAddsLoopbackAndRefreshesIt(t *testing.T) {
	h := newHost(t, nil)
	h.install(release1, false)
	h.want(h.bin, tree{"gangway": release1, "loopback": release1})
	h.install(release2, false)
	h.want(h.bin, tree{"gangway": release2, "loopback": release2})
	if said := h.install(release2, false); strings.Contains(said, "installed") {
		t.Errorf("a repeat says %q", said)
	}
	h.uninstall()
	h.want(h.bin, tree{})
	h.wantNoLedger()
}

func TestInstallLeavesOtherPlugins(t *testing.T) {
	h := newHost(t, tree{"loopback": "reference", "bridge": "reference"})
	h.install(release1, false)
	h.want(h.bin, tree{"gangway": release1, "loopback": "reference", "bridge": "reference"})
	h.uninstall()
	h.want(h.bin, tree{"loopback": "reference", "bridge": "reference"})
}

func TestAnotherInstallerCannotReplaceGangway(t *testing.T) {
	h := newHost(t, nil)
	h.install(release1, false)
	h.write(tree{"loopback": "reference"})
	h.install(release1, false)
	h.want(h.bin, tree{"gangway": release1, "loopback": "reference"})
	if said := h.uninstall(); !strings.Contains(said, "left "+h.bin+"/loopback") {
		t.Errorf("uninstall says %q", said)
	}
	h.want(h.bin, tree{"loopback": "reference"})
}

func TestLinksToGangwayBecomeCopies(t *testing.T) {
	h := newHost(t, tree{"gangway": release1, "portmap": "-> gangway"})
	h.install(release2, false)
	h.want(h.bin, tree{"gangway": release2, "loopback": release2, "portmap": release2})
}

func TestAPackagesBinaryIsLeftToThePackage(t *testing.T) {
	h := newHost(t, tree{"gangway": release1})
	must(t, os.Chmod(filepath.Join(h.bin, "gangway"), 0o755))
	h.install(release1, false)
	h.uninstall()
	h.want(h.bin, tree{"gangway": release1})
}

func TestDropInKeepsAndReturnsTheOriginals(t *testing.T) {
	before := tree{"bridge": "reference", "host-local": "-> multicall", "loopback": "-> nowhere", "multicall": "k3s"}
	h := newHost(t, before)
	h.install(release1, true)
	h.install(release1, true)
	h.install(release2, false)
	during := everyName(release2)
	during["multicall"] = "k3s"
	h.want(h.bin, during)

	h.uninstall()
	h.want(h.bin, before)
	h.wantNoLedger()
	if info, err := os.Stat(filepath.Join(h.bin, "bridge")); err != nil || info.Mode()&0o007 != 0 || info.Mode()&0o100 == 0 {
		t.Errorf("bridge did not get its mode back: %v, %v", info, err)
	}
}

func TestDropInAndAnUpgradeOfTheReference(t *testing.T) {
	h := newHost(t, tree{"bridge": "old", "portmap": "old"})
	h.install(release1, true)
	h.write(tree{"bridge": "new"})
	if said := h.install(release1, false); !strings.Contains(said, "bridge, which is no longer gangway") {
		t.Errorf("install says %q", said)
	}
	h.install(release1, true)
	h.write(tree{"portmap": "new"})
	h.uninstall()
	h.want(h.bin, tree{"bridge": "new", "portmap": "new"})
	h.want(filepath.Join(h.ledger, "originals", h.bin), tree{"portmap": "old", "bridge." + file{data: []byte("old")}.sum()[:12]: "old"})
}

func TestADamagedLedgerLosesNoOriginal(t *testing.T) {
	h := newHost(t, tree{"bridge": "reference"})
	h.install(release1, true)
	path := filepath.Join(h.ledger, "installed.json")
	must(t, os.WriteFile(path, []byte("{"), 0o600))
	if _, err := Open(h.ledger); err == nil || !strings.Contains(err.Error(), "delete it and run gangway install") {
		t.Fatalf("got %v", err)
	}
	must(t, os.Remove(path))
	h.install(release2, false)
	h.uninstall()
	h.want(h.bin, tree{"bridge": "reference"})
}

func TestUninstallFromOneFolder(t *testing.T) {
	h := newHost(t, nil)
	other := host{t, t.TempDir(), h.ledger}
	h.install(release1, false)
	other.install(release1, false)
	h.uninstall(other.bin)
	h.want(other.bin, tree{})
	h.want(h.bin, tree{"gangway": release1, "loopback": release1})
}

func TestConflistReplacesAndReturnsAnother(t *testing.T) {
	h := newHost(t, tree{"a.conflist": "theirs"})
	for _, c := range []*validate.File{{Path: "x/a.conflist", Data: []byte("1")}, {Path: "a.conflist", Data: []byte("2")}, {Path: "b.conflist", Data: []byte("3")}} {
		h.with(func(l *Ledger) error { return l.Conflist(c, h.bin) })
	}
	h.want(h.bin, tree{"a.conflist": "2", "b.conflist": "3"})
	h.write(tree{"b.conflist": "edited"})
	h.uninstall()
	h.want(h.bin, tree{"a.conflist": "theirs", "b.conflist": "edited"})
}

func TestInstallWhileARuntimeCallsThePlugin(t *testing.T) {
	path, err := exec.LookPath("true")
	must(t, err)
	program, err := os.ReadFile(path)
	must(t, err)
	h := newHost(t, nil)
	h.install(string(program), false)

	// The caller is another process: a fork of this one would hold the new file
	// open for writing. It ends at the first failure, or when told to.
	stop := filepath.Join(t.TempDir(), "stop")
	caller := exec.CommandContext(t.Context(), "sh", "-ec", `"$0"; echo; until [ -e "$1" ]; do "$0"; done`, filepath.Join(h.bin, "gangway"), stop)
	var stderr strings.Builder
	caller.Stderr = &stderr
	stdout, err := caller.StdoutPipe()
	must(t, err)
	must(t, caller.Start())
	_, err = stdout.Read(make([]byte, 1))
	must(t, err)

	var installers sync.WaitGroup
	for i := range 2 {
		installers.Go(func() {
			for j := range 10 {
				h.install(string(program)+strings.Repeat("x", 1+10*i+j), false)
			}
		})
	}
	installers.Wait()
	must(t, os.WriteFile(stop, nil, 0o600))
	if err := caller.Wait(); err != nil {
		t.Errorf("a call failed: %v: %s", err, stderr.String())
	}
}
