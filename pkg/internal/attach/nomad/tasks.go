package nomad

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
)

// mayYetRun reports whether Nomad may still start a task of an allocation, which has
// no process while it pulls an image, waits for a template or waits to restart.
// Through all of those Nomad listens on the task's API socket. It closes that
// shortly after the allocation ends, without waiting for the DEL.
func mayYetRun(allocation string) bool {
	table, err := os.ReadFile("/proc/net/unix")
	for line := range strings.Lines(string(table)) {
		if strings.Contains(line, "/"+allocation+"/") && strings.HasSuffix(line, "/secrets/api.sock\n") {
			return true
		}
	}
	return err != nil
}

// deserted reports whether the namespace at path is known to have nothing running
// in it. Its sockets give away a server in a PID namespace that /proc does not show.
func deserted(path string) bool {
	sandbox, err := link.OpenSandbox(path)
	if err != nil {
		return false
	}
	defer sandbox.Close()
	listening := false
	err = sandbox.Do(func() error {
		for _, protocol := range []config.Protocol{config.TCP, config.UDP, config.SCTP} {
			found, err := sockets.Listeners(protocol, 1, math.MaxUint16)
			if listening = len(found) > 0; listening || err != nil {
				return err
			}
		}
		return nil
	})
	return err == nil && !listening && !slices.ContainsFunc(glob("/proc/[0-9]*"), func(process string) bool { return mayBeTask(process, sandbox) })
}

// mayBeTask reports whether a process is in sandbox, or cannot be looked at. The
// one that holds a sandbox open for Docker is no task.
func mayBeTask(process string, sandbox *link.Sandbox) bool {
	var netns unix.Stat_t
	err := unix.Stat(process+"/ns/net", &netns)
	if errors.Is(err, unix.ENOENT) || err == nil && netns.Ino != sandbox.Inode {
		return false
	}
	program := programOf(process) // looking at one that is just ending can fail in other ways
	return program != "" && program != "pause"
}

func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern) // only a bad pattern fails
	return paths
}

// programOf returns the name of the process with a folder in /proc, or "" if
// it has ended.
func programOf(process string) string {
	name, _ := os.ReadFile(process + "/comm")
	return strings.TrimSpace(string(name))
}
