package install

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unicode"
)

// WatcherUnit is the systemd unit that runs the watcher.
const WatcherUnit = "gangway-repair.service"

// unitPath is where install writes the unit, unless a package's will do.
const unitPath = "/etc/systemd/system/" + WatcherUnit

// packagedUnitDirs are where "make install" and the packages put the unit, in
// the order that systemd looks.
var packagedUnitDirs = []string{"/usr/local/lib/systemd/system", "/usr/lib/systemd/system"}

// unitText runs the plugin in UsualPluginDir.
//
//go:embed gangway-repair.service
var unitText string

// copiedUnitSums are the units of 0.1.0 and 0.2.0, which operators copied to unitPath by hand.
var copiedUnitSums = []string{
	"fede150d61120acb646724614730b3d324d40079d97a386310065939628eb85c",
	"aef295bcb31d26d04588154aaea3066d2890d6310cbf9f4f3020c161c994e11f",
}

// watcherChoice is what the ledger knows of the watcher. Only the first install
// that can enable the unit does so, so an upgrade leaves a disabled one disabled.
type watcherChoice string

const (
	// watcherWanted is a watcher that install has had no way to enable yet.
	watcherWanted   watcherChoice = "wanted"
	watcherSetUp    watcherChoice = "set-up"
	watcherDeclined watcherChoice = "declined"
)

// SystemdRuns reports whether systemd is this host's init system.
func SystemdRuns() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

// WatcherEnabled reports whether the unit starts at boot.
func WatcherEnabled() bool {
	links, _ := filepath.Glob("/etc/systemd/system/*.wants/" + WatcherUnit) // only a bad pattern fails
	return len(links) > 0
}

// WatcherExpected reports whether gangway was installed, and without --no-watcher.
func WatcherExpected() bool {
	choice := peek(LedgerDir).watcher
	return choice == watcherWanted || choice == watcherSetUp
}

// UnitInstalled reports whether systemd has a unit for the watcher, or a mask in its place.
func UnitInstalled() bool { return unitInForce() != "" }

func unitInForce() string {
	for _, dir := range append([]string{filepath.Dir(unitPath)}, packagedUnitDirs...) {
		path := filepath.Join(dir, WatcherUnit)
		if _, err := os.Lstat(path); err == nil {
			return path
		}
	}
	return ""
}

// DeclineWatcher keeps this and later installs from enabling the watcher.
func (l *Ledger) DeclineWatcher() error {
	l.watcher = watcherDeclined
	return l.save()
}

// Watcher installs the unit for the plugin in dir, and enables it if no install
// has before. It reports whether it did, so that the caller starts the unit.
func (l *Ledger) Watcher(dir string) (enabled bool, err error) {
	if l.watcher == "" {
		l.watcher = watcherWanted
	}
	if l.watcher == watcherWanted && (WatcherEnabled() || l.operatorHasUnit()) {
		l.watcher = watcherSetUp
	}
	if err := l.save(); err != nil || !SystemdRuns() {
		return false, err
	}
	if dir, err = trueName(dir); err != nil {
		return false, err
	}
	if why := UnfitForWatcher(dir); why != nil {
		l.notef("did not set the watcher up, since %v", why)
		return false, nil
	}
	if err := l.putUnit(dir); err != nil {
		return false, err
	}
	if err := systemctl("daemon-reload"); err != nil || l.watcher != watcherWanted {
		return false, err
	}
	if err := systemctl("enable", WatcherUnit); err != nil {
		return false, err
	}
	l.notef("enabled %s", WatcherUnit)
	l.watcher = watcherSetUp
	return true, l.save()
}

// operatorHasUnit reports whether the operator wrote, copied or masked the unit.
func (l *Ledger) operatorHasUnit() bool {
	_, ours := l.files[unitPath]
	return unitInForce() == unitPath && !ours
}

func (l *Ledger) putUnit(dir string) error {
	unit := file{[]byte(strings.Replace(unitText, execStart(UsualPluginDir), execStart(dir), 1)), 0o644}
	if inForce, _ := os.ReadFile(unitInForce()); bytes.Equal(inForce, unit.data) {
		return nil
	}
	old, err := readFile(unitPath)
	if err != nil {
		return err
	}
	if old != nil && slices.Contains(copiedUnitSums, old.sum()) {
		l.files[unitPath] = old.sum()
	}
	if old != nil && old.sum() != l.files[unitPath] {
		l.notef("left %s, which is not as gangway wrote it", unitPath)
		return nil
	}
	return l.put(unitPath, unit)
}

// execStart is the start of the unit's line that runs the plugin in dir.
func execStart(dir string) string {
	program := strings.ReplaceAll(filepath.Join(dir, "gangway"), "%", "%%")
	if strings.Contains(program, " ") {
		program = `"` + program + `"`
	}
	return "ExecStart=" + program + " "
}

// UnfitForWatcher says why systemd cannot, or must not, run the plugin in dir as root.
func UnfitForWatcher(dir string) error {
	dir, err := trueName(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // install would make it
	} else if err != nil {
		return err
	}
	if strings.ContainsAny(dir, `"'\`) || strings.ContainsFunc(dir, unicode.IsControl) {
		return fmt.Errorf("systemd runs no program from %q, whose name has a quote, a backslash or a control character", dir)
	}
	for path := filepath.Join(dir, "gangway"); path != "/"; path = filepath.Dir(path) {
		info, err := os.Stat(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		// Others cannot replace what root has put in a sticky folder.
		shared := info.Mode()&0o022 != 0 && info.Mode()&fs.ModeSticky == 0
		if shared || info.Sys().(*syscall.Stat_t).Uid != 0 {
			return fmt.Errorf("a user other than root can write to %s, and so could replace the watcher; "+
				"give it to root with chown and chmod go-w", path)
		}
	}
	return nil
}

// WatcherActive reports whether systemd is running the unit, or trying to.
func WatcherActive() bool {
	if !SystemdRuns() {
		return false
	}
	state, _ := exec.Command("systemctl", "is-active", WatcherUnit).Output() // fails for every state but one
	return bytes.HasPrefix(state, []byte("activ"))
}

// RestartWatcher starts the unit afresh, and waits for its first repair.
func RestartWatcher() error { return systemctl("restart", WatcherUnit) }

// StopWatcher stops the unit until it is next started.
func StopWatcher() error { return systemctl("stop", WatcherUnit) }

// WatcherLeftWithout reports whether the watcher has no program, now that the
// files in dirs are uninstalled.
func (l *Ledger) WatcherLeftWithout(dirs []string) bool {
	unit, err := os.ReadFile(unitInForce())
	if err != nil {
		return len(l.pluginDirs()) == 0
	}
	return slices.ContainsFunc(dirs, func(dir string) bool {
		dir, err := trueName(dir)
		return err == nil && bytes.Contains(unit, []byte(execStart(dir)))
	})
}

// RemoveWatcher disables the unit and removes it, if install wrote it. The next
// install then starts as the first did.
func (l *Ledger) RemoveWatcher() error {
	l.watcher = ""
	if SystemdRuns() && WatcherEnabled() {
		if err := systemctl("disable", WatcherUnit); err != nil {
			return err
		}
		l.notef("disabled %s", WatcherUnit)
	}
	if _, ours := l.files[unitPath]; !ours {
		return l.save()
	}
	if err := l.Uninstall([]string{unitPath}); err != nil || !SystemdRuns() {
		return err
	}
	return systemctl("daemon-reload")
}

func systemctl(args ...string) error {
	if out, err := exec.Command("systemctl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(out))
	}
	return nil
}
