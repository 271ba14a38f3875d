package sockets

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/procs"
)

// Owner names the process that holds l, as in "the host's nginx (pid 812)".
// It searches every process, so it is for error messages only. None shows if the
// socket is the kernel's, or is held in another PID namespace.
func (l Listener) Owner() string {
	for _, process := range procs.All() {
		if l.among(openFiles(process)) {
			return fmt.Sprintf("the host's %s (pid %s)", process.Program(), filepath.Base(string(process)))
		}
	}
	return "a socket on the host"
}

// WithoutReserved leaves out the sockets by which podman reserves a container's
// ports. The container's conmon holds those, and serves nothing on them.
func WithoutReserved(listeners []Listener, containerID string) []Listener {
	if len(listeners) == 0 || procs.Parent().Program() != "podman" {
		return listeners
	}
	for _, process := range procs.All() {
		if process.Program() == "conmon" && slices.Contains(process.Args(), containerID) {
			files := openFiles(process)
			listeners = slices.DeleteFunc(listeners, func(l Listener) bool { return l.among(files) })
		}
	}
	return listeners
}

func (l Listener) among(files map[string]bool) bool {
	return files[fmt.Sprintf("socket:[%d]", l.inode)]
}

func openFiles(process procs.Process) map[string]bool {
	files := map[string]bool{}
	fds, _ := os.ReadDir(process.Path("fd"))
	for _, fd := range fds {
		target, _ := os.Readlink(process.Path("fd/" + fd.Name()))
		files[target] = true
	}
	return files
}
