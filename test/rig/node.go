package rig

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A Node is anything with a network namespace: a host, a container, a LAN
// client or a router.
type Node struct {
	Name string
	// IPv4 and IPv6 are the node's addresses on the LAN or, for a container,
	// the first of each family from its latest successful ADD.
	IPv4, IPv6 netip.Addr

	t       testing.TB
	machine *machine
	net     *os.File

	mu      sync.Mutex
	sockets []io.Closer
}

// Do calls f inside the node's namespaces, with the files of the node's host.
// Sockets that f opens and processes that it starts stay there; goroutines that
// it starts do not. /proc/self does not resolve in f.
func (n *Node) Do(f func() error) error {
	return n.machine.run(n.net, f)
}

// MustDo is Do that ends the test on an error.
func (n *Node) MustDo(f func() error) {
	n.t.Helper()
	if err := n.Do(f); err != nil {
		n.t.Fatalf("%s: %v", n.Name, err)
	}
}

// Addrs returns those of IPv4 and IPv6 that the node has.
func (n *Node) Addrs() []netip.Addr {
	var addrs []netip.Addr
	for _, addr := range []netip.Addr{n.IPv4, n.IPv6} {
		if addr.IsValid() {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// ReadFile returns a file's text as the node sees it.
func (n *Node) ReadFile(path string) string {
	n.t.Helper()
	var text []byte
	n.MustDo(func() (err error) {
		text, err = os.ReadFile(path)
		return err
	})
	return string(text)
}

// WriteFile writes a file and makes its folders. Only /run, /var/lib, /var/log
// and /dev are the host's own: other paths are the real machine's.
func (n *Node) WriteFile(path, text string) {
	n.t.Helper()
	n.MustDo(func() error {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		// A process forked meanwhile would hold the file open, and it could not be run.
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
		return os.WriteFile(path, []byte(text), 0o644)
	})
}

// Sysctl reads a setting under /proc/sys/net, such as "ipv4/ip_forward".
func (n *Node) Sysctl(key string) string {
	n.t.Helper()
	return strings.TrimSpace(n.ReadFile("/proc/sys/net/" + key))
}

// SetSysctl writes a setting under /proc/sys/net.
func (n *Node) SetSysctl(key, value string) {
	n.t.Helper()
	n.MustDo(func() error { return os.WriteFile("/proc/sys/net/"+key, []byte(value), 0) })
}

// Run runs a program, which must succeed, and returns its stdout.
func (n *Node) Run(program string, args ...string) string {
	n.t.Helper()
	out := n.Try(program, args...)
	if out.ExitCode != 0 {
		n.t.Fatalf("%s: %s %s: %v", n.Name, program, strings.Join(args, " "), out)
	}
	return out.Stdout
}

// Sh formats a script as fmt.Sprintf does, and runs it under "sh -e" like Run.
func (n *Node) Sh(format string, args ...any) string {
	n.t.Helper()
	return n.Run("sh", "-ec", fmt.Sprintf(format, args...))
}

// Try runs a program that may fail.
func (n *Node) Try(program string, args ...string) Output {
	n.t.Helper()
	return n.Start(exec.Command(program, args...)).Wait()
}

// Output is how a process ended.
type Output struct {
	Stdout, Stderr string
	// ExitCode is -1 after a signal.
	ExitCode int
	// Elapsed runs from just before the fork until the process was reaped.
	Elapsed time.Duration
}

func (o Output) String() string {
	return fmt.Sprintf("exit %d\n%s%s", o.ExitCode, o.Stdout, o.Stderr)
}

// A Process is a program started on a node. It ends with its host at the latest.
type Process struct {
	Cmd  *exec.Cmd
	done chan struct{}
	out  Output
}

// Start starts cmd. Its output is collected unless cmd sends it elsewhere.
func (n *Node) Start(cmd *exec.Cmd) *Process {
	n.t.Helper()
	return n.start(cmd, func() error { return nil })
}

// start calls prepare on the thread that then starts cmd.
func (n *Node) start(cmd *exec.Cmd, prepare func() error) *Process {
	n.t.Helper()
	var stdout, stderr bytes.Buffer
	if cmd.Stdout == nil {
		cmd.Stdout = &stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &stderr
	}
	var began time.Time
	n.MustDo(func() error {
		if err := prepare(); err != nil {
			return err
		}
		began = time.Now()
		return cmd.Start()
	})
	p := &Process{Cmd: cmd, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		_ = cmd.Wait() // the exit code tells
		p.out = Output{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode(), time.Since(began)}
	}()
	return p
}

// Wait waits until the process has ended and its output is closed.
func (p *Process) Wait() Output {
	<-p.done
	return p.out
}

// Ended reports whether Wait would return at once.
func (p *Process) Ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Signal sends sig, unless the process has ended.
func (p *Process) Signal(sig os.Signal) {
	_ = p.Cmd.Process.Signal(sig)
}

// Kill sends SIGKILL and waits.
func (p *Process) Kill() Output {
	p.Signal(os.Kill)
	return p.Wait()
}

// own has the node close a socket before its namespace goes, since one open
// socket keeps a namespace alive.
func (n *Node) own(socket io.Closer) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sockets = append(n.sockets, socket)
}

// release drops every hold that the test process has on the namespace.
func (n *Node) release() {
	n.mu.Lock()
	sockets := n.sockets
	n.sockets = nil
	n.mu.Unlock()
	for _, socket := range sockets {
		socket.Close()
	}
	n.net.Close()
}

// newNamespace makes a network namespace and mounts it at path on n's machine.
func (n *Node) newNamespace(name, path string) *Node {
	n.t.Helper()
	// The machine's /proc does not know the test's threads.
	proc, err := os.Open("/proc")
	must(n.t, err)
	defer proc.Close()
	child := &Node{Name: name, t: n.t, machine: n.machine}
	n.WriteFile(path, "")
	n.MustDo(func() (err error) {
		if err := errors.Join(unix.Unshare(unix.CLONE_NEWNET), proc.Chdir()); err != nil {
			return err
		}
		if err := unix.Mount("thread-self/ns/net", path, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mount %s: %w", path, err)
		}
		child.net, err = os.Open(path)
		return err
	})
	n.own(closerFunc(child.release))
	return child
}

type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}
