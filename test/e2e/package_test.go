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
	staged := t.TempDir()
	// As under sudo, there is no Go.
	buildStep(t, clone, "make", "install", "GO=false", "DESTDIR="+staged)
	list := `{ cd "$1"; find usr -type f -printf '%p %m %s\n'; cd "$2"; find opt/cni -type f ! -name loopback -printf '%p %m %s\n'; } | sort`
	reader := rig.NewHost(t, "reader")
	host := installHost(lan, strings.Fields(reader.Sh("cd %q; find usr -type d", staged))...)
	host.Run("sh", "-ec", `umask 077; make -C "$0" install GO=false`, clone)
	if got, want := host.Run("sh", "-ec", list, "sh", "/run/upper", "/"), host.Run("sh", "-ec", list, "sh", staged, staged); got != want {
		t.Errorf("make install gives:\n%s\nand with DESTDIR:\n%s", got, want)
	}
	buildStep(t, clone, "rm", "-r", "bin")

	detach := wantMainJob(t, lan, host)
	detach()
	host.Run("make", "-C", clone, "uninstall")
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

	t.Run("lintian", func(t *testing.T) {
		t.Parallel()
		buildStep(t, dist, "lintian", "--allow-root", "--fail-on", "error", base+".deb")
	})

	t.Run("deb", func(t *testing.T) {
		t.Parallel()
		const conflist = "/opt/cni/config/nomad.conflist"
		lan := rig.NewLAN(t)
		host := lan.SystemdHost("host", dist)
		host.DropForward()
		host.CNIPath = []string{"/opt/cni/bin"}
		host.Run("dpkg", "--install", base+".deb")
		wantUnit(t, host, "enabled active")
		if got := host.Sh("gangway version; gangway-agent --version"); got != "gangway v1.2.3\ngangway-agent 1.2.3\n" {
			t.Errorf("the commands on PATH say %q", got)
		}
		host.Sh(`test ! -e /etc/systemd/system/%s
			cd /usr/share/doc/gangway
			grep -q github.com/vishvananda/netlink THIRD-PARTY-LICENSES
			test -s CHANGELOG.md -a -s ../../man/man1/gangway-repair.1.gz -a -s ../../man/man1/gangway-agent.1.gz
			test -s /usr/lib/NetworkManager/conf.d/10-gangway.conf -a -s /usr/lib/systemd/network/10-gangway.network
			gangway install --conflist conflist-examples/nomad.conflist --conf-dir /opt/cni/config`, watcherUnit)
		detach := wantMainJob(t, lan, host.Host)
		wantFlushMended := func() {
			t.Helper()
			host.Sh("systemctl restart nftables")
			lan.Router.ReachesAll(rig.Targets(8080, host.IPv4), "web")
		}
		wantFlushMended()

		t.Log("with a container attached, an upgrade works and a removal is refused")
		host.Run("dpkg", "--install", base+".deb")
		if out := host.Try("dpkg", "--remove", "gangway"); out.ExitCode == 0 {
			t.Errorf("the package was removed: %v", out)
		}
		wantFlushMended()
		detach()

		t.Log("scripts with a network of their own, as under rpm's unshare plugin, do not take it for the host's")
		const leases = "/var/lib/cni/networks/nomad"
		host.Sh(`mkdir -p %[1]s; printf 'other\r\neth0' >%[1]s/172.26.64.9`, leases)
		host.Run("unshare", "--net", "dpkg", "--install", base+".deb")
		if out := host.Sh("gangway ls"); strings.Contains(out, "elsewhere") {
			t.Errorf("another plugin's container is noted in the script's network:\n%s", out)
		}
		host.Run("rm", "-r", leases)
		if out := host.Try("unshare", "--net", "dpkg", "--remove", "gangway"); out.ExitCode == 0 || !strings.Contains(out.Stderr, "gangway uninstall") {
			t.Fatalf("a removal that cannot reach the host's rules: %v", out)
		}

		t.Log("an upgrade leaves a disabled unit so")
		host.Sh("systemctl disable --now %s", watcherUnit)
		host.Run("dpkg", "--install", base+".deb")
		wantUnit(t, host, "disabled inactive")
		host.Sh("systemctl enable --now %s", watcherUnit)

		t.Log("a removal keeps the conflist, and a purge takes it")
		host.Run("dpkg", "--remove", "gangway")
		wantUnit(t, host, "not-found inactive")
		host.Sh("test -s %s", conflist)
		host.Run("dpkg", "--purge", "gangway")
		if left := host.Sh("find /opt /etc /run /usr /var/lib ! -type d ! -path '*/dpkg/*' -path '*gangway*' -o -path '/opt/*' -type f"); left != "" {
			t.Errorf("left behind:\n%s", left)
		}
	})

	t.Run("rpm holds what the deb does", func(t *testing.T) {
		host := installHost(rig.NewLAN(t), append(folders, "usr/share/licenses", "usr/share/zsh/site-functions")...)
		host.Sh("cd /; busybox rpm2cpio %q | busybox cpio -idu; dpkg-deb --extract %q /run/deb", base+".rpm", base+".deb")
		host.Sh("busybox rpm2cpio %q | busybox cpio -t | grep -c -e 'doc/gangway$' -e 'licenses/gangway$' | grep -x 2", base+".rpm")
		host.Sh(`cd /run/deb; for file in $(find opt usr/bin usr/lib ! -type d); do cmp "$file" "/$file"; done`)
	})
}
