//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// A podmanHost has podman with its CNI back end, and FORWARD at DROP. Its /etc and /opt are its own.
type podmanHost struct {
	*rig.Host
	t         *testing.T
	inCgroups []string
}

func newPodmanHost(t *testing.T, lan *rig.LAN) *podmanHost {
	t.Helper()
	program := func(name string) string {
		path, err := exec.LookPath(name)
		kubeMust(t, err)
		path, err = filepath.EvalSymlinks(path)
		kubeMust(t, err)
		return path
	}
	cgroups := newCgroups(t)
	h := &podmanHost{Host: lan.Host("host"), t: t}
	h.inCgroups = mountCgroups(t, h.Host, cgroups)
	(&kubeNode{Host: h.Host, t: t}).shieldKernel()
	h.DropForward()
	// The packages are only unpacked, so the host is given their libraries and their conflist.
	h.Run("sh", "-ec", `for dir in etc opt; do
			mkdir -p /run/own/$dir /run/work/$dir
			mount -t overlay -o lowerdir=/$dir,upperdir=/run/own/$dir,workdir=/run/work/$dir overlay /$dir
		done
		[ "$0" = / ] || mount -t overlay -o "lowerdir=$0/usr/lib:/usr/lib" overlay /usr/lib
		cp "$0/etc/cni/net.d/87-podman-bridge.conflist" /run
		rm -rf /etc/cni /etc/containers /etc/gangway /opt/cni
		mkdir -p /etc/cni/net.d /opt/cni/bin /run/image/bin
		mv /run/87-podman-bridge.conflist /etc/cni/net.d
		cp "$1" /run/image/bin; cp "$2"/* /opt/cni/bin`,
		filepath.Join(program("podman"), "../../.."), program("busybox"), rig.ReferenceDir(t))
	h.WriteFile("/etc/containers/storage.conf", "[storage]\ndriver = 'vfs'\nrunroot = '/run/containers'\ngraphroot = '/var/lib/containers'\n")
	h.WriteFile("/etc/containers/containers.conf", fmt.Sprintf(`
		[network]
		network_backend = "cni"
		cni_plugin_dirs = ["/opt/cni/bin"]
		[engine]
		cgroup_manager = "cgroupfs"
		events_logger = "none"
		conmon_path = [%q]
		runtime = "runc"
		[engine.runtimes]
		runc = [%q]`, program("conmon"), program("runc")))
	return h
}

func (h *podmanHost) podman(args ...string) string {
	h.t.Helper()
	line := slices.Concat(h.inCgroups, []string{"env", "-i", "PATH=" + os.Getenv("PATH"), "HOME=/run", "podman"}, args)
	return strings.TrimSpace(h.Run(line[0], line[1:]...))
}

// run starts a container that serves on port 80.
func (h *podmanHost) run(name string, flags ...string) *rig.Node {
	h.t.Helper()
	// Without "unconfined", podman would load an AppArmor profile, which is machine-wide.
	h.podman(slices.Concat([]string{"run", "--detach", "--name", name, "--ulimit", "host", "--security-opt", "apparmor=unconfined"},
		flags, []string{"--rootfs", "/run/image", "/bin/busybox", "sleep", "3600"})...)
	facts := strings.Fields(h.podman("inspect", "--format", "{{.NetworkSettings.SandboxKey}} {{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", name))
	c := h.Enter(name, facts[0])
	c.IPv4 = netip.MustParseAddr(facts[1])
	c.Serve(80)
	return c
}

func TestPodman(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	lan.Internet.Serve(443)
	h, laptop := newPodmanHost(t, lan), lan.Client("laptop")
	published := map[int]*rig.Node{}
	wantWorking := func() {
		t.Helper()
		for port, c := range published {
			laptop.Reaches(rig.TCP(h.IPv4, port), c.Name)
			h.Reaches(rig.TCP(rig.Localhost4, port), c.Name)
			c.Reaches(rig.TCP(lan.Internet.IPv4, 443), "internet")
		}
		h.Diagnose().WantNone()
	}

	t.Log("podman's own network is migrated, and the example is added")
	h.MustGangway("install", "--no-watcher", "--dir", "/opt/cni/bin", "--conflist", rig.Path(t, "conflist-examples", "podman.conflist"), "--conf-dir", "/etc/cni/net.d")
	h.MustGangway("migrate", "-w", "/etc/cni/net.d/87-podman-bridge.conflist")
	published[8086] = h.run("plain", "-p", "8086:80")
	published[8087] = h.run("fixed", "--ip", "10.88.0.53", "-p", "8087:80")
	published[8088] = h.run("example", "--network", "podnet", "--ip", "172.27.0.53", "-p", "8088:80")
	h.MustGangway("install", "--no-watcher", "--dir", "/opt/cni/bin", "--conflist", rig.Path(t, "conflist-examples", "isolated.conflist"), "--conf-dir", "/etc/cni/net.d")
	published[8089] = h.run("without-takeover", "--network", "isolated", "-p", "8089:80", "-p", "8089:80/udp")
	if got := fmt.Sprint(published[8087].IPv4, published[8088].IPv4); got != "10.88.0.53 172.27.0.53" {
		t.Errorf("the fixed addresses are %s", got)
	}
	wantWorking()

	t.Log("network reload brings every port back after a flush")
	h.Sh("nft flush ruleset")
	h.DropForward()
	laptop.Blocked(rig.TCP(h.IPv4, 8086), rig.TCP(h.IPv4, 8087), rig.TCP(h.IPv4, 8088))
	h.podman("network", "reload", "--all")
	wantWorking()

	h.podman("rm", "--all", "--force", "--time", "0")
	if left := h.Snapshot().Matching("link vethg", "file /var/lib/cni/networks/", "8087"); len(left) > 0 {
		t.Errorf("left after podman rm:\n%s", left)
	}
}
