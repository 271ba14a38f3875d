package link

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/pkg/ns"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// LoopbackIndex is the index of lo in every namespace.
const LoopbackIndex = 1

// Sandbox is a container's network namespace.
type Sandbox struct {
	namespace
	kernel.Sandbox
	fd, host int
}

// OpenSandbox opens the namespace at path, which must not be the host's own.
func OpenSandbox(path string) (*Sandbox, error) { return openSandbox(path, false) }

// OpenNetns is OpenSandbox for a runtime's CNI_NETNS. As with libcni's plugins,
// CNI_NETNS_OVERRIDE lets that be the host's own.
func OpenNetns(path string) (*Sandbox, error) {
	override := os.Getenv("CNI_NETNS_OVERRIDE")
	return openSandbox(path, override == "1" || strings.EqualFold(override, "true"))
}

func openSandbox(path string, mayBeHost bool) (*Sandbox, error) {
	refuse := func(why string) error {
		return cnierr.New(types.ErrInvalidNetNS, "CNI_NETNS %q %s; give the path of the container's network namespace", path, why)
	}
	// Opening something else, such as a FIFO, could block.
	if err := ns.IsNSorErr(path); err != nil {
		if _, missing := errors.AsType[ns.NSPathNotExistErr](err); missing {
			return nil, refuse("does not exist")
		}
		return nil, refuse("is not a network namespace")
	}
	s := &Sandbox{Sandbox: kernel.Sandbox{Path: path}, fd: -1, host: -1}
	var here, there unix.Stat_t
	var err error
	if s.host, err = unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
		s.fd, err = unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	if err == nil {
		err = errors.Join(unix.Fstat(s.host, &here), unix.Fstat(s.fd, &there))
	}
	if err == nil && here.Ino == there.Ino && !mayBeHost {
		s.Close()
		return nil, refuse("is the host's own network namespace")
	}
	if err == nil {
		err = s.Do(func() (err error) { s.namespace, err = enter(); return err })
	}
	if err != nil {
		s.Close()
		if errors.Is(err, unix.EINVAL) {
			return nil, refuse("is not a network namespace")
		}
		return nil, &fs.PathError{Op: "enter CNI_NETNS", Path: path, Err: err}
	}
	s.Inode = there.Ino
	return s, nil
}

// Close lets the namespace go.
func (s *Sandbox) Close() {
	if s.raw != nil {
		s.close()
	}
	_ = unix.Close(s.fd)
	_ = unix.Close(s.host)
}

// Do runs f inside the sandbox. It borrows the calling thread, where pkg/ns
// would start a new one each time.
func (s *Sandbox) Do(f func() error) error {
	runtime.LockOSThread()
	if err := unix.Setns(s.fd, unix.CLONE_NEWNET); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	err := f()
	if err := unix.Setns(s.host, unix.CLONE_NEWNET); err != nil {
		// Going on would change the container's network in the host's name.
		panic(fmt.Sprintf("return to the host's network namespace: %v", err))
	}
	runtime.UnlockOSThread()
	return err
}

// Mounted reports whether a sandbox is still where its runtime put it. If not,
// its veth is about to go, unless something else holds the namespace open.
func Mounted(s kernel.Sandbox) bool {
	var stat unix.Stat_t
	return unix.Stat(s.Path, &stat) == nil && stat.Ino == s.Inode
}

// IsHost reports whether a sandbox is the host's own namespace, as CNI_NETNS_OVERRIDE allows.
func IsHost(s kernel.Sandbox) bool {
	return Mounted(kernel.Sandbox{Path: "/proc/thread-self/ns/net", Inode: s.Inode})
}

// DefaultMetrics maps 0.0.0.0/0 and ::/0 to the highest metric of the container's
// routes to each, in its main table.
func (s *Sandbox) DefaultMetrics() (map[netip.Prefix]int, error) {
	routes, err := s.allRoutes()
	metrics := map[netip.Prefix]int{}
	for _, r := range routes {
		if dst := ipconv.Prefix(*r.Dst); dst.Bits() == 0 && r.Table == unix.RT_TABLE_MAIN {
			metrics[dst] = max(metrics[dst], r.Priority)
		}
	}
	return metrics, err
}

// DefaultRoutes returns the default routes that the container has, as 0.0.0.0/0 and ::/0.
func (s *Sandbox) DefaultRoutes() ([]netip.Prefix, error) {
	metrics, err := s.DefaultMetrics()
	return slices.Collect(maps.Keys(metrics)), err
}

// SetLoopback brings lo up or down.
func (s *Sandbox) SetLoopback(up bool) error {
	var err error
	if up {
		err = s.change(LoopbackIndex, true, nil)
	} else if lo, lookupErr := s.nl.LinkByIndex(LoopbackIndex); lookupErr != nil {
		err = lookupErr
	} else {
		err = s.nl.LinkSetDown(lo)
	}
	if err != nil {
		return fmt.Errorf("set the state of lo: %w", err)
	}
	return nil
}
