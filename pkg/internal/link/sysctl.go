package link

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Sysctl is a setting's path under /proc/sys/net, in the calling thread's
// namespace. Paths keep an interface name with a dot in it whole.
type Sysctl string

// The switches that make the host a router.
const (
	Forwarding4 Sysctl = "ipv4/ip_forward"
	Forwarding6 Sysctl = "ipv6/conf/all/forwarding"
)

const sysctlRoot = "/proc/sys/net/"

func ipv4(link, key string) Sysctl { return Sysctl(path.Join("ipv4/conf", link, key)) }
func ipv6(link, key string) Sysctl { return Sysctl(path.Join("ipv6/conf", link, key)) }

func (s Sysctl) String() string { return "net." + strings.ReplaceAll(string(s), "/", ".") }

// Get returns the value, or "" if the kernel has no such setting.
func (s Sysctl) Get() string {
	fd, err := unix.Open(sysctlRoot+string(s), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var text [32]byte
	n, _ := unix.Read(fd, text[:])
	return strings.TrimSpace(string(text[:max(n, 0)]))
}

// set does nothing where the kernel has no such setting, as without IPv6.
func (s Sysctl) set(value string) error {
	fd, err := unix.Open(sysctlRoot+string(s), unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		_ = unix.Close(fd)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) && s.Get() != value {
		return fmt.Errorf("set %s to %s: %w", s, value, err)
	}
	return nil
}

type setting struct {
	Sysctl
	value string
}

func apply(settings ...setting) error {
	for _, s := range settings {
		if err := s.set(s.value); err != nil {
			return err
		}
	}
	return nil
}

func verifySettings(network string, minor bool, settings ...setting) []drift.Fault {
	var faults []drift.Fault
	for _, s := range settings {
		if have := s.Get(); have != s.value && have != "" {
			faults = append(faults, drift.Fault{
				Piece: drift.Sysctl, Network: network, Minor: minor, Text: fmt.Sprintf("sysctl %s is %s, not %s", s.Sysctl, have, s.value),
				Mend: func() error { return s.set(s.value) },
			})
		}
	}
	return faults
}

// VerifyRouting checks that the host forwards for n, and takes 127.0.0.1 to its
// bridge if it must. Mend these only once n's rules, with their guard, are in place.
func VerifyRouting(n *state.Network) []drift.Fault {
	var faults []drift.Fault
	if n.Link.Gateway && len(n.Prefixes(false)) > 0 {
		faults = verifySettings(n.Name, false, setting{Forwarding4, "1"})
	}
	if n.Link.Gateway && len(n.Prefixes(true)) > 0 {
		for _, f := range verifySettings(n.Name, false, setting{Forwarding6, "1"}) {
			turnOn := f.Mend
			f.Mend = func() error {
				if err := keepAdvertisedRoutes(); err != nil {
					return err
				}
				return turnOn()
			}
			faults = append(faults, f)
		}
	}
	if n.Loopback && n.Bridge != "" {
		faults = append(faults, VerifyLoopback(n.Name, n.Bridge)...)
	}
	return faults
}

// VerifyLoopback checks that packets from 127.0.0.1 may leave by a link.
func VerifyLoopback(network, link string) []drift.Fault {
	return verifySettings(network, false, setting{ipv4(link, "route_localnet"), "1"})
}

// CloseLoopback undoes the mend of VerifyLoopback.
func CloseLoopback(link string) error { return ipv4(link, "route_localnet").set("0") }

// keepAdvertisedRoutes lets the links that take router advertisements go on
// doing so. With accept_ra at 1, forwarding would purge the routes they learned.
func keepAdvertisedRoutes() error {
	links, err := os.ReadDir(sysctlRoot + "ipv6/conf")
	if err != nil {
		return err
	}
	for _, entry := range links {
		name := entry.Name()
		if name == "all" || name == "default" || name == "lo" || state.IsName(name) {
			continue
		}
		if ipv6(name, "accept_ra").Get() == "1" && ipv6(name, "forwarding").Get() == "0" {
			if err := ipv6(name, "accept_ra").set("2"); err != nil {
				return err
			}
		}
	}
	return nil
}
