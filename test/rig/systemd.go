package rig

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// bootScript gives systemd a root of its own, in which the real machine's
// settings are read-only. Of its units, only those that stay inside it remain.
const bootScript = `debian=$1 disk=$2; shift 2
mount --make-rprivate /
mkdir -p "$disk/upper" "$disk/work" "$disk/root"
mount -t overlay overlay -o "lowerdir=$debian,upperdir=$disk/upper,workdir=$disk/work" "$disk/root"
cd "$disk/root"
for top in dev run; do mount -t tmpfs -o mode=755 tmpfs $top; done
for name in null zero full random urandom tty; do : >dev/$name; mount --bind /dev/$name dev/$name; done
for shared; do mkdir -p ".$shared"; mount --bind -o ro "$shared" ".$shared"; done
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
cat /proc/sys/kernel/random/uuid >run/boot_id
mount --bind run/boot_id proc/sys/kernel/random/boot_id
if [ ! -e etc/passwd ]; then
	find usr/lib/systemd/system/*.wants -type l ! -name 'systemd-journald*' ! -name 'dbus.*' -delete
	rm -r usr/lib/systemd/system-generators usr/lib/systemd/system/tmp.mount
	rm -rf var/run; ln -s /run var/run
	tr -d - <run/boot_id >etc/machine-id
	chroot . systemd-sysusers
	for name in iptables ip6tables; do
		for part in "" -save -restore; do ln -s xtables-nft-multi usr/sbin/$name$part; done
	done
fi
mkdir -p old
pivot_root . old
umount --lazy /old
exec setpriv --bounding-set=-sys_module,-sys_time,-sys_boot,-sys_rawio,-syslog,-mknod env -i container=other /usr/lib/systemd/systemd --unit=multi-user.target`

// A Systemd is a host whose first process is systemd, on a small Debian of its own.
type Systemd struct {
	*Host
	// args are bootScript's.
	args   []string
	cgroup *os.File
}

// SystemdHost boots a Systemd on the LAN. Of the real machine it sees the
// checkout and the shared folders, read-only. It needs real root.
func (l *LAN) SystemdHost(name string, shared ...string) *Systemd {
	t := l.Router.t
	t.Helper()
	marker, err := exec.LookPath("systemd-analyze-boot")
	if err != nil {
		t.Fatalf(`%v; run "make e2e"`, err)
	}
	marker, err = filepath.EvalSymlinks(marker)
	must(t, err)
	s := &Systemd{
		args:   append([]string{filepath.Join(filepath.Dir(marker), "root"), t.TempDir(), Path(t)}, shared...),
		cgroup: childCgroup(t),
	}
	s.Host = l.Host(name)
	s.start()
	return s
}

// Reboot cuts the power and boots again. Only /run and /dev are lost.
func (s *Systemd) Reboot() {
	s.t.Helper()
	s.Host.Reboot()
	s.start()
}

// start puts systemd's namespaces in the place of the host's, but for the network.
func (s *Systemd) start() {
	s.t.Helper()
	var output bytes.Buffer
	cmd := exec.Command("nsenter", append([]string{"--net=" + s.machine.proc("ns/net"), "sh", "-ec", bootScript, "sh"}, s.args...)...)
	cmd.Stdout, cmd.Stderr = &output, &output
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC | unix.CLONE_NEWCGROUP,
		UseCgroupFD: true, CgroupFD: int(s.cgroup.Fd()), Setsid: true, Pdeathsig: unix.SIGKILL,
	}
	// systemd is killed when the thread that started it ends, however that happens.
	started, end := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread()
		started <- cmd.Start()
		<-end
	}()
	must(s.t, <-started)
	booted := &machine{holder: cmd, lifeline: closerFunc(func() { close(end) })}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		_, err := os.Stat(booted.proc("root/run/systemd/private"))
		if comm, _ := os.ReadFile(booted.proc("comm")); err == nil && string(comm) == "systemd\n" {
			break
		}
		if time.Now().After(deadline) {
			booted.stop()
			s.t.Fatalf("%s: systemd did not start: %s", s.Name, &output)
		}
	}
	s.machine.stop()
	s.machine = booted
	if out := s.Try("/usr/bin/systemctl", "is-system-running", "--wait"); out.ExitCode != 0 {
		s.t.Fatalf("%s: boot: %v%v", s.Name, out, s.Try("/usr/bin/journalctl", "--boot"))
	}
}

// childCgroup makes a cgroup v2 below the test's own. Call it before making the
// host: clean-ups run in reverse, and only an empty cgroup can be removed.
func childCgroup(t testing.TB) *os.File {
	t.Helper()
	root := "/sys/fs/cgroup"
	if _, err := os.Stat(root + "/unified"); err == nil {
		root += "/unified"
	}
	own, err := os.ReadFile("/proc/self/cgroup")
	must(t, err)
	_, path, _ := strings.Cut("\n"+string(own), "\n0::")
	dir := filepath.Join(root, strings.TrimSpace(path), "gangway-e2e-"+rand.Text())
	if err := os.Mkdir(dir, 0o755); err != nil {
		t.Fatalf(`systemd needs a cgroup v2 (%v); run "GANGWAY_PRIVILEGE=sudo make e2e"`, err)
	}
	cgroup, err := os.Open(dir)
	must(t, err)
	t.Cleanup(func() {
		cgroup.Close()
		Eventually(t, time.Minute, func() error { return removeCgroup(dir) })
	})
	return cgroup
}

func removeCgroup(dir string) error {
	var dirs []string
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return err
	})
	for _, path := range slices.Backward(dirs) {
		if err := os.Remove(path); err != nil {
			return fmt.Errorf("remove the cgroup: %w", err)
		}
	}
	return err
}
