package rig

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// StateDir is the one folder of a host that outlives Reboot.
const StateDir = "/var/lib/cni"

// A Host is a throwaway machine, with its own network, processes, host name,
// boot ID, /proc, /sys, /dev, /run, /var/lib and /var/log. It starts with lo up,
// forwarding off and no firewall rules.
type Host struct {
	*Node
	// CNIPath lists the folders in which plugins are found. Left empty, it is
	// gangway's and then the reference plugins'.
	CNIPath []string

	stateDir string
	// configDir is empty until OwnEtc.
	configDir string
	lan       *LAN
	seat      int
}

// A HostOption changes how a host is made.
type HostOption func(*Host)

// StateIn keeps the host's /var/lib/cni in dir. The default is a temporary
// folder, which may not be on a real disk.
func StateIn(dir string) HostOption {
	return func(h *Host) { h.stateDir = dir }
}

// NewHost makes a host that is on no LAN; see LAN.Host for one that is.
func NewHost(t testing.TB, name string, options ...HostOption) *Host {
	t.Helper()
	NeedPrivilege(t)
	h := &Host{Node: &Node{Name: name, t: t}}
	for _, option := range options {
		option(h)
	}
	if h.stateDir == "" {
		h.stateDir = t.TempDir()
	}
	t.Cleanup(h.halt)
	h.boot()
	return h
}

func (h *Host) boot() {
	h.t.Helper()
	var err error
	h.machine, err = startMachine(h.Name, h.stateDir)
	must(h.t, err)
	h.net, err = os.Open(h.machine.proc("ns/net"))
	must(h.t, err)
	h.resetNetwork()
	if h.configDir != "" {
		h.MustDo(h.coverEtc)
	}
}

func (h *Host) halt() {
	if h.machine != nil {
		h.release()
		h.machine.stop()
	}
}

// Reboot ends the host's processes, containers and servers, and starts it
// afresh with a new boot ID. Only /var/lib/cni and its place on the LAN remain.
func (h *Host) Reboot() {
	h.t.Helper()
	if h.lan != nil {
		h.Run("ip", "link", "del", Uplink)
	}
	h.halt()
	h.boot()
	if h.lan != nil {
		h.lan.plug(h.Node, h.seat)
	}
}

// DropForward sets the policy of FORWARD to DROP in both families, as Docker does.
func (h *Host) DropForward() {
	h.t.Helper()
	h.Run("iptables", "-P", "FORWARD", "DROP")
	h.Run("ip6tables", "-P", "FORWARD", "DROP")
}

// Gangway runs the gangway command.
func (h *Host) Gangway(args ...string) Output {
	h.t.Helper()
	return h.Try(Gangway(h.t), args...)
}

// MustGangway runs the gangway command, which must succeed, and returns its stdout.
func (h *Host) MustGangway(args ...string) string {
	h.t.Helper()
	return h.Run(Gangway(h.t), args...)
}

func (h *Host) cniPath() []string {
	h.t.Helper()
	if len(h.CNIPath) > 0 {
		return h.CNIPath
	}
	return []string{filepath.Dir(Gangway(h.t)), ReferenceDir(h.t)}
}

// Syslog listens on the host's /dev/log until the host stops. The function
// that it returns gives the messages so far, which may lag their senders: wait
// for one with Eventually.
func (h *Host) Syslog() func() []string {
	h.t.Helper()
	var conn net.PacketConn
	h.MustDo(func() (err error) {
		conn, err = net.ListenPacket("unixgram", "/dev/log")
		return err
	})
	h.own(conn)
	var mu sync.Mutex
	var messages []string
	go func() {
		buf := make([]byte, 64<<10)
		for {
			size, _, err := conn.ReadFrom(buf)
			if err != nil {
				return
			}
			mu.Lock()
			messages = append(messages, string(buf[:size]))
			mu.Unlock()
		}
	}()
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(messages)
	}
}

// A Container is an empty network namespace, mounted on a host.
type Container struct {
	*Node
	// ID is the container ID that calls carry. It starts as the name.
	ID string
	// NetNS is the namespace's path on the host.
	NetNS string

	host *Host
}

// Container makes a container with nothing in it but lo, down. Names are also
// paths, so two live containers that share an ID need different names.
func (h *Host) Container(name string) *Container {
	h.t.Helper()
	path := "/run/netns/" + name
	return &Container{Node: h.newNamespace(name, path), ID: name, NetNS: path, host: h}
}

// Destroy closes the container's servers and drops its namespace, with no DEL.
// The kernel removes its links a little later.
func (c *Container) Destroy() {
	c.t.Helper()
	c.release()
	c.host.MustDo(func() error {
		if err := unix.Unmount(c.NetNS, unix.MNT_DETACH); err != nil {
			return os.NewSyscallError("unmount "+c.NetNS, err)
		}
		return os.Remove(c.NetNS)
	})
}
