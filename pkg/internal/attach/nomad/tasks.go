package nomad

import (
	"errors"
	"math"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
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
	return err == nil && !listening && !hasTask(sandbox.Inode)
}

// pauseProgram holds a namespace open for Docker, and is no task.
const pauseProgram = "pause"

// hasTask reports whether a task is in the namespace with an inode, or a process
// cannot be looked at.
func hasTask(netns uint64) bool {
	return slices.ContainsFunc(procs.All(), func(process procs.Process) bool {
		in, err := process.Netns()
		if errors.Is(err, unix.ENOENT) || err == nil && in != netns {
			return false
		}
		program := process.Program() // looking at one that is just ending can fail in other ways
		return program != "" && program != pauseProgram
	})
}

// Tasks lists the processes that may be tasks, by the inode of their network namespace.
func Tasks() map[uint64][]procs.Process {
	tasks := map[uint64][]procs.Process{}
	for _, process := range procs.All() {
		if netns, err := process.Netns(); err == nil && process.Program() != pauseProgram {
			tasks[netns] = append(tasks[netns], process)
		}
	}
	return tasks
}
