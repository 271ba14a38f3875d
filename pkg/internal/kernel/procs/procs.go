// Package procs looks at the host's processes. Any of them may end at any
// moment, so what cannot be read is empty.
package procs

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A Process is a folder in /proc.
type Process string

// All lists the processes of this PID namespace.
func All() []Process {
	dirs, _ := filepath.Glob("/proc/[0-9]*") // only a bad pattern fails
	all := make([]Process, len(dirs))
	for i, dir := range dirs {
		all[i] = Process(dir)
	}
	return all
}

// Parent returns the process that started this one.
func Parent() Process { return Process("/proc/" + strconv.Itoa(os.Getppid())) }

// Path returns the path of one of p's entries, such as "ns/net".
func (p Process) Path(entry string) string { return string(p) + "/" + entry }

// Read returns the text of one of p's entries.
func (p Process) Read(entry string) string {
	text, _ := os.ReadFile(p.Path(entry))
	return string(text)
}

// Program returns the name that p was started by, cut to 15 bytes.
func (p Process) Program() string { return strings.TrimSpace(p.Read("comm")) }

// Args returns p's command line.
func (p Process) Args() []string { return strings.Split(p.Read("cmdline"), "\x00") }

// Netns returns the inode of p's network namespace.
func (p Process) Netns() (uint64, error) {
	var stat unix.Stat_t
	err := unix.Stat(p.Path("ns/net"), &stat)
	return stat.Ino, err
}
