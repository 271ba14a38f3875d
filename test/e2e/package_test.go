//go:build e2e

package e2e

import (
	"bytes"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// buildStep runs a program on the machine itself, where Go can fetch modules.
func buildStep(t *testing.T, dir, program string, args ...string) {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s %s: %v\n%s", program, strings.Join(args, " "), err, out)
	}
}

// publishCheckout commits the checkout as it stands to a new repository, and
// returns that repository's URL.
func publishCheckout(t *testing.T) string {
	t.Helper()
	origin := t.TempDir()
	buildStep(t, origin, "git", "init", "--bare")
	git := []string{
		"--git-dir", origin, "--work-tree", ".", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgSign=false",
		"-c", "maintenance.auto=false", "-c", "gc.auto=0", // or git may repack in the background, under a clone
	}
	buildStep(t, rig.Path(t), "git", append(git, "add", "--all")...)
	buildStep(t, rig.Path(t), "git", append(git, "commit", "--no-verify", "--message", "Test")...)
	return "file://" + origin
}

// cloneAndMake runs make in a fresh clone, and returns the clone.
func cloneAndMake(t *testing.T, url, umask string, args ...string) string {
	t.Helper()
	clone := t.TempDir()
	script := `umask "$1"; git clone "$2" .; shift 2; make "$@"`
	buildStep(t, clone, "sh", append([]string{"-ec", script, "sh", umask, url}, args...)...)
	return clone
}

// installHost makes a host whose changes to /usr and /opt end with it. The
// folders that get files are made beforehand, since root of a user namespace
// may not write to the machine's.
func installHost(lan *rig.LAN, folders ...string) *rig.Host {
	host := lan.Host("host")
	for _, folder := range folders {
		host.Run("mkdir", "-p", "/run/upper/"+folder)
	}
	host.Sh(`for top in usr opt; do
		mkdir -p /run/upper/$top /run/work/$top
		mount -t overlay overlay -o lowerdir=/$top,upperdir=/run/upper/$top,workdir=/run/work/$top /$top
	done
	mkdir -p /opt/cni
	mount -t tmpfs tmpfs /opt/cni`)
	host.DropForward()
	host.CNIPath = []string{"/opt/cni/bin"}
	return host
}

// wantMainJob attaches a container with the installed plugin, and checks egress
// and a published port. It returns what detaches the container.
func wantMainJob(t *testing.T, lan *rig.LAN, host *rig.Host) (detach func()) {
	t.Helper()
	conflist := rig.Example(t, "nomad.conflist")
	web := host.Container("web")
	web.Serve(80)
	lan.Internet.Serve(443)
	web.MustAdd(rig.Chain("0.3.1", "lo", `{"type": "loopback"}`), rig.IfName("lo"))
	web.MustAdd(conflist, rig.Publish(8080, 80))
	web.ReachesAll(rig.Targets(80, rig.Localhost4), "web")
	web.ReachesAll(rig.Targets(443, lan.Internet.IPv4), "internet")
	lan.Client("laptop").ReachesAll(rig.Targets(8080, host.IPv4), "web")
	return func() { web.MustDel(conflist) }
}

// systemctl stands in for systemd's, on a host whose one unit is gangway's. A
// start returns once the unit's command is watching, and a stop once it has ended.
const systemctl = `#!/bin/sh -e
cd /run/systemd
[ "$1" != --quiet ] || shift
case $1:$2 in
is-active:gangway-repair.service) test -e pid ;;
is-active:*) exit 3 ;;
start:*)
	: >log
	$(sed -n 's/^ExecStart=//p' "/usr/lib/systemd/system/$2") >>log 2>&1 &
	echo $! >pid
	until grep -q watching log; do kill -0 $!; sleep 0.1; done
	;;
stop:*)
	kill "$(cat pid)"
	while kill -0 "$(cat pid)" 2>/dev/null; do sleep 0.1; done
	rm pid
	;;
esac
`

func wantNoPlugins(t *testing.T, host *rig.Host) {
	t.Helper()
	if left := host.Run("find", "/opt/cni", "/run/upper", "/var/lib", "-type", "f", "-path", "*gangway*", "!", "-path", "*/dpkg/*", "-o", "-name", "loopback"); left != "" {
		t.Errorf("left behind:\n%s", left)
	}
}

func TestInstallFromAFreshClone(t *testing.T) {
	t.Parallel()
	clone := cloneAndMake(t, publishCheckout(t), "022")
	lan := rig.NewLAN(t)
	host := installHost(lan, "usr/local/bin")
	// As under sudo, there is no Go.
	host.Run("make", "-C", clone, "install", "GO=false")
	makefile := host.ReadFile(filepath.Join(clone, "Makefile"))
	if err := os.RemoveAll(clone); err != nil {
		t.Fatal(err)
	}

	detach := wantMainJob(t, lan, host)
	detach()
	host.WriteFile("/run/Makefile", makefile)
	host.Run("make", "-C", "/run", "uninstall")
	wantNoPlugins(t, host)
}

func TestPackages(t *testing.T) {
	t.Parallel()
	url, args := publishCheckout(t), []string{"dist", "VERSION=1.2.3", "ARCHES=" + runtime.GOARCH}
	dist := filepath.Join(t.TempDir(), "dist")
	clone := cloneAndMake(t, url, "022", args...)
	buildStep(t, clone, "mv", "dist", dist)
	if err := os.RemoveAll(clone); err != nil {
		t.Fatal(err)
	}
	base := filepath.Join(dist, "gangway_1.2.3_linux_"+runtime.GOARCH)
	folders := strings.Fields(rig.NewHost(t, "reader").Sh("dpkg-deb --fsys-tarfile %q | tar -t | grep '/$'", base+".deb"))

	t.Run("another clone builds the same bytes", func(t *testing.T) {
		again := filepath.Join(cloneAndMake(t, url, "077", args...), "dist")
		buildStep(t, again, "diff", "--recursive", ".", dist)
		buildStep(t, again, "sha256sum", "--check", "gangway_1.2.3_checksums.txt")
	})

	t.Run("tarball", func(t *testing.T) {
		lan := rig.NewLAN(t)
		host := installHost(lan)
		host.Sh("mkdir /run/unpacked; cd /run/unpacked; tar -xzf %q; ./gangway install; rm -r /run/unpacked", base+".tar.gz")
		binary, err := elf.NewFile(bytes.NewReader([]byte(host.ReadFile("/opt/cni/bin/gangway"))))
		if err != nil || binary.Section(".interp") != nil {
			t.Errorf("the binary is not static: %v", err)
		}
		wantMainJob(t, lan, host)
	})

	t.Run("deb", func(t *testing.T) {
		lan := rig.NewLAN(t)
		host := installHost(lan, folders...)
		host.WriteFile("/var/lib/dpkg/status", "")
		host.WriteFile("/run/systemd/systemctl", systemctl)
		host.Sh("chmod +x /run/systemd/systemctl; mkdir /run/systemd/system")
		dpkg := func(args ...string) []string {
			return append([]string{"PATH=/run/systemd:" + os.Getenv("PATH"), "dpkg"}, args...)
		}
		host.Run("env", dpkg("--install", base+".deb")...)
		if got := host.Run("/usr/bin/gangway", "version"); got != "gangway v1.2.3\n" {
			t.Errorf("the command on PATH says %q", got)
		}
		host.Run("test", "-s", "/usr/lib/NetworkManager/conf.d/10-gangway.conf", "-a", "-s", "/usr/lib/systemd/network/10-gangway.network")
		detach := wantMainJob(t, lan, host)

		t.Log("the unit's command puts back what a flush takes")
		host.Run("/run/systemd/systemctl", "start", "gangway-repair.service")
		wantFlushMended := func() {
			t.Helper()
			host.Run("nft", "flush", "ruleset")
			lan.Router.ReachesAll(rig.Targets(8080, host.IPv4), "web")
		}
		wantFlushMended()

		t.Log("with a container attached, an upgrade works and a removal is refused")
		host.Run("env", dpkg("--install", base+".deb")...)
		if out := host.Try("env", dpkg("--remove", "gangway")...); out.ExitCode == 0 {
			t.Errorf("the package was removed: %v", out)
		}
		wantFlushMended()
		detach()
		host.Run("env", dpkg("--purge", "gangway")...)
		wantNoPlugins(t, host)
		host.Sh("test ! -e /run/systemd/pid; test ! -e /run/gangway")
	})

	t.Run("rpm holds what the deb does", func(t *testing.T) {
		host := installHost(rig.NewLAN(t), append(folders, "usr/share/licenses", "usr/share/zsh/site-functions")...)
		host.Sh("cd /; busybox rpm2cpio %q | busybox cpio -idu; dpkg-deb --extract %q /run/deb", base+".rpm", base+".deb")
		host.Sh("busybox rpm2cpio %q | busybox cpio -t | grep -c -e 'doc/gangway$' -e 'licenses/gangway$' | grep -x 2", base+".rpm")
		host.Sh(`cd /run/deb; for file in $(find opt usr/bin usr/lib ! -type d); do cmp "$file" "/$file"; done`)
	})
}
