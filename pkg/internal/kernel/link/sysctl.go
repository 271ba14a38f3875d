package link

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// Sysctl is the path of one of the host's settings under /proc/sys/net. Paths
// keep an interface name with a dot in it whole.
type Sysctl string

const sysctlRoot = "/proc/sys/net/"

func ipv4(link, key string) Sysctl { return Sysctl(path.Join("ipv4/conf", link, key)) }
func ipv6(link, key string) Sysctl { return Sysctl(path.Join("ipv6/conf", link, key)) }

func (s Sysctl) String() string { return "net." + strings.ReplaceAll(string(s), "/", ".") }

// The kernel keeps the folders ipv4 and ipv6 of all namespaces in one hash
// chain, so each lookup of them costs as much as there are containers. They are
// looked up once.
var hostIPv4, hostIPv6 = lazyFolder("ipv4"), lazyFolder("ipv6")

// lazyFolder tries again after a failure, since the watcher outlives one.
func lazyFolder(name string) func() folder {
	var mu sync.Mutex
	opened := folder{fd: -1}
	return func() folder {
		mu.Lock()
		defer mu.Unlock()
		if opened.fd == -1 {
			opened = openFolder(name)
		}
		return opened
	}
}

// folder is an open folder of settings, or the reason that it is not.
type folder struct {
	fd  int
	err error
}

// openFolder opens a folder of the calling thread's namespace.
func openFolder(name string) folder {
	fd, err := unix.Open(sysctlRoot+name, unix.O_PATH|unix.O_CLOEXEC, 0)
	return folder{fd, err}
}

func (f folder) open(name string, mode int) (int, error) {
	if f.err != nil {
		return -1, f.err
	}
	return unix.Openat(f.fd, name, mode|unix.O_CLOEXEC, 0)
}

func (f folder) get(name string) string {
	fd, err := f.open(name, unix.O_RDONLY)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var text [32]byte
	n, _ := unix.Read(fd, text[:])
	return strings.TrimSpace(string(text[:max(n, 0)]))
}

// set does nothing where the kernel has no such setting, as without IPv6.
func (f folder) set(name, value string) error {
	fd, err := f.open(name, unix.O_WRONLY)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		_ = unix.Close(fd)
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) || f.get(name) == value {
		return nil
	}
	return err
}

func (s Sysctl) locate() (folder, string) {
	switch top, rest, _ := strings.Cut(string(s), "/"); top {
	case "ipv4":
		return hostIPv4(), rest
	case "ipv6":
		return hostIPv6(), rest
	default:
		return folder{fd: unix.AT_FDCWD}, sysctlRoot + string(s)
	}
}

// Get returns the value, or "" if the kernel has no such setting.
func (s Sysctl) Get() string {
	in, name := s.locate()
	return in.get(name)
}

func (s Sysctl) set(value string) error {
	in, name := s.locate()
	if err := in.set(name, value); errors.Is(err, unix.EROFS) {
		return fmt.Errorf("set %s to %s: %w; set it from where /proc/sys is writable", s, value, err)
	} else if err != nil {
		return fmt.Errorf("set %s to %s: %w", s, value, err)
	}
	return nil
}

type setting struct {
	Sysctl
	value string
}

// applyIPv6 writes settings from under ipv6 in the container. It returns those
// that a read-only /proc/sys kept it from.
func (s *Sandbox) applyIPv6(settings []setting) (unset []setting, err error) {
	err = s.Do(func() error {
		in := openFolder("ipv6")
		defer unix.Close(in.fd)
		for _, each := range settings {
			err := in.set(strings.TrimPrefix(string(each.Sysctl), "ipv6/"), each.value)
			if errors.Is(err, unix.EROFS) {
				unset = append(unset, each)
			} else if err != nil {
				return fmt.Errorf("set %s to %s in the container: %w", each.Sysctl, each.value, err)
			}
		}
		return nil
	})
	return unset, err
}

// ReadOnly reports whether /proc/sys is mounted read-only, as in some containers.
func ReadOnly() bool {
	return errors.Is(unix.Access(sysctlRoot+string(Forwarding4), unix.W_OK), unix.EROFS)
}

// Unguarded reports whether the host would take a container on a link for its
// router, and gangway cannot turn that off. The link may be yet to be made.
func Unguarded(link string) bool {
	if !ReadOnly() {
		return false
	}
	value := cmp.Or(ipv6(link, "accept_ra").Get(), ipv6("default", "accept_ra").Get())
	return value != "0" && value != ""
}

// verifyOptional is verifySettings for those that containers can do without.
// Where /proc/sys is read-only it names them, and stops nothing.
func verifyOptional(network string, minor bool, settings ...setting) []drift.Fault {
	faults := verifySettings(network, minor, settings...)
	if len(faults) == 0 || !ReadOnly() {
		return faults
	}
	for i := range faults {
		faults[i].Text += ", and /proc/sys is read-only"
		faults[i].Minor, faults[i].Mend = true, nil
	}
	return faults
}

func verifySettings(network string, minor bool, settings ...setting) []drift.Fault {
	var faults []drift.Fault
	for _, s := range settings {
		if have := s.Get(); have != s.value && have != "" {
			faults = append(faults, drift.Fault{
				Piece: drift.Sysctl, Network: network, Minor: minor, Text: fmt.Sprintf("sysctl %s is %s, not %s", s.Sysctl, have, s.value),
				Done: fmt.Sprintf("set sysctl %s to %s", s.Sysctl, s.value), Mend: func() error { return s.set(s.value) },
			})
		}
	}
	return faults
}

// VerifyLoopback checks that packets from 127.0.0.1 may leave by a link. Mend that
// only once the network's rules, with their guard, are in place.
func VerifyLoopback(n *kernel.Network, link string) []drift.Fault {
	on := setting{routeLocalnet(link), "1"}
	if on.Get() != "0" {
		return nil
	}
	if n.LAN() { // where the operator may turn it on too
		on.value = forContainers
	}
	return verifyOptional(n.Name, false, on)
}

// OpenedLoopback reports whether it was gangway that turned route_localnet on for a link on the LAN.
func OpenedLoopback(link string) bool { return routeLocalnet(link).Get() == forContainers }

func routeLocalnet(link string) Sysctl { return ipv4(link, "route_localnet") }

// CloseLoopback undoes the mend of VerifyLoopback.
func CloseLoopback(link string) error {
	if err := routeLocalnet(link).set("0"); !errors.Is(err, unix.EROFS) {
		return err
	}
	return nil // it was not gangway that opened it
}
