package rig

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// Drops is a running "gangway drops --follow".
type Drops struct {
	*Process
	host *Host
	log  string
}

var dropsStarted atomic.Int32

// Drops starts one, and waits until it listens.
func (h *Host) Drops(flags ...string) Drops {
	h.t.Helper()
	d := Drops{host: h, log: fmt.Sprint("/run/drops/", dropsStarted.Add(1))}
	h.WriteFile(d.log, "")
	d.Process = h.Start(exec.Command("sh", append([]string{"-c", `exec "$0" drops --follow "$@" >>` + d.log + ` 2>&1`, Gangway(h.t)}, flags...)...))
	d.Await("listening")
	return d
}

// Lines returns the whole lines that it has printed.
func (d Drops) Lines() []string {
	lines := strings.Split(d.host.ReadFile(d.log), "\n")
	return lines[:len(lines)-1]
}

// Await returns the first line that has all of texts, once there is one.
func (d Drops) Await(texts ...string) (line string) {
	d.host.t.Helper()
	Eventually(d.host.t, 30*time.Second, func() error {
		lines := d.Lines()
		for _, line = range lines {
			if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(line, text) }) {
				return nil
			}
		}
		return fmt.Errorf("no line has %q in:\n%s", texts, strings.Join(lines, "\n"))
	})
	return line
}
