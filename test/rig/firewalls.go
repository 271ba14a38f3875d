package rig

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// findFirewall returns the file that a program on PATH leads to.
func (h *Host) findFirewall(program string) string {
	h.t.Helper()
	path, err := exec.LookPath(program)
	if err != nil && os.Getenv("GANGWAY_E2E_FIREWALLS") != "1" {
		h.t.Skipf("%s is not on PATH; to have it fetched, run make with GANGWAY_E2E_FIREWALLS=1", program)
	}
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		h.t.Fatal(err)
	}
	return path
}

// InstallFirewall gives the host, and not the real machine, the files of the
// package that has program, and an /etc that it can write to.
func (h *Host) InstallFirewall(program string) {
	h.t.Helper()
	path := h.findFirewall(program)
	// /etc is copied, as a user namespace may not put an overlay on a folder with mounts in it.
	h.Run("sh", "-ec", `mkdir -p /run/own/etc /run/own/usr/lib
		cp -RPp /etc/. /run/own/etc 2>/dev/null || true
		if [ -d "$0/etc" ] && [ "$0" != / ]; then
			cp -R "$0/etc" "$0/usr" /run/own
			[ ! -d "$0/lib" ] || cp -R "$0/lib" /run/own/usr
			for dir in lib share sbin; do mount -t overlay -o "lowerdir=/run/own/usr/$dir:/usr/$dir" overlay "/usr/$dir"; done
		fi
		mount --bind /run/own/etc /etc`, filepath.Join(path, "../../.."))
}

const (
	firewalldPatience = time.Minute
	// privateBus is a system bus on the host's own /run, which starts no services.
	privateBus = `<busconfig>
		<type>system</type>
		<listen>unix:path=/run/dbus/system_bus_socket</listen>
		<auth>EXTERNAL</auth>
		<policy context="default"><allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
	</busconfig>`
)

// StartBus gives the host a system bus of its own.
func (h *Host) StartBus() {
	h.t.Helper()
	h.WriteFile("/run/dbus/bus.conf", privateBus)
	h.Sh("dbus-daemon --config-file /run/dbus/bus.conf --fork >/dev/null 2>&1")
}

// StartFirewalld starts this machine's firewalld with its defaults, but for the back end.
func (h *Host) StartFirewalld(backend string) {
	h.t.Helper()
	h.InstallFirewall("firewalld")
	h.startFirewalld(backend, exec.Command("firewalld"))
}

// StartFirewalld2 starts that of Debian trixie. firewall-cmd stays this machine's.
func (h *Host) StartFirewalld2(backend string) {
	h.t.Helper()
	h.InstallFirewall("firewalld")
	python := h.findFirewall("python3.13-trixie")
	root := filepath.Join(filepath.Dir(python), "root")
	daemon := exec.Command(python, root+"/usr/sbin/firewalld", "--default-config", root+"/usr/lib/firewalld")
	typelibs, _ := filepath.Glob(root + "/usr/lib/*/girepository-1.0")
	daemon.Env = append(os.Environ(), "GI_TYPELIB_PATH="+strings.Join(typelibs, ":"))
	h.startFirewalld(backend, daemon)
}

func (h *Host) startFirewalld(backend string, daemon *exec.Cmd) {
	h.t.Helper()
	h.WriteFile("/run/firewalld-config/firewalld.conf", "CleanupModulesOnExit=no\nFirewallBackend="+backend+"\n")
	h.StartBus()
	daemon.Args = append(daemon.Args, "--nofork", "--system-config", "/run/firewalld-config")
	process := h.Start(daemon)
	Eventually(h.t, firewalldPatience, func() error {
		if process.Ended() {
			h.t.Fatalf("firewalld ended: %v", process.Wait())
		}
		if out := h.Try("firewall-cmd", "--state"); out.ExitCode != 0 {
			return errors.New(out.String() + h.Try("cat", "/var/log/firewalld").Stdout)
		}
		return nil
	})
}
