//go:build e2e

package e2e

import (
	"crypto/rand"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

const cgroupRoot = "/sys/fs/cgroup"

// A cgroup is a node's own branch of one hierarchy.
type cgroup struct {
	// dir is its path on the real machine.
	dir string
	// mountPoint and mountArgs put the hierarchy in its usual place on the node.
	mountPoint, mountArgs string
}

// newCgroups makes a branch in each hierarchy. Call it before making the host:
// clean-ups run in reverse, and only a cgroup with no processes can be removed.
func newCgroups(t *testing.T) []cgroup {
	t.Helper()
	if ids, _ := os.ReadFile("/proc/self/uid_map"); os.Geteuid() != 0 || !strings.Contains(string(ids), "4294967295") {
		t.Fatal(`kubelet needs real root, not a user namespace; run "GANGWAY_PRIVILEGE=sudo make e2e"`)
	}
	var stat unix.Statfs_t
	kubeMust(t, unix.Statfs(cgroupRoot, &stat))
	unified := stat.Type == unix.CGROUP2_SUPER_MAGIC
	own, err := os.ReadFile("/proc/self/cgroup")
	kubeMust(t, err)

	name := "gangway-e2e-" + rand.Text()
	var groups []cgroup
	for line := range strings.Lines(string(own)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controllers, path := fields[1], fields[2]
		if unified != (controllers == "") {
			continue
		}
		group := cgroup{mountPoint: filepath.Join(cgroupRoot, strings.TrimPrefix(controllers, "name="))}
		if unified {
			// A v2 cgroup with processes has no controllers to pass on, so the
			// branch goes beside the test's own.
			path, group.mountArgs = filepath.Dir(path), "-t cgroup2"
		} else {
			group.mountArgs = "-t cgroup -o " + strings.Replace(controllers, "name=", "none,name=", 1)
		}
		group.dir = filepath.Join(group.mountPoint, path, name)
		makeCgroup(t, group.dir)
		t.Cleanup(func() { rig.Eventually(t, kubePatience, group.remove) })
		makeCgroup(t, filepath.Join(group.dir, "daemons"))
		groups = append(groups, group)
	}
	return groups
}

func makeCgroup(t *testing.T, dir string) {
	t.Helper()
	kubeMust(t, os.Mkdir(dir, 0o755))
	// A v1 cpuset takes no process until it is given CPUs and memory nodes.
	if _, err := os.Stat(filepath.Join(dir, "cpuset.cpu_exclusive")); err != nil {
		return
	}
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(dir, "..", file))
		kubeMust(t, err)
		kubeMust(t, os.WriteFile(filepath.Join(dir, file), value, 0))
	}
}

func (g cgroup) remove() error {
	var dirs []string
	err := filepath.WalkDir(g.dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, dir := range slices.Backward(dirs) {
		if err := os.Remove(dir); err != nil {
			return err
		}
	}
	return nil
}

// mountCgroups makes groups all that the host sees under /sys/fs/cgroup. It
// returns the start of a command line that runs a program inside them.
func mountCgroups(t *testing.T, host *rig.Host, groups []cgroup) []string {
	t.Helper()
	const namespace = "/run/cgroupns"
	mounts, joins := "mount -t tmpfs tmpfs "+cgroupRoot+"\n", ""
	for _, g := range groups {
		mounts += fmt.Sprintf("mkdir -p %[1]s; mount %[2]s cgroup %[1]s\n", g.mountPoint, g.mountArgs)
		joins += fmt.Sprintf("echo $$ > %s/daemons/cgroup.procs\n", g.mountPoint)
	}
	host.WriteFile(namespace, "")
	// The real machine's /sys lies under the host's, and runc would find its
	// cgroups in the mount table.
	host.Sh("umount --lazy /sys; umount --lazy /sys; mount -t sysfs sysfs /sys")

	// A cgroup namespace is rooted where its maker is, so the shell waits to be moved.
	cmd := exec.Command("sh", "-ec", `read moved; exec unshare --cgroup="$1" sh -ec "$2"`, "sh", namespace, mounts)
	moved, err := cmd.StdinPipe()
	kubeMust(t, err)
	shell := host.Start(cmd)
	for _, g := range groups {
		kubeMust(t, os.WriteFile(filepath.Join(g.dir, "cgroup.procs"), []byte(strconv.Itoa(cmd.Process.Pid)), 0))
	}
	_, err = fmt.Fprintln(moved)
	kubeMust(t, err)
	if out := shell.Wait(); out.ExitCode != 0 {
		t.Fatalf("%s: mount cgroups: %v", host.Name, out)
	}
	return []string{"sh", "-ec", joins + `exec nsenter --cgroup=` + namespace + ` "$@"`, "sh"}
}
